"""Routed experts, sampling masks and long top logprobs, from a real worker under the scheduler."""

import numpy as np
import pytest
from msgspec.structs import replace

from sluice.services.scheduler.batching import scheduler
from sluice.services.worker.backends.reference import ReferenceBackend
from sluice.services.worker.builder import WorkerBuilder
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.messages import ChoiceParams, Plan, TokenRules
from sluice.shared.replay import mask_ids
from tests.replay import PROMPT, ROUTES, assert_as_transformers, experts_of
from tests.services.worker.driver import Driver, settings_for, start_worker, tokens_of
from tests.tiny_models import VOCAB, write_repetitive_model

GREEDY = ChoiceParams(12, routed_from=0)
NGRAMS = '{"method": "ngram", "num_speculative_tokens": 3}'


def masks_of(deltas):
    return [mask_ids(one.mask, VOCAB).tolist() for delta in deltas for one in delta.extras]


@pytest.mark.parametrize(
    ("op_set", "name"),
    [
        *(("kernels", name) for name in list(ROUTES)[1:]),
        ("paddle", "qwen3_moe"),
        ("paddle", "deepseek_v32"),
    ],
)
def test_routed_experts_are_transformers_also_from_the_cache(cpu_runtime, tiny_model, op_set, name):
    settings = {"cpu_ops": op_set, "enable_return_routed_experts": True}
    driver = Driver(worker := start_worker(cpu_runtime, tiny_model(name), False, **settings))
    first = driver.run_one(PROMPT, GREEDY)
    assert_as_transformers(name, tokens_of(first), experts_of(worker, first))
    again = driver.run_one(PROMPT, replace(GREEDY, routed_from=7))
    assert again[0].cached_tokens == 80
    np.testing.assert_array_equal(experts_of(worker, again), experts_of(worker, first)[7:])


def test_tritons_routed_experts_are_transformers(triton_runtime, tiny_model):
    name = "qwen3_moe-unnormed"
    worker = start_worker(triton_runtime, tiny_model(name), True, enable_return_routed_experts=True)
    params = replace(GREEDY, max_tokens=1, sampling_mask=True)
    deltas = Driver(worker).run_one(PROMPT[:3], params)
    experts = np.sort(experts_of(worker, deltas))
    assert experts[:, 1].tolist() == ROUTES[name]["1"][:3] and not experts[:, [0, 2]].any()
    assert masks_of(deltas) == [tokens_of(deltas)]


@pytest.fixture(scope="module")
def routing(runtime, tiny_model):
    settings = {"enable_return_routed_experts": True, "num_device_blocks": 14}
    return start_worker(runtime, tiny_model("qwen3_moe"), runtime.device.kind == "cuda", **settings)


