"""A request whose logits are not finite fails, and leaves no trace in any other's output."""

import json

import pytest
from safetensors.numpy import save_file

from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import Driver, logprobs_of, start_worker, tokens_of
from tests.support import DATA
from tests.tiny_models import PROMPTS, tiny_tensors, write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")  # the interpreter

GOLDENS = json.loads((DATA / "tiny_models.json").read_text())
POISON = 2  # a token whose embedding overflows
TOKENS = 3


@pytest.fixture(params=["kernels", "paddle", "triton"])
def start_poisoned(request, tmp_path):
    triton = request.param == "triton"
    runtime = request.getfixturevalue("triton_runtime" if triton else "cpu_runtime")

    def start(name, **settings):
        if triton and runtime.device.kind != "cuda" and name != "qwen3":
            pytest.skip("only a card is fast enough for every model")
        tensors = tiny_tensors(name)
        tensors["model.embed_tokens.weight"][POISON] = 3e38
        save_file(tensors, write_tiny_model(name, tmp_path) / "model.safetensors")
        cpu_ops = "kernels" if triton else request.param
        return Driver(start_worker(runtime, tmp_path, triton, cpu_ops=cpu_ops, **settings))

    return start


def assert_failed(deltas, after=0):
    assert len(tokens_of(deltas)) == after
    assert (deltas[-1].finish, deltas[-1].code) == ("error", "non_finite_logits")


def assert_golden(deltas, golden):
    assert tokens_of(deltas) == golden["output_ids"][:TOKENS]
    assert logprobs_of(deltas) == pytest.approx(golden["output_logprobs"][:TOKENS], abs=5e-4)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "deepseek_v3", "deepseek_v32"])
def test_neither_rows_beside_it_nor_later_users_of_its_blocks_are_harmed(start_poisoned, name):
    driver = start_poisoned(name, num_device_blocks=3)
    beside = driver.submit(PROMPTS[0], ChoiceParams(TOKENS))
    failed = driver.submit([POISON] * 29, ChoiceParams(TOKENS, temperature=1.0))
    driver.run()
    assert_failed(failed)
    assert_golden(beside, GOLDENS[name][0])

    later = [driver.submit(prompt, ChoiceParams(TOKENS)) for prompt in PROMPTS[:2]]
    driver.run()
    for deltas, golden in zip(later, GOLDENS[name], strict=False):
        assert_golden(deltas, golden)


@pytest.mark.parametrize("after", [0, 9], ids=["in the last chunk", "in an earlier chunk"])
def test_a_prefix_that_it_has_in_common_with_another_is_not_spoiled(start_poisoned, after):
    """In prefill, a masked token's NaN times 0 reaches the KV of the tokens before it."""
    driver, prompt = start_poisoned("qwen3", max_num_batched_tokens=16, block_size=4), PROMPTS[1]
    failed = driver.submit(prompt[:9] + [POISON] + [5] * after, ChoiceParams(TOKENS))
    waiting = driver.submit(prompt, ChoiceParams(TOKENS))
    driver.run()
    assert_failed(failed)
    assert_golden(waiting, GOLDENS["qwen3"][1])


def test_it_fails_while_it_decodes_or_scores(start_poisoned):
    speculation = '{"method": "ngram", "num_speculative_tokens": 2}'
    driver = start_poisoned("qwen3", speculative_config=speculation)
    decoding = driver.submit(PROMPTS[0], ChoiceParams(TOKENS, logit_bias=((POISON, 100.0),)))
    scoring = driver.submit([5, POISON, 6], ChoiceParams(1, prompt_logprobs=1))
    beside = driver.submit(PROMPTS[0], ChoiceParams(TOKENS))
    driver.run()
    assert_failed(decoding, after=1)
    assert_failed(scoring)
    assert_golden(beside, GOLDENS["qwen3"][0])


def test_a_scored_position_fails_it_though_its_last_logits_are_finite(start_poisoned):
    """Three layers with a window of 20 tokens forget the poison."""
    driver = start_poisoned("deepseek_v32-window", max_num_batched_tokens=96)
    prompt = [5, POISON, *PROMPTS[2]]
    assert_failed(driver.run_one(prompt, ChoiceParams(1, prompt_logprobs=0)))
    assert driver.run_one(prompt, ChoiceParams(1))[-1].finish == "length"
