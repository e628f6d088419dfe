"""The sampler on both op sets, against a sort in fp64 and the definition of a draw."""

import numpy as np
import pytest

from sluice.kernels.reference import draw
from sluice.kernels.state.rows import Drawn, Finish, Row
from tests.kernels.sampling_reference import VOCAB, kept_by_sorting, make_logits, sample
from tests.support import DATA

FILTERS = [
    {"temperature": 1.0, "top_k": 50},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 700, "top_p": 0.55},
    {"temperature": 1.0, "top_p": 1e-9},
    {"temperature": 0.8, "min_p": 0.1},
    {"temperature": 1.0, "min_p": 1.0},
    {"temperature": 2.0, "min_p": 0.3, "top_p": 0.7},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 30, "top_p": 0.8},
]


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "masked"])
def test_filters_keep_what_a_sort_keeps(make_bench, kind):
    bench = make_bench(vocab=VOCAB)
    assert_kept_as_by_sorting(bench, bench.rounded(make_logits(bench.rng, kind)), FILTERS)


def test_filters_keep_what_a_sort_keeps_of_a_real_models_logits(make_bench):
    logits = np.load(DATA / "smollm2_logits.npy")
    bench = make_bench(vocab=len(logits))
    assert_kept_as_by_sorting(bench, bench.rounded(logits), FILTERS[:3])


def assert_kept_as_by_sorting(bench, logits, filters):
    params = [own | {"seed": -(7**20) + run, "choice": run} for run, own in enumerate(filters)]
    drawn = sample(bench, logits, params)
    for run, own in enumerate(filters):
        kept = kept_by_sorting(logits, **own)
        if sampler := getattr(bench.ops, "sampler", None):
            cut = bench.runtime.download(sampler.cuts)[run]
            pivot = cut.view(np.float32)[0]
            actual = (logits > pivot) | ((logits == pivot) & (np.arange(len(logits)) <= cut[1]))
        else:
            actual = draw.kept_tokens(logits, **{"top_k": 0, "top_p": 1} | own)
        np.testing.assert_array_equal(actual[logits > -np.inf], kept[logits > -np.inf])
        token = draw.draw(logits, kept, own["temperature"], params[run]["seed"], run, position=3)
        assert drawn[run, Drawn.TOKEN] == token


def test_a_draw_is_the_same_on_the_plain_and_the_filtered_path(make_bench):
    bench = make_bench(vocab=VOCAB)
    logits = bench.rounded(make_logits(bench.rng, "flat"))
    params = [{"seed": seed, "top_k": top_k} for seed in (1, 2) for top_k in (0, VOCAB - 1)]
    tokens = sample(bench, logits, params, temperature=1.0)[:, Drawn.TOKEN].tolist()
    assert tokens[0] == tokens[1] != tokens[2] == tokens[3]


@pytest.mark.parametrize("kind", ["peaked", "tied", "masked"])
def test_logprobs_are_the_models_own_and_ties_go_to_the_lowest_id(make_bench, kind):
    bench = make_bench(vocab=VOCAB)
    logits = bench.rounded(make_logits(bench.rng, kind))
    logprobs = logits - np.logaddexp.reduce(logits)
    top = np.argsort(-logits, kind="stable")[:20]
    greedy, drawn = sample(bench, logits, [{"top_logprobs": 20}, {"temperature": 3.0}])
    assert greedy[Drawn.TOKEN] == top[0]
    assert greedy[Drawn.TOP_TOKENS : Drawn.TOP_LOGPROBS].tolist() == top.tolist()
    np.testing.assert_allclose(
        greedy.view(np.float32)[Drawn.TOP_LOGPROBS :], logprobs[top], atol=1e-4
    )
    expected = logprobs[drawn[Drawn.TOKEN]]
    assert drawn.view(np.float32)[Drawn.LOGPROB] == pytest.approx(expected, abs=1e-4)


def test_a_row_ends_on_a_stop_id_or_at_its_limit_and_then_emits_nothing(make_bench):
    bench = make_bench(vocab=100)
    logits = np.eye(100)[42]
    params = [{"stop_ids": (7,) * 15 + (42,)}, {"limit": 4}, {"stop_ids": (7,)}]
    finishes = sample(bench, logits, params)[:, Drawn.FINISH].tolist()
    assert finishes == [Finish.STOP, Finish.LENGTH, Finish.NONE]
    bench.admit(3, [1, 2, 3], [1])
    _, runs = bench.stage({2: 1, 1: 1, 0: 1, 3: 2})
    bench.ops.sample(bench.tensor(np.tile(np.eye(100)[9], (runs, 1))))
    assert bench.table("drawn")[:4, Drawn.TOKEN].tolist() == [-1, -1, 9, -1]
    assert bench.table("tokens")[0, :5].tolist() == [1, 2, 3, 42, 9]
    assert bench.table("rows")[:4, Row.COMPUTED].tolist() == [4, 3, 3, 2]


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(varied):
    ids = np.array([0, 5, 2047, 2048, 3000, 4100])
    chances = np.array([0.3, 0.05, 0.1, 0.25, 0.1, 0.2])
    logits = np.full(4200, -1000, np.float32)
    logits[ids] = 0.5 * np.log(chances)
    keys = {"seed": 1, "choice": 0, "position": 9}
    tokens = [draw.draw(logits, logits < 1, 0.5, **keys | {varied: n}) for n in range(1500)]
    counts = np.bincount(tokens, minlength=4200)[ids]
    assert ((counts - 1500 * chances) ** 2 / (1500 * chances)).sum() < 20.5  # chi-square, p = 0.001
