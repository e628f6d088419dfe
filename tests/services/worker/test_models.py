"""Whole tiny models on every op set, against transformers' goldens."""

import json

import pytest

from sluice.shared.messages import SamplingParams
from tests.services.worker.engine_driver import generate, logprobs_of, start_worker, tokens_of
from tests.support import DATA
from tests.tiny_models import CONFIGS, OUTPUT_TOKENS, PROMPTS

GOLDENS = json.loads((DATA / "tiny_models.json").read_text())


def assert_goldens(worker, name, tokens):
    outputs = generate(worker, PROMPTS, SamplingParams(tokens))
    for deltas, golden in zip(outputs, GOLDENS[name], strict=True):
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
