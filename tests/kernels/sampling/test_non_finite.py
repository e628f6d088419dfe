"""Logits that are not finite end their own row and no other, and no op hides an overflow."""

import numpy as np
import pytest

from sluice.kernels.layers import Linear, Norm
from sluice.kernels.mixers.attention import Heads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.rows import NON_FINITE, Bounds, Drawn, Row
from sluice.shared.speculation import Speculation
from tests.kernels.attention.test_attention import Scene
from tests.kernels.sampling_reference import sample

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")  # the interpreter

VOCAB = 2100  # two chunks
BAD = VOCAB - 1
PARAMS = [
    {},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.5, "top_logprobs": 2},
    {"repetition_penalty": 1e-30, "logit_bias": ((BAD, -100.0),), "temperature": 1.0},
    {"allowed": np.arange(VOCAB) < 3, "logprobs_mode": "processed_logprobs"},
]


@pytest.mark.parametrize("kind", ["nan", "inf", "all -inf", "past the clamp"])
def test_a_row_fails_alone_however_it_samples(make_bench, kind):
    bench = make_bench(vocab=VOCAB)
    sound = bench.random(VOCAB)
    sound[[1, 7]] = 9, -np.inf  # the penalty takes the first past the clamp, and neither is a fault
    broken = sound.copy()
    where, value = {
        "nan": (BAD, np.nan),
        "inf": (BAD, np.inf),
        "all -inf": (slice(None), -np.inf),
        "past the clamp": (BAD, 3e38),
    }[kind]
    broken[where] = value
    drawn = sample(bench, np.array([sound, broken]), [own for own in PARAMS for _ in range(2)])
    assert drawn[:, Drawn.TOKEN].tolist() == [1, NON_FINITE] * len(PARAMS)
    assert np.isfinite(drawn.view(np.float32)[::2, Drawn.LOGPROB]).all()
    state = bench.table("rows")[:8, [Row.LENGTH, Row.DONE]]
    assert state[::-1].tolist() == [[4, 0], [3, 1]] * len(PARAMS)


def step(bench, counts, wanted):
    """Each run draws its wanted token, or for None has NaN logits. Returns what was drawn."""
    _, runs = bench.stage(counts)
    logits = [np.full(64, np.nan) if token is None else np.eye(64)[token] for token in wanted]
    bench.ops.sample(bench.tensor(np.resize(logits, (runs, 64))))
    return bench.table("drawn")[: len(wanted), Drawn.TOKEN].tolist()


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_row_fails_in_the_middle_of_its_prompt_and_says_so_once(make_bench, drafts):
    bench = make_bench(Bounds(4, 64, 64, 16, Speculation(drafts)))
    for row in range(2):
        bench.admit(row, [1, 2, 3, 4], [1])
    assert step(bench, {0: 2, 1: 2}, [None, 5]) == [NON_FINITE, -1]
    assert step(bench, {0: 2, 1: 2}, [None, 5]) == [-1, 5]


def test_a_draft_fails_its_row_only_if_it_is_kept(make_bench):
    bench = make_bench(Bounds(4, 64, 64, 16, Speculation(3, 2, 4)))
    for row in range(3):
        bench.admit(row, [1, 2, 3, 4, 5, 6, 1], [1], cached=6)
    step(bench, {0: 1, 1: 1, 2: 1}, [2, 2, 2])
    bench.ops.lookups.follow_ngrams(3)  # each drafts 3, 4, 5
    drawn = step(bench, {0: 3, 1: 3, 2: 3}, [3, None, 5, 9, None, None, None, 4, 5])
    assert drawn == [3, NON_FINITE, -1, 9, -1, -1, NON_FINITE, -1, -1]
    assert bench.table("rows")[:3, Row.DONE].tolist() == [1, 0, 1]


def test_scoring_marks_each_position(make_bench):
    bench = make_bench()
    hidden, head = bench.random(3, 32), Linear(bench.tensor(bench.random(64, 32)))
    bench.ops.rows.tables.write("targets", [[5, 2]] * 3)
    bench.stage({})
    for spoiled, expected in [(1, [5, NON_FINITE, 5]), (0, [NON_FINITE, 5, 5])]:
        lines = np.where(np.arange(3)[:, None] == spoiled, np.nan, hidden)
        bench.ops.score(bench.tensor(lines), 0, head)
        assert bench.table("scores")[:3, Drawn.TOKEN].tolist() == expected


def test_a_norm_that_overflows_gives_nan_and_not_zeros(make_bench):
    bench = make_bench()
    residual = bench.runtime.tensor((bench.random(2, 40) * [[1], [1e30]]).astype("f4"), "float32")
    normed = bench.ops.add_norm(residual, None, Norm(bench.tensor(np.ones(40)), 0.1))
    assert np.isnan(bench.runtime.download(normed)).mean(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_fp8_does_not_turn_an_overflow_into_its_largest_value(make_bench, value):
    scene = Scene(make_bench, Heads(4, 1, 32), in_fp8=True)
    bench, ops = scene.bench, scene.bench.ops
    for row in range(2):
        scene.add(row, cached=0, count=1)
    batch = ops.prepare(bench.stage({0: 1, 1: 1})[0], scene.pool)
    qkv = bench.random(2, 6 * 32)
    qkv[1, -5] = value
    weight = bench.runtime.tensor(np.ones((32, 6 * 32), NUMPY_TYPES[FP8]), FP8)
    linear = Linear(weight, scales=bench.runtime.tensor(np.ones((32, 1), "f4"), "float32"))
    queries = bench.mixer.rope_kv(batch, bench.tensor(qkv), scene.layer)
    attended = bench.mixer.attention(batch, queries, scene.layer)
    for out in (attended, ops.linear(bench.tensor(qkv), linear)):
        assert np.isfinite(bench.runtime.download(out)).all(axis=1).tolist() == [True, False]
