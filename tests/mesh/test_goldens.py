"""The official client, through HTTP and Redis, against what transformers generates."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server import serving
from tests.support import DATA, SMOLLM2, wait_for
from tests.tiny_models import PROMPTS

GOLDENS = json.loads((DATA / "smollm2.json").read_text())[SMOLLM2]
TINY_GOLDENS = json.loads((DATA / "tiny_models.json").read_text())
BLOCK_SIZE = 16
ON_THE_CPU = "--device", "cpu"  # which computes in fp32, as the goldens did

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning"
)  # the client's, for this route


def check(server, golden, salt=""):
    """Generate a golden's output, compare it, and return how much of the prompt was cached."""
    reply = server.client.completions.create(
        model=server.client.models.list().data[0].id,
        prompt=golden["prompt_ids"],
        max_tokens=len(golden["output_ids"]),
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True, "return_token_ids": True, "cache_salt": salt},
    )
    [choice] = reply.choices
    assert choice.token_ids == golden["output_ids"]
    assert choice.logprobs.token_logprobs == pytest.approx(golden["output_logprobs"], abs=5e-3)
    assert reply.usage.completion_tokens == len(golden["output_ids"])
    return reply.usage.prompt_tokens_details.cached_tokens


def check_together(server, goldens, salt=""):
    with ThreadPoolExecutor(len(goldens)) as threads:
        return list(threads.map(lambda golden: check(server, golden, salt), goldens))


@pytest.fixture(scope="module")
def server():
    with serving(SMOLLM2, *ON_THE_CPU) as server:
        yield server


def test_alone(server):
    for index, golden in enumerate(GOLDENS):
        assert check(server, golden, salt=f"alone {index}") == 0


def test_batched(server):
    check_together(server, GOLDENS * 2, salt="batched")


def test_from_the_prefix_cache(server):
    check_together(server, GOLDENS, salt="twice")
    expected = [(len(golden["prompt_ids"]) - 1) // BLOCK_SIZE * BLOCK_SIZE for golden in GOLDENS]
    assert max(expected) > 0
    assert check_together(server, GOLDENS, salt="twice") == expected


def test_under_a_budget_of_32_tokens():
    assert max(len(golden["prompt_ids"]) for golden in GOLDENS) > 32
    with serving(SMOLLM2, *ON_THE_CPU, "--max-num-batched-tokens", 32) as server:
        check_together(server, GOLDENS)


def test_after_preemption():
    longest = max(len(golden["prompt_ids"] + golden["output_ids"]) for golden in GOLDENS)
    blocks = -(-longest // 4)  # small blocks, so that rows outgrow the pool while they decode
    with serving(SMOLLM2, *ON_THE_CPU, "--block-size", 4, "--num-device-blocks", blocks) as server:
        check_together(server, GOLDENS * 4)
        wait_for(lambda: server.metric("vllm:num_preemptions_total") > 0, "a preemption")
        wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "every block to be free")


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "ernie4_5"])
def test_the_other_architectures(tiny_model, name):
    pairs = zip(TINY_GOLDENS[name], PROMPTS, strict=True)
    with serving(tiny_model(name), *ON_THE_CPU) as server:
        check_together(server, [golden | {"prompt_ids": prompt} for golden, prompt in pairs])
