"""Prompt scores: against transformers, and the same however a prompt is cut up or restarted."""

import json

import numpy as np
import pytest

from sluice.kernels.ops import SCORE_TOKENS
from sluice.shared.protocol.messages import ChoiceParams, Fault, Scores
from tests.services.worker.driver import Driver, generate, logprobs_of, start_worker
from tests.services.worker.models.test_models import GOLDENS
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS, VOCAB, write_tiny_model

P = list(range(1000, 1200))
SCORED = ChoiceParams(1, prompt_logprobs=2)


def assert_same_scores(scores, expected):
    assert scores.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    np.testing.assert_allclose(scores.ranks, expected.ranks, atol=2)  # near ties may swap
    np.testing.assert_allclose(scores.top_logprobs, expected.top_logprobs, atol=1e-3)


@pytest.fixture
def whole(fast_worker):
    """P's scores, from one step."""
    [[delta]] = generate(fast_worker(max_num_batched_tokens=256), [P], SCORED)
    assert len(delta.prompt_scores.logprobs) == len(P) - 1
    return delta.prompt_scores


def test_scores_match_transformers_beside_a_row_that_is_not_scored(each_worker):
    goldens = GOLDENS["qwen3"]
    first, second = (PROMPTS[n] + goldens[n]["output_ids"] for n in (0, 1))
    params = [SCORED, ChoiceParams(1), ChoiceParams(2, prompt_logprobs=0), SCORED]
    outputs = generate(each_worker(), [first, [3, 4, 5], second, [9]], params)
    listed, unscored, bare, single = (deltas[0].prompt_scores for deltas in outputs)
    for scores, prompt, golden in [(listed, first, goldens[0]), (bare, second, goldens[1])]:
        assert len(scores.logprobs) == len(scores.ranks) == len(prompt) - 1
        tail = scores.logprobs[-OUTPUT_TOKENS:]
        assert tail == pytest.approx(golden["output_logprobs"], abs=5e-4)
        assert scores.ranks[-OUTPUT_TOKENS:] == [1] * OUTPUT_TOKENS
        assert min(scores.ranks[:4]) > 1
    assert [top[0][0] for top in listed.top_logprobs[-OUTPUT_TOKENS:]] == first[-OUTPUT_TOKENS:]
    assert {len(top) for top in listed.top_logprobs} == {2}
    assert (bare.top_logprobs, unscored, single) == ([], None, Scores())
    assert outputs[2][1].prompt_scores is None


def test_a_prompt_scored_twice_under_a_small_budget_gets_the_same_scores(fast_worker, whole):
    driver = Driver(fast_worker(max_num_batched_tokens=32))
    for _ in range(2):
        [delta] = driver.run_one(P, SCORED)
        assert_same_scores(delta.prompt_scores, whole)
        assert delta.cached_tokens == 0
    assert driver.run_one(P, ChoiceParams(1))[0].cached_tokens == 192


def test_scores_survive_a_preemption_in_the_middle_of_the_prompt(fast_worker, whole):
    driver = Driver(fast_worker(max_num_batched_tokens=4, num_device_blocks=15))
    driver.submit(PROMPTS[0], ChoiceParams(60))
    deltas = driver.run_one(P, SCORED)
    *_, again = (admit for message in driver.sent[1:] for admit in message.admit)
    assert 0 < again.cached <= again.score_from < len(P) - 1
    assert_same_scores(deltas[0].prompt_scores, whole)


def test_scores_survive_a_reset_in_the_middle_of_the_prompt(fast_worker, whole):
    driver = Driver(fast_worker(max_num_batched_tokens=32))
    deltas = driver.submit(P, SCORED)
    driver.turn()
    driver.replica.handle(Fault("a test"))
    driver.run()
    assert_same_scores(deltas[0].prompt_scores, whole)


def test_an_8000_token_prompt_is_scored_in_slices(runtime, tmp_path, monkeypatch):
    path = write_tiny_model("qwen3", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 8192}))
    sizes = {"max_num_batched_tokens": 500, "num_device_blocks": 512}
    worker = start_worker(runtime, tmp_path, runtime.device.kind == "cuda", **sizes)
    prompt = np.random.default_rng(0).integers(VOCAB, size=7990).tolist()
    [drawn] = generate(worker, [prompt], ChoiceParams(10, temperature=1.0))

    ops, heights = worker.lifecycle.runner.graphs.ops, []
    score = ops.score
    monkeypatch.setattr(ops, "score", lambda x, *rest: heights.append(len(x)) or score(x, *rest))
    [[delta]] = generate(worker, [prompt + [delta.tokens[0] for delta in drawn]], SCORED)
    assert (max(heights), sum(heights)) == (SCORE_TOKENS, 7999)
    assert len(delta.prompt_scores.logprobs) == 7999
    assert delta.prompt_scores.logprobs[-10:] == pytest.approx(logprobs_of(drawn), abs=1e-3)
