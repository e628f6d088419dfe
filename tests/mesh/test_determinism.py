"""With default flags a request has one result, in bits, whatever happens around it."""

import asyncio
import json

import pytest

from benchmarks.determinism import measure
from tests.rig.client import Client
from tests.rig.cluster import cluster
from tests.rig.mesh import P, store_files, variables
from tests.server import serving
from tests.support import kill, wait_for
from tests.tiny_models import write_repetitive_model

DRAFTS = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
SAMPLED = {"temperature": 1, "seed": 7, "top_k": 50}
PROMPT_TOKENS, BLOCKS = 250, 34  # two prompts fit into the pool, but not with their outputs


def check(*urls, runs, seed=0):
    return asyncio.run(measure(list(urls), runs, PROMPT_TOKENS, seed))


def assert_one_result(*urls, runs):
    """Preemption and partial hits hang on timing, so it goes on until it has seen them."""
    for seed in range(10):
        report = check(*urls, runs=runs, seed=seed)
        assert (report["results"], report["rescorings_that_differ"]) == (1, 0), report
        if report["preemptions"] and len(report["runs_by_cached_tokens"]) == 3:
            return
    pytest.fail(f"The load was too mild: {report}")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_repetitive_model(tmp_path_factory.mktemp("six"))


@pytest.fixture(scope="module")
def plain(model):
    """It takes a prompt whole, and has neither a cache nor drafts."""
    with serving(model, "--no-enable-prefix-caching", env=variables()) as server:
        yield Client(server.url)


@pytest.fixture(scope="module")
def busy(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("busy")
    settings = {"replicas": 2, "kv_store": folder / "store", "speculative_config": DRAFTS}
    settings |= {"max_num_batched_tokens": 37, "num_device_blocks": BLOCKS}
    with cluster(folder, model, kv_transfer_timeout=600, **settings) as server:
        yield server


def bits(output):
    return output.result().tokens, output.logprobs


def test_load_budgets_caches_preemption_and_drafts_change_no_bit(plain, busy):
    assert_one_result(plain.url, busy.url, runs=60)
    assert busy.server.metric("vllm:spec_decode_num_accepted_tokens_total")


def test_a_prefix_from_any_tier_changes_no_bit(plain, busy):
    expected = bits(plain.generate(P, 20, **SAMPLED))
    busy.do("cache/clear")
    assert busy.generate(P, 1).cached == 0
    wait_for(lambda: len(store_files(busy.folder / "store")) >= len(P) // 16, "the store")
    for dropped in ([], ["device"], ["device", "host"]):
        busy.wait_until_idle()
        if dropped:
            busy.do("cache/clear", tiers=dropped)
        output = busy.generate(P, 20, **SAMPLED)
        assert output.cached and bits(output) == expected, dropped


def test_failover_changes_no_bit(plain, busy):
    fields = SAMPLED | {"frequency_penalty": 0.01}
    expected = bits(plain.generate(P[:40], 400, **fields))
    busy.do("pause")
    stream = busy.start(P[:40], 400, **fields)
    with busy.in_mid_stream(stream) as replica:
        kill(busy.part(replica, "worker"))
        assert len(stream.tokens) < 400
    assert bits(stream) == expected


def test_a_mixture_of_experts_has_one_result(tiny_model):
    env = variables(max_num_batched_tokens=100, num_device_blocks=BLOCKS)
    with serving(tiny_model("qwen3_moe"), "--deterministic", env=env) as server:
        assert_one_result(server.url, runs=30)


def test_the_check_finds_the_differences_of_paddles_own_ops(tiny_model):
    with serving(tiny_model("qwen3"), "--cpu-ops", "paddle", env=variables()) as server:
        report = check(server.url, runs=10)
    assert report["results"] > 1 and report["rescorings_that_differ"], report
