"""Masks, biases, min_tokens, penalties, logprobs modes and scores, against definitions in fp64."""

from collections import Counter

import numpy as np
import pytest

from sluice.kernels.layers import Linear
from sluice.kernels.reference import draw
from sluice.kernels.state.rows import Bounds, Drawn
from sluice.shared.protocol.messages import MAX_LOGIT_BIAS, MAX_LOGPROB_IDS, ChoiceParams
from tests.kernels.sampling_reference import (
    VOCAB,
    kept_by_sorting,
    log_softmax,
    make_logits,
    sample,
)

BOUNDS = Bounds(rows=8, context=2048, block_size=16, tokens=32)
PROMPT, OUTPUT = 700, 600  # together more than one scan of the tokens
MODES = ["raw_logprobs", "temperature_logprobs", "processed_logprobs"]


def adjust_slowly(logits, tokens, params, allowed=True):
    logits = np.where(allowed, logits, -np.inf)
    for token, bias in params.logit_bias:
        logits[token] += bias
    if params.min_tokens > OUTPUT:
        logits[list(params.stop_ids)] = -np.inf
    for token in set(tokens):
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(tokens[PROMPT:]).items():
        logits[token] -= params.presence_penalty + count * params.frequency_penalty
    return logits


def assert_follows_the_definitions(entry, raw, tokens, own):
    params = ChoiceParams(1, **{name: own[name] for name in own.keys() - {"allowed"}})
    logits = adjust_slowly(raw, tokens, params, own.get("allowed", True))
    token, kept, temperature = logits.argmax(), True, params.temperature or 1.0
    if params.temperature:
        kept = kept_by_sorting(logits, temperature, params.top_k, params.top_p, params.min_p)
        token = draw.draw(logits, kept, temperature, params.seed, 0, len(tokens))
    assert entry[Drawn.TOKEN] == token

    ranked, scaled = {
        "raw_logprobs": (raw, raw),
        "temperature_logprobs": (logits, logits / temperature),
        "processed_logprobs": (logits, np.where(kept, logits / temperature, -np.inf)),
    }[params.logprobs_mode]
    logprobs, floats = np.maximum(log_softmax(scaled), -9999), entry.view(np.float32)
    assert floats[Drawn.LOGPROB] == pytest.approx(logprobs[token], abs=1e-4)
    top = np.argsort(-ranked, kind="stable")[: params.top_logprobs]
    assert entry[Drawn.TOP_TOKENS :][: len(top)].tolist() == top.tolist()
    np.testing.assert_allclose(floats[Drawn.TOP_LOGPROBS :][: len(top)], logprobs[top], atol=1e-4)
    return logprobs


def make_case(bench):
    """Logits, a history that is full of their best tokens, and each adjustment's parameters."""
    rng, logits = bench.rng, bench.rounded(make_logits(bench.rng, "peaked"))
    best = np.argsort(-logits).tolist()
    prompt = rng.permutation(best[0:40:2] * 2 + rng.integers(VOCAB, size=PROMPT - 40).tolist())
    output = rng.choice(best[0:60:3] + best[-9:] + [0, VOCAB - 1], OUTPUT)
    biased = rng.permutation(best[:10] + best[-(MAX_LOGIT_BIAS - 10) :]).tolist()
    adjustments = [
        {"allowed": rng.random(VOCAB) < 0.3},
        {"logit_bias": tuple(zip(biased, rng.uniform(-25, 25, len(biased)), strict=True))},
        {"min_tokens": OUTPUT + 1, "stop_ids": tuple(best[:16])},
        {"repetition_penalty": 1.3},
        {"presence_penalty": -1.5, "frequency_penalty": 0.11},
    ]
    return logits, [*prompt.tolist(), *output.tolist()], adjustments


def test_each_adjustment_changes_its_own_row_alone(make_bench):
    bench = make_bench(BOUNDS, vocab=VOCAB)
    logits, tokens, adjustments = make_case(bench)
    served_its_minimum = adjustments[2] | {"min_tokens": OUTPUT}
    common = {"logprobs_mode": "temperature_logprobs", "top_logprobs": 8}
    params = [own | common for own in [{}, *adjustments, served_its_minimum]]
    drawn = sample(bench, logits, params, tokens, prompt_length=PROMPT)
    for entry, own in zip(drawn, params, strict=True):
        assert_follows_the_definitions(entry, logits, tokens, own)
    assert len({entry[Drawn.TOP_TOKENS :].tobytes() for entry in drawn}) == 1 + len(adjustments)


