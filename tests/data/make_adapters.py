"""Write adapters.json: what PEFT saves for each adapter of adapter_folders.py, and then computes.

Run it in an environment of its own with torch, transformers and peft:

    python -P tests/data/make_adapters.py [NAME...]
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

sys.path.append(str(Path(__file__).parents[2]))
from tests.adapter_folders import ADAPTER_CONFIGS, GOLDENS, draw_factors, save_adapter
from tests.family_models import FAMILY_CONFIGS, write_family_model
from tests.tiny_models import PROMPTS

PROMPT, OUTPUT_TOKENS = PROMPTS[-1][:48], 4


def base_model(name, folder):
    is_wrapped = "text_config" in FAMILY_CONFIGS[name] and name != "gemma4-small"
    auto = transformers.AutoModelForImageTextToText if is_wrapped else None
    auto = auto or transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


@torch.no_grad()
def golden_of(name, folder):
    base = write_family_model(name, folder / "base")
    config = peft.LoraConfig(r=4, lora_alpha=6, **ADAPTER_CONFIGS[name])
    peft.get_peft_model(base_model(name, base), config).save_pretrained(folder / "blank")
    config = json.loads((folder / "blank/adapter_config.json").read_text())
    config["base_model_name_or_path"] = name
    saved = load_file(folder / "blank/adapter_model.safetensors")
    shapes = {key: [*values.shape] for key, values in saved.items()}
    frozen = {key: values.numpy() for key, values in saved.items() if "lora_" not in key}
    adapter = save_adapter(folder / "adapter", config, draw_factors(shapes, 0) | frozen)
    model, ids = peft.PeftModel.from_pretrained(base_model(name, base), adapter), list(PROMPT)
    for _ in range(OUTPUT_TOKENS):
        logprobs = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
        ids.append(int(logprobs[-1].argmax()))
    scores = logprobs.gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
    return {
        "method": f"peft {peft.__version__}, transformers {transformers.__version__}, fp32, greedy",
        "config": config,
        "saved": shapes,
        "prompt": PROMPT,
        "output": ids[len(PROMPT) :],
        "logprobs": [round(score, 5) for score in scores.tolist()],
    }


goldens = json.loads(GOLDENS.read_text()) if sys.argv[1:] else {}
for name in sys.argv[1:] or ADAPTER_CONFIGS:
    with tempfile.TemporaryDirectory() as folder:
        goldens[name] = golden_of(name, Path(folder))
GOLDENS.write_text(json.dumps(goldens, separators=(",", ":")) + "\n")
