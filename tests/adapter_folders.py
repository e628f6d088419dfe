"""Tiny LoRA adapters as PEFT saves them, written from a seed.

tests/data/make_adapters.py has PEFT save each, and stores its config and its tensors' shapes beside
what PEFT then computes from these seeded weights.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.family_models import draw_tensors

GOLDENS = Path(__file__).parent / "data" / "adapters.json"
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# The arguments of LoraConfig, by the model of family_models.py.
ADAPTER_CONFIGS = {
    "mistral": {
        "target_modules": [*ATTENTION, *MLP, "lm_head"],
        "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 12},
        "alpha_pattern": {"k_proj": 5, r"^model\.layers\.0\.mlp\.down_proj": 1},
    },
    "gemma4-small": {"target_modules": r".*(_proj|_gate|_projection|lm_head)", "use_rslora": True},
    "qwen3_5_moe": {"target_modules": "all-linear", "target_parameters": [*STACKS, "gate.weight"]},
    "qwen3_next": {"target_modules": "all-linear"},
    "gpt_oss": {
        "target_modules": ["v_proj"],
        "target_parameters": [*STACKS, "router.weight"],
        "rank_pattern": {"experts.down_proj": 3},
    },
    "glm4_moe_lite": {"target_modules": [*LATENT, *MLP]},
}


@cache
def adapter_goldens():
    return json.loads(GOLDENS.read_text())


def draw_factors(shapes, seed):
    """A vision tower's B stays zero, as after training on text."""
    tensors = {name: values / 3 for name, values in draw_tensors(shapes, seed).items()}
    for name, values in tensors.items():
        values *= not ("visual" in name and "lora_B" in name)
    return tensors


def save_adapter(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    contiguous = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(contiguous, folder / "adapter_model.safetensors")
    return folder


def write_adapter(name, folder, seed=0, **changes):
    """Write the adapter that the goldens are of, or with another seed one of the same shapes."""
    golden = adapter_goldens()[name]
    return save_adapter(folder, golden["config"] | changes, draw_factors(golden["saved"], seed))
