"""Every kernel compiles for Ampere, Ada and Hopper, from Paddle tensors and with no PyTorch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sluice.kernels

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
SHARED_MEMORY = {
    80: 99 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
}  # sm_86 takes sm_80's tiles, and has less
FOR_HOPPER = {"_hopper_matmul", "hopper_attention", "hopper_latent", "hopper_decode"}
FOR_HOPPER |= {"hopper_four_bit", "hopper_cascade", "hopper_shrink", "hopper_expand"}
FOR_HOPPER |= {"_large_matmul", "lone_expert", "hopper_experts"}
NOT_FOR_HOPPER = {"_matmul", "four_bit_matmul", "cascade_attention", "decode_attention"}
NOT_FOR_HOPPER |= {"lora_shrink", "lora_expand"}
FAMILIES = {"_gate_heads", "_mean_squares", "_embed_layers", "_gate"}
LATENT = {"_norm", "_latent_inputs", "_index_inputs", "_index_scores", "_choose", "_window"}
LATENT |= {"_by_head", "latent_attention", "merge_latent"}
LORA = {"lora_shrink", "lora_expand", "lora_experts", "lora_heads"}
EXTRAS = {"drawn_tops", "scored_tops", "sampling_masks", "pack_routes", "gather_routes"}
EXTRAS |= {"read_region"}
DELTA = {"convolve_delta", "solve_delta", "delta_prefill", "delta_decode", "finish_delta"}
DELTA |= {"copy_state"}
NGRAMS = {"append_tokens", "follow_ngrams", "_list_drafts"}
DRAFTS = {"learn_prompts", "learn_draws", "follow_suffixes"}
DRAFTS |= {"_hold", "_next_ids", "_place", "_gather_carried", "_weigh"}
FOUR_BIT = {"four_bit_matmul", "sort_pairs", "reorder_columns", "widen_weight", "hold_back"}


def kernel_names():
    """Jitted functions that are launched, as opposed to called by other kernels."""
    folder = Path(sluice.kernels.__file__).parent / "triton_ops"
    source = "\n".join(path.read_text() for path in folder.rglob("*.py"))
    jitted = re.findall(r"@(?:triton|gluon)\.jit.*\ndef (\w+)", source)
    called = r"(?<!def )(?<![\w.]){0}\(|(?<!\w)\({0}, \("  # or made a group of warps
    return {name for name in jitted if not re.search(called.format(name), source)}


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_the_card(cpu_runtime, triton_runtime, tmp_path, arch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(arch), tmp_path]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    unused = {
        80: {"_quantize", *FOR_HOPPER, *EXTRAS, *NGRAMS},
        89: FOR_HOPPER | LORA | LATENT | FAMILIES | EXTRAS | FOUR_BIT,  # with no FP8
        90: NOT_FOR_HOPPER,
    }[arch] | (set() if arch == 90 else DELTA | DRAFTS)
    assert {kernel["name"] for kernel in kernels} == kernel_names() - unused
    for kernel in kernels:
        assert Path(kernel["cubin"]).stat().st_size > 0
        assert kernel["shared"] <= SHARED_MEMORY[arch], kernel
