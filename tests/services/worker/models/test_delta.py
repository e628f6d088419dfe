"""What only the families with a gated delta net have. test_family_models.py has the rest."""

import json

import numpy as np
import pytest

from sluice.services.worker.weights.renames import TensorNames
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import read_model_config
from sluice.shared.protocol.messages import ChoiceParams
from tests.family_models import FAMILY_CONFIGS, family_tensors, write_family_model
from tests.services.worker.driver import logprobs_of, start_worker, tokens_of
from tests.services.worker.models.test_family_models import assert_goldens, outputs
from tests.services.worker.step.test_speculation import run
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS

DRAFTS = json.dumps({"num_speculative_tokens": 5, "prompt_lookup_min": 1})


def config_of(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(FAMILY_CONFIGS[name] | changes))
    return read_model_config(folder)


def test_the_triton_ops_match_transformers(triton_runtime, tmp_path):
    prompts, count = slice(None), OUTPUT_TOKENS
    if triton_runtime.device.kind != "cuda":  # the interpreter is slow
        prompts, count = slice(0, 1), 2
    folder = write_family_model("qwen3_next", tmp_path)
    worker = start_worker(triton_runtime, folder, True, num_device_blocks=160)
    assert_goldens(outputs(worker, PROMPTS[prompts], count), "qwen3_next", prompts, count)


def test_drafts_and_scoring_give_the_same_bits_across_grid_lines(cpu_runtime, tmp_path):
    tensors = family_tensors("qwen3_5_text")
    # Two tokens are far the likeliest, so half of the drafts are right.
    head = tensors["lm_head.weight"] = np.zeros_like(tensors["model.embed_tokens.weight"])
    head[3:5] = np.outer([3, -3], tensors["model.embed_tokens.weight"][0])
    folder = write_family_model("qwen3_5_text", tmp_path, tensors=tensors)
    settings = {"num_device_blocks": 160}
    requests = [(prompt, ChoiceParams(60, temperature=0.7, seed=3)) for prompt in PROMPTS]
    worker = start_worker(cpu_runtime, folder, False, **settings)
    plain, _ = run(worker, requests)
    drafting = start_worker(cpu_runtime, folder, False, speculative_config=DRAFTS, **settings)
    drafted, plans = run(drafting, requests)
    for read in (tokens_of, logprobs_of):
        assert list(map(read, drafted)) == list(map(read, plain))
    assert any(plan.rewind for plan in plans), "no draft missed"
    assert sum(len(plan.rows) for plan in plans) < sum(map(len, drafted)) - 10, "few drafts hit"
    assert len(set(logprobs_of(plain[0]))) > 15, "the logprobs hide the state"

    text = PROMPTS[0] + tokens_of(plain[0])
    [scored], _ = run(worker, [(text, ChoiceParams(1, prompt_logprobs=0))])
    assert scored[0].prompt_scores.logprobs[-60:] == logprobs_of(plain[0])


@pytest.mark.parametrize(
    ("name", "module", "rows"),
    [
        ("qwen3_5_text", "in_proj_qkv", {"q": [0, 1], "k": [2, 3], "v": [4, 5, 6, 7]}),
        ("qwen3_next", "in_proj_qkvz", {"q": [0, 6], "k": [1, 7], "v": [2, 3, 8, 9]}),
    ],
)
def test_scales_by_block_follow_their_heads(tmp_path, name, module, rows):
    config = config_of(tmp_path, name, linear_key_head_dim=128, linear_value_head_dim=128)
    blocks, module = np.arange(12 if "z" in module else 8), f"model.layers.0.linear_attn.{module}"
    stored = {f"{module}.weight": blocks.repeat(128), f"{module}.weight_scale_inv": blocks}
    served = TensorNames(config).served({k: v[:, None] for k, v in stored.items()}, tmp_path)
    for part, own in rows.items():
        assert served[f"{module}.{part}.weight_scale"].ravel().tolist() == own
        assert served[f"{module}.{part}.weight"][::128].ravel().tolist() == own


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_num_value_heads", 3),
        ("linear_key_head_dim", 96),
        ("linear_value_head_dim", 256),
        ("linear_conv_kernel_dim", 2),
        ("output_gate_type", "sigmoid"),
        ("hidden_act", "gelu_pytorch_tanh"),
        ("attn_output_gate", False),
        ("layer_types", ["linear_attention", "sliding_attention", "full_attention"]),
        ("layer_types", ["linear_attention"] * 3),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(SluiceError, match=key):
        config_of(tmp_path, "qwen3_5_text", **{key: value})
