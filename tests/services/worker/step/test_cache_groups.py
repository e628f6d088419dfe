"""Models with windows or recurrent state, on a real worker: the cache changes none of the bits."""

import numpy as np
import pytest
from msgspec.structs import replace

from sluice.services.gateway.control import changes
from sluice.services.worker.backends.reference import ReferenceBackend
from sluice.services.worker.builder import WorkerBuilder
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Admit, ChoiceParams, Plan, Reset
from tests.family_models import family_tensors, write_family_model
from tests.replay import experts_of
from tests.rig.repetitive import write_repetitive_family
from tests.services.worker.driver import Driver, logprobs_of, settings_for, start_worker, tokens_of
from tests.services.worker.step.test_speculation import CONFIG as DRAFTS
from tests.services.worker.weights.test_folder_rules import stage

PROMPT = np.random.RandomState(0).randint(3, 2000, 150).tolist()
SAMPLED = ChoiceParams(90, temperature=1.0, seed=7, top_k=50)
ROUTED = {"enable_return_routed_experts": True}


def bits(deltas):
    return tokens_of(deltas), logprobs_of(deltas)


def assert_one_result(worker):
    """Alone, from the cache, in a crowd that is preempted, after a move, and when scored."""
    driver, has_routes = Driver(worker), worker.lifecycle.runner.rows.bounds.routes
    params = replace(SAMPLED, routed_from=0 if has_routes else None)
    stats = driver.replica.status().stats
    tokens, logprobs = expected = bits(alone := driver.run_one(PROMPT, params))
    assert 0 < stats.drafts_kept < stats.drafts_run

    next_turn = driver.run_one(PROMPT + tokens + [9], replace(params, max_tokens=4))
    cold = driver.submit(PROMPT + tokens + [9], replace(params, max_tokens=4), cache_salt="cold")
    driver.run()
    assert (next_turn[0].cached_tokens, cold[0].cached_tokens) == (224, 0)
    assert bits(next_turn) == bits(cold)

    crowd = [driver.submit(PROMPT, params, cache_salt=str(n // 3)) for n in range(9)]
    driver.submit(PROMPT[:70], ChoiceParams(40, frequency_penalty=0.5))
    driver.run()
    assert stats.preemptions or not worker.lifecycle.capacity.has_full_group  # then none grows
    assert any(deltas[0].cached_tokens >= 128 for deltas in crowd)
    assert [bits(deltas) for deltas in crowd] == [expected] * len(crowd)
    for deltas in crowd if has_routes else ():
        np.testing.assert_array_equal(experts_of(worker, deltas), experts_of(worker, alone))

    moved = driver.submit(PROMPT, params, output=tokens[:37], cache_salt="elsewhere")
    scored = driver.submit(PROMPT + tokens, ChoiceParams(1, prompt_logprobs=0))
    driver.run()
    assert bits(alone[:37] + moved) == expected
    assert scored[0].prompt_scores.logprobs[-len(tokens) :] == logprobs
    assert driver.replica.status().stats.used_blocks == 0


@pytest.mark.parametrize(("name", "blocks"), [("qwen3_5_moe", 44), ("gemma4-experts", 40)])
def test_a_request_has_one_result_with_drafts_and_routed_experts(start, tmp_path, name, blocks):
    folder = write_repetitive_family(name, tmp_path)
    assert_one_result(start(folder, speculative_config=DRAFTS, num_device_blocks=blocks, **ROUTED))


@pytest.mark.parametrize(("name", "blocks"), [("qwen3_next", 64), ("mistral", 20)])
def test_a_request_has_one_result_in_fp8(start, tmp_path, name, blocks):
    settings = {"speculative_config": DRAFTS, "num_device_blocks": blocks, "dtype": "bfloat16"}
    settings |= {"kv_cache_dtype": "fp8", "quantization": "fp8"}
    assert_one_result(start(write_repetitive_family(name, tmp_path), **settings))


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_unified"])
@pytest.mark.parametrize("keep_kv", [True, False])
def test_a_request_goes_on_across_an_update(cpu_runtime, tmp_path, name, keep_kv):
    """Only the last norm changes, so KV and state that are kept are the new weights' too."""
    tensors = {k: v / 2 if "model.norm" in k else v for k, v in family_tensors(name).items()}
    old = write_family_model(name, tmp_path / "old")
    new = write_family_model(name, tmp_path / "new", tensors=tensors)
    driver = Driver(worker := start_worker(cpu_runtime, old, False, data_dir=tmp_path))

    def commit(change, digest=None):
        control = driver.replica.control.current
        changed = change.apply_to(control, digest)
        driver.replica.control.see(replace(changed, revision=control.revision + 1))
        driver.run()

    driver.replica.control.see(Control(database="test", revision=1))
    deltas = driver.submit(PROMPT, SAMPLED)
    while len(deltas) < 20:
        driver.turn()
    commit(changes.pause("keep", keep_kv=keep_kv))
    commit(changes.update_weights(str(new), "new"), stage(worker, new).digest)
    before, driver.sent = len(deltas), []
    commit(changes.resume())
    assert any(plan.admit for plan in driver.sent) != keep_kv

    text = PROMPT + tokens_of(deltas)
    assert bool(driver.run_one(text, ChoiceParams(1))[0].cached_tokens) != keep_kv
    [scored] = driver.run_one(text, ChoiceParams(1, prompt_logprobs=0))
    scores = scored.prompt_scores.logprobs[-len(deltas) :]
    is_new = [score == own for score, own in zip(scores, logprobs_of(deltas), strict=True)]
    assert is_new == [False] * before + [True] * (SAMPLED.max_tokens - before)


@pytest.fixture(scope="module")
def hybrid(cpu_runtime, tmp_path_factory):
    folder = write_family_model("qwen3_5_text", tmp_path_factory.mktemp("hybrid"))
    return start_worker(cpu_runtime, folder, False)


@pytest.mark.parametrize(
    ("cause", "cached", "fields"),
    [
        ("cannot start at 16 from a snapshot of 0 blocks", 16, {}),
        ("row 3 has no snapshot of 1 blocks", 0, {"snapshots": [(3, [1])]}),
        ("is given 1 blocks for 0 windowed groups", 0, {"slide": [(0, [3])]}),
    ],
)
def test_a_plan_that_would_misuse_state_or_windows_is_refused(hybrid, cause, cached, fields):
    hybrid.handle(Reset("a"))
    admit = Admit(0, 0, PROMPT[:20], cached, 30, [1, 2], SAMPLED, 20)
    assert cause in hybrid.handle(Plan("a", 0, [], [admit], [], [0], [1], **fields)).message


def builder_of(runtime, folder, ranks=1, **options):
    settings = settings_for(folder, **options)
    return WorkerBuilder(settings, ReferenceBackend(settings, runtime), folder, RankGroup(0, ranks))


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_unified"])
def test_ranks_that_repeat_only_some_of_their_cache_each_keep_a_part(cpu_runtime, tmp_path, name):
    builder = builder_of(cpu_runtime, write_family_model(name, tmp_path), ranks=2)
    assert builder.block_bytes == 2 * builder.allocate_model("").layout.block_bytes


def test_fewer_rows_run_where_their_state_would_not_fit(cpu_runtime, tmp_path, monkeypatch):
    folder = write_family_model("qwen3_5_text", tmp_path)
    assert builder_of(cpu_runtime, folder, max_num_seqs=256).capacity(64).max_rows == 256
    monkeypatch.setattr(cpu_runtime.device, "memory", lambda: (4 << 20, 4 << 20))
    builder = builder_of(cpu_runtime, folder, max_num_seqs=256)
    states = builder.allocate_model("").layout.states.values()
    assert 1 << 19 < builder.capacity(64).max_rows * sum(one.nbytes for one in states) < 4e6 / 3