def test_routed_experts_survive_preemptions_and_go_on_from_a_delivered_output(routing):
    driver, long = Driver(routing), replace(GREEDY, max_tokens=70)
    alone = driver.run_one(PROMPT, long)
    expected = experts_of(routing, alone)
    crowd = [driver.submit(PROMPT, long, cache_salt=str(n // 2)) for n in range(4)]
    driver.run()
    assert driver.replica.status().stats.preemptions
    for deltas in crowd:
        np.testing.assert_array_equal(experts_of(routing, deltas), expected)
    moved = driver.submit(PROMPT, long, output=tokens_of(alone)[:5], cache_salt="elsewhere")
    driver.run()
    np.testing.assert_array_equal(experts_of(routing, alone[:5] + moved), expected)


def test_a_prefix_has_experts_whoever_computed_it_and_a_group_gets_them_once(routing, monkeypatch):
    driver, short = Driver(routing), replace(GREEDY, max_tokens=1)
    [unasked] = driver.run_one(PROMPT, replace(short, routed_from=None))
    assert unasked.extras is None
    starts = [0, 0, 0, 80, 82, 83]
    group = [driver.submit(PROMPT, replace(short, routed_from=start)) for start in starts]
    driver.run()
    for start, deltas in zip(starts, group, strict=True):
        assert_as_transformers("qwen3_moe", tokens_of(deltas), experts_of(routing, deltas), start)
    assert len({id(deltas[0].extras[0].prefix) for deltas in group[:3]}) == 1

    monkeypatch.setattr(scheduler, "MAX_ROUTED_TOKENS", 150)
    driver.sent.clear()
    for start in range(5):  # which share nothing that is sent
        driver.submit(PROMPT, replace(short, routed_from=start))
    driver.run()
    assert [len(plan.admit) for plan in driver.sent if isinstance(plan, Plan)] == [2, 2, 1]


def test_only_the_flag_changes_the_blocks_and_it_needs_experts(start, tiny_model, routing):
    plain = start(tiny_model("qwen3_moe"))
    layout, own = (worker.lifecycle.runner.graphs.pool.layout for worker in (plain, routing))
    assert layout.block_bytes == 3 * 2 * 2 * 32 * 16 * 4
    assert own.describe() == f"{layout.describe()} routed_experts:1x32"
    with pytest.raises(SluiceError, match="has no experts"):
        start(tiny_model("qwen3"), enable_return_routed_experts=True)


@pytest.mark.parametrize(("name", "ranks", "parts"), [("qwen3_moe", 4, 2), ("deepseek_v3", 2, 1)])
def test_each_distinct_shard_of_a_block_has_all_its_experts(
    cpu_runtime, tiny_model, name, ranks, parts
):
    settings = settings_for(folder := tiny_model(name), enable_return_routed_experts=True)
    backend = ReferenceBackend(settings, cpu_runtime)
    builder = WorkerBuilder(settings, backend, folder, RankGroup(0, ranks))
    assert builder.block_bytes == parts * builder.allocate_model("").layout.block_bytes


def test_routed_experts_lie_beside_kv_in_fp8(start, tiny_model):
    outputs = []
    for keeps in (False, True):
        worker = start(
            tiny_model("qwen3_moe"), kv_cache_dtype="fp8", enable_return_routed_experts=keeps
        )
        driver = Driver(worker)
        outputs += [driver.run_one(PROMPT, GREEDY) for _ in range(2)]
    assert all(tokens_of(deltas) == tokens_of(outputs[0]) for deltas in outputs)
    first, cached = (experts_of(worker, deltas) for deltas in outputs[2:])
    np.testing.assert_array_equal(first[:80], cached[:80])
    assert (np.sort(first[:, 0]) == ROUTES["qwen3_moe"]["0"])[:83].mean() > 0.9


def test_drafts_change_no_mask_expert_or_long_list(start, tmp_path):
    folder = write_repetitive_model(tmp_path / "model", "qwen3_moe")
    params = ChoiceParams(40, 1.0, top_p=0.9, seed=3, top_logprobs=25, min_tokens=2)
    params = replace(params, sampling_mask=True, routed_from=0, stop_ids=(1,))
    seen = []
    for drafts in (None, NGRAMS):
        worker = start(
            folder, speculative_config=drafts, enable_return_routed_experts=True, deterministic=True
        )
        deltas = (driver := Driver(worker)).run_one([3, 4, 5, 3, 4, 5], params)
        tops = [delta.top_logprobs for delta in deltas]
        seen.append((masks_of(deltas), experts_of(worker, deltas).tolist(), tops))
    stats = driver.replica.status().stats
    assert 0 < stats.drafts_kept < stats.drafts_run
    assert seen[0] == seen[1] and len(seen[0][1]) == 6 + 39


def test_a_mask_is_the_tokens_that_have_a_processed_logprob(fast_worker):
    base = ChoiceParams(6, 0.9, top_logprobs=128, logprobs_mode="processed_logprobs")
    base = replace(base, sampling_mask=True)
    each = [
        replace(base, top_k=100, frequency_penalty=2.0),  # more than a bitmap's 79 words
        replace(base, top_k=50, top_p=0.7),
        replace(base, min_p=0.2),
        replace(base, rules=TokenRules(allowed=(5, 9, 2499))),
        replace(base, grammar="start: /[a-f]{9}/"),
        replace(base, sampling_mask=False, top_logprobs=3),
    ]
    driver = Driver(fast_worker())
    *outputs, unasked = [driver.submit([5, 6, 7, n], own) for n, own in enumerate(each)]
    driver.run()
    assert not any(one.mask for delta in unasked for one in delta.extras or ())
    for deltas in outputs:
        assert len(deltas) == 6
        for delta, mask in zip(deltas, masks_of(deltas), strict=True):
            assert mask == sorted(token for token, value in delta.top_logprobs[0] if value > -9999)
            assert delta.extras[0].mask_logprob == pytest.approx(delta.logprobs[0], abs=1e-5)
    assert masks_of(outputs[3]) == [[5, 9, 2499]] * 6


def test_a_prompt_is_scored_with_long_lists_beside_one_with_short(fast_worker):
    driver, prompt = Driver(fast_worker()), [5, 6, 7, 8]
    scored = [driver.submit(prompt, ChoiceParams(1, prompt_logprobs=n)) for n in (20, 40)]
    driver.run()
    [drawn] = driver.run_one(prompt[:3], ChoiceParams(1, top_logprobs=40))
    short, long = (deltas[0].prompt_scores.top_logprobs for deltas in scored)
    assert [len(top) for top in long] == [40] * 3
    np.testing.assert_allclose([top[:20] for top in long], short, atol=1e-5)
    np.testing.assert_allclose(long[-1], drawn.top_logprobs[0], atol=1e-5)
