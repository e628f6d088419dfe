"""Runs of drafts: what the sampler keeps of them, and what it drafts next."""

import numpy as np
import pytest

from sluice.kernels.reference.drafts import draft
from sluice.kernels.state.rows import Bounds, Drawn, Finish, PlanError, Row
from sluice.shared.speculation import Speculation

SPECULATION = Speculation(3, 2, 4)
BOUNDS = Bounds(rows=4, context=2400, block_size=1024, tokens=16, speculation=SPECULATION)


def step(bench, wanted):
    """Run {row: the token that each of its runs is to draw}, and return the runs' lines."""
    _, runs = bench.stage({row: len(tokens) for row, tokens in wanted.items()})
    tokens = np.concatenate(list(wanted.values()))
    bench.ops.sample(bench.tensor(np.eye(64)[np.resize(tokens, runs)]))
    return bench.table("drawn")[: len(tokens)]


def test_the_drafts_follow_their_definition(make_bench):
    bench = make_bench(BOUNDS)
    sizes = [(2300, 8), (40, 2), (1, 9), (30, 60)]  # of the prompt, and of its vocabulary
    prompts = [bench.rng.integers(1, words + 1, length).tolist() for length, words in sizes]
    for row, prompt in enumerate(prompts):
        bench.admit(row, prompt, [1, 2, 3], cached=len(prompt) - 1)
    step(bench, {row: [1] for row in range(4)})
    for tokens, prompt in zip(bench.table("tokens"), prompts, strict=False):
        expected = draft(np.array([*prompt, 1]), SPECULATION).tolist()
        assert tokens[len(prompt) + 1 :][:3].tolist() == expected


def test_draws_are_kept_up_to_the_first_that_differs_from_its_draft_or_stops(make_bench):
    bench, prompt = make_bench(BOUNDS), [1, 2, 3, 4, 5, 6, 1]
    for row in range(4):
        bench.admit(row, prompt, [1], cached=6, stop_ids=(4,) if row == 3 else ())
    step(bench, {row: [2] for row in range(4)})  # each drafts 3, 4, 5
    drawn = step(bench, {0: [3, 4, 5, 9], 1: [3, 9, 5, 6], 2: [9, 4], 3: [3, 4, 5]})
    assert drawn[:, Drawn.TOKEN].tolist() == [3, 4, 5, 9, 3, 9, -1, -1, 9, -1, 3, 4, -1]
    assert drawn[[0, 4, 8, 10], Drawn.GUESSED].tolist() == [1, 1, 0, 1]
    assert drawn[[10, 11], Drawn.FINISH].tolist() == [Finish.NONE, Finish.STOP]
    state = bench.table("rows")[:4, [Row.COMPUTED, Row.LENGTH, Row.DONE]]
    assert state.tolist() == [[11, 12, 0], [9, 10, 0], [8, 9, 0], [9, 10, 1]]


@pytest.mark.parametrize(
    ("params", "count", "cause"),
    [({}, 5, "over the bounds"), ({"presence_penalty": 1}, 2, "adjusted")],
)
def test_drafts_that_cannot_be_checked_are_refused(make_bench, params, count, cause):
    bench = make_bench(BOUNDS)
    bench.admit(0, [1], [1], **params)
    bench.stage({0: 1})
    with pytest.raises(PlanError, match=cause):
        bench.stage({0: count})
