"""Whole tiny models on every op set, against transformers' goldens."""

import json

import pytest

from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import generate, logprobs_of, start_worker, tokens_of
from tests.support import DATA
from tests.tiny_models import CONFIGS, OUTPUT_TOKENS, PROMPTS, SPARSE

GOLDENS = json.loads((DATA / "tiny_models.json").read_text())


def assert_goldens(worker, name, tokens, prompts=slice(None)):
    outputs = generate(worker, PROMPTS[prompts], ChoiceParams(tokens))
    for deltas, golden in zip(outputs, GOLDENS[name][prompts], strict=True):
        assert tokens_of(deltas) == golden["output_ids"][:tokens]
        assert logprobs_of(deltas) == pytest.approx(golden["output_logprobs"][:tokens], abs=5e-4)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("ops", ["kernels", "paddle"])
def test_the_cpus_ops_match_transformers(cpu_runtime, tiny_model, name, ops):
    worker = start_worker(cpu_runtime, tiny_model(name), False, cpu_ops=ops)
    assert_goldens(worker, name, OUTPUT_TOKENS)


@pytest.mark.parametrize("name", ["qwen3", "qwen2", "ernie4_5"])
def test_triton_ops_match_transformers(triton_runtime, tiny_model, name):
    assert_goldens(start_worker(triton_runtime, tiny_model(name), True), name, 4)


# The interpreter is slow: it gets the prompt of 16 tokens, and just enough more to leave some out.
INTERPRETED = {"ernie4_5_moe": 2, "deepseek_v32": 3, "deepseek_v32-window": 6, "glm_moe_dsa": 3}
INTERPRETED |= {"qwen3_moe": 2, "deepseek_v3-full-rank": 2}


@pytest.mark.parametrize("name", SPARSE)
def test_triton_ops_match_transformers_on_sparse_models(triton_runtime, tiny_model, name):
    extent = [OUTPUT_TOKENS]
    if triton_runtime.device.kind != "cuda":
        if name not in INTERPRETED:
            pytest.skip("only a card is fast enough for every variant")
        extent = [INTERPRETED[name], slice(1, 2)]
    assert_goldens(start_worker(triton_runtime, tiny_model(name), True), name, *extent)