@pytest.mark.parametrize("mode", MODES)
def test_each_logprobs_mode_matches_its_definition(make_bench, mode):
    bench = make_bench(BOUNDS, vocab=VOCAB)
    logits, tokens, adjustments = make_case(bench)
    everything = {name: value for own in adjustments for name, value in own.items()}
    params = [
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 1.7},
        {"temperature": 1.0, "top_k": 1},
        everything,
        everything | {"temperature": 2.0, "min_p": 0.01, "top_k": 40, "top_p": 0.9},
        {"temperature": 1.0, "top_k": 50, "allowed": np.arange(VOCAB) % 1000 == 299},
    ]
    params = [own | {"logprobs_mode": mode, "top_logprobs": 5, "seed": 11} for own in params]
    pool = [VOCAB - 1, *np.argsort(-logits)[:60], *bench.rng.integers(VOCAB, size=MAX_LOGPROB_IDS)]
    for own, count in zip(params, [MAX_LOGPROB_IDS, 0, 1, 40, 99, 70], strict=True):
        own["logprob_ids"] = tuple(map(int, bench.rng.permutation(pool[:count])))
    drawn = sample(bench, logits, params, tokens, prompt_length=PROMPT)
    by_id = bench.table("id_logprobs").view(np.float32)
    for run, (entry, own) in enumerate(zip(drawn, params, strict=True)):
        logprobs = assert_follows_the_definitions(entry, logits, tokens, own)
        ids = list(own["logprob_ids"])
        np.testing.assert_allclose(by_id[run, : len(ids)], logprobs[ids], atol=1e-4)


def test_a_penalty_finer_than_the_models_type_still_decides_top_k(make_bench):
    bench = make_bench(vocab=100)
    params = [{"temperature": 1.0, "top_k": 1, "repetition_penalty": 1.0001}]
    drawn = sample(bench, np.where(np.arange(100) < 4, 20.0, 0.0), params, tokens=(0, 1, 3))
    assert drawn[0, Drawn.TOKEN] == 2


def test_a_grammar_prevails_over_every_other_adjustment(make_bench):
    bench = make_bench(vocab=100)
    params = [
        {"min_tokens": 9, "stop_ids": (2,)},
        {"min_tokens": 9, "stop_ids": (2,), "temperature": 1.0, "top_k": 5},
        {"logit_bias": ((2, -100.0), (7, 100.0)), "temperature": 1e-5},
        {"repetition_penalty": 1e300, "temperature": 100.0, "top_p": 0.5},
        {"repetition_penalty": 1e-300},
    ]
    options = {"allowed": np.arange(100) == 2, "logprobs_mode": "processed_logprobs"}
    drawn = sample(bench, np.full(100, -3.0), params, **options)
    assert drawn[:, Drawn.TOKEN].tolist() == [2] * len(params)
    np.testing.assert_allclose(drawn.view(np.float32)[:, Drawn.LOGPROB], 0, atol=1e-6)


@pytest.mark.parametrize("kind", ["peaked", "tied"])
def test_scores_give_each_targets_logprob_rank_and_alternatives(make_bench, kind):
    bench = make_bench(vocab=VOCAB)
    logits = bench.rounded([make_logits(bench.rng, kind) for _ in range(4)])
    targets = [(VOCAB - 1, 0), (-1, 0), (int(logits[2].argmax()), 20), (4100, 3)]
    bench.ops.rows.tables.write("targets", targets, 7)
    bench.stage({})
    # Through the identity, each token's logits are one column of the head.
    head = Linear(bench.tensor(np.pad(logits.T, ((0, 0), (0, 12)))))
    bench.ops.score(bench.tensor(np.eye(4, 16)), 7, head)
    scores = bench.table("scores")
    assert np.flatnonzero(scores.any(axis=1)).tolist() == [7, 9, 10]
    for entry, own, (target, count) in zip(scores[7:11], logits, targets, strict=True):
        if target >= 0:
            order, logprobs = np.argsort(-own, kind="stable").tolist(), log_softmax(own)
            floats = entry.view(np.float32)
            assert floats[Drawn.LOGPROB] == pytest.approx(logprobs[target], abs=1e-4)
            assert entry[Drawn.RANK] == order.index(target) + 1
            assert entry[Drawn.TOP_TOKENS :][:count].tolist() == order[:count]
            top = floats[Drawn.TOP_LOGPROBS :][:count]
            np.testing.assert_allclose(top, logprobs[order[:count]], atol=1e-4)
