"""Mixtures of experts and latent attention through HTTP, against what transformers generates."""

import itertools
import json

import pytest

from tests.rig.cluster import cluster
from tests.support import DATA, kill
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS, UPDATED, write_tiny_model

GOLDENS = json.loads((DATA / "tiny_models.json").read_text())
NAMES = ["qwen3_moe", "ernie4_5_moe", "deepseek_v3", UPDATED, "deepseek_v32-window", "glm_moe_dsa"]
NONE, WHOLE_BLOCKS = [0, 0, 0], [(len(prompt) - 1) // 16 * 16 for prompt in PROMPTS]
SETTINGS = {"swap_space": 0.02, "kv_transfer_timeout": 600}
DEVICE_BLOCKS = 16
SALTS = map(str, itertools.count())


def check(output, golden):
    assert output.result().tokens == golden["output_ids"]
    assert output.logprobs == pytest.approx(golden["output_logprobs"], abs=5e-3)
    return output.cached


def check_together(server, name, salt):
    """Return the tokens of each prompt that were cached. The pause makes them one batch."""
    server.do("pause")
    outputs = [server.start(prompt, OUTPUT_TOKENS, cache_salt=salt) for prompt in PROMPTS]
    server.do("resume")
    return [check(*pair) for pair in zip(outputs, GOLDENS[name], strict=True)]


@pytest.fixture(scope="module", params=NAMES)
def served(request, tiny_model, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("sparse"), tiny_model(request.param)
    with cluster(folder, model, num_device_blocks=DEVICE_BLOCKS, **SETTINGS) as server:
        yield server, request.param


def test_alone(served):
    server, name = served
    for prompt, golden in zip(PROMPTS, GOLDENS[name], strict=True):
        assert check(server.generate(prompt, OUTPUT_TOKENS, cache_salt=next(SALTS)), golden) == 0


def test_batched_and_then_from_the_cache(served):
    salt = next(SALTS)
    assert check_together(*served, salt) == NONE
    assert check_together(*served, salt) == WHOLE_BLOCKS


def test_from_the_host_tier(served):
    server, salt = served[0], next(SALTS)
    server.do("cache/clear")
    check_together(*served, salt)
    server.wait_for_saved(sum((len(prompt) + OUTPUT_TOKENS - 1) // 16 for prompt in PROMPTS))
    server.generate(range(3, 16 * DEVICE_BLOCKS), 1)  # overwrites every block on the device
    server.wait_until_idle()
    assert check_together(*served, salt) == WHOLE_BLOCKS


@pytest.mark.parametrize("name", NAMES)
def test_in_small_chunks(tiny_model, tmp_path, name):
    with cluster(tmp_path, tiny_model(name), max_num_batched_tokens=7, **SETTINGS) as server:
        assert check_together(server, name, "") == NONE


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    settings = SETTINGS | {"replicas": 2, "kv_store": folder / "store"}
    with cluster(folder, tiny_model(UPDATED), **settings) as server:
        yield server


def test_a_clear_and_an_update_leave_no_stale_latent_or_index(pair, tiny_model, tmp_path):
    check_together(pair, UPDATED, "")
    assert check_together(pair, UPDATED, "") == WHOLE_BLOCKS
    pair.do("cache/clear")
    assert check_together(pair, UPDATED, "") == NONE
    pair.do("weights", model=write_tiny_model(UPDATED, tmp_path, seed=1), version="new")
    assert check_together(pair, "updated", "") == NONE
    assert check_together(pair, "updated", "") == WHOLE_BLOCKS
    pair.do("weights", model=tiny_model(UPDATED), version="old")
    check_together(pair, UPDATED, "")


def test_a_killed_worker_changes_no_token(pair):
    right = pair.generate(PROMPTS[2], 200, cache_salt=next(SALTS))
    assert right.tokens[:OUTPUT_TOKENS] == GOLDENS[UPDATED][2]["output_ids"]
    pair.do("pause")
    output = pair.start(PROMPTS[2], 200, cache_salt=next(SALTS))
    with pair.in_mid_stream(output) as replica:
        kill(pair.part(replica, "worker"))
        assert len(output.tokens) < 200
    assert output.result().tokens == right.tokens
    assert output.logprobs == pytest.approx(right.logprobs, abs=5e-3)
    pair.wait_until_whole()
