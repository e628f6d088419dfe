"""Runs of drafts: what the sampler keeps of them, and what it drafts next."""

from dataclasses import replace

import numpy as np
import pytest

from sluice.kernels.drafts import FIRST_RECORD
from sluice.kernels.reference.ngram import draft
from sluice.kernels.reference.suffix import SuffixIndex
from sluice.kernels.state.rows import Bounds, Drawn, Finish, PlanError, Row
from sluice.shared.speculation import Speculation

SPECULATION = Speculation(3, 2, 4)
BOUNDS = Bounds(rows=4, context=2400, block_size=1024, tokens=16, speculation=SPECULATION)


def step(bench, wanted):
    """Run {row: the token that each of its runs is to draw}, and return the runs' lines."""
    _, runs = bench.stage({row: len(tokens) for row, tokens in wanted.items()})
    tokens = np.concatenate(list(wanted.values()))
    bench.ops.sample(bench.tensor(np.eye(64)[np.resize(tokens, runs)]))
    bench.ops.lookups.follow_ngrams(len(tokens))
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


def test_more_drafts_than_a_row_may_have_are_refused(make_bench):
    bench = make_bench(BOUNDS)
    bench.admit(0, [1], [1])
    bench.stage({0: 1})
    with pytest.raises(PlanError, match="over the bounds"):
        bench.stage({0: 5})


def test_penalties_and_min_tokens_count_the_drafts_before_a_run(make_bench):
    bench, prompt = make_bench(BOUNDS), [1, 2, 3, 4, 5, 6, 1]
    bench.admit(0, prompt, [1], cached=6, presence_penalty=2.0)
    bench.admit(1, prompt, [1], cached=6, min_tokens=3, stop_ids=(9,))
    eye, drawn = np.eye(64), None
    second = [eye[3], eye[4] + 2 * eye[3], eye[5] + 2 * eye[4]]  # each would repeat the draft
    second += [eye[token] + 2 * eye[9] for token in (3, 4, 5)]
    for count, logits in [(1, eye[[2, 2]]), (3, second)]:
        staged = bench.ops.rows.advance([0, 1], [count, count])
        bench.ops.rows.write_mask_indices(staged, [])
        _, runs = bench.ops.stage(staged)
        bench.ops.lookups.list_drafts(listed := bench.pinned([0] * 2 * count))
        bench.ops.sample(bench.tensor(np.resize(logits, (runs, 64))), staged.adjusted, False)
        bench.ops.lookups.follow_ngrams(2 * count)
        drawn = bench.table("drawn")[:6, Drawn.TOKEN].tolist()
    assert (listed.tolist(), drawn) == ([2, 3, 4] * 2, [3, 4, 5, 3, 4, 9])


def test_suffixes_are_followed_by_vote_within_a_scope(make_bench):
    speculation = Speculation(3, method="suffix", history=4096)
    bench = make_bench(replace(BOUNDS, speculation=speculation))
    lookups, taught = bench.ops.lookups, [7, 8, 20, 21, 7, 8, 20, 7, 8, 30, 9, 7, 8, 40, 41, 42]
    prompts, scopes = [taught, [7], [9, 7], [7]], [1, 1, 1, 2]
    for row, prompt in enumerate(prompts):
        bench.admit(row, prompt, [1], cached=len(prompt) - 1)
        bench.ops.rows.tables.write("scopes", [scopes[row]], row)

    spans = bench.pinned([[0, 0, len(taught), 0]])  # it must outlast its launch

    def draw(record, wanted):
        _, runs = bench.stage({row: len(tokens) for row, tokens in wanted.items()})
        if record == FIRST_RECORD + 100:
            lookups.learn_prompts(spans, FIRST_RECORD)
        tokens = np.concatenate(list(wanted.values()))
        bench.ops.sample(bench.tensor(np.eye(64)[np.resize(tokens, runs)]))
        lookups.learn_draws(len(tokens), record)
        lookups.follow_suffixes(len(tokens), record + len(tokens), 3)
        lengths, table = bench.table("rows")[:, Row.LENGTH], bench.table("tokens")
        return [table[row, lengths[row] :][:3].tolist() for row in wanted]

    commonest, longest, foreign = draw(FIRST_RECORD + 100, {1: [8], 2: [8], 3: [8]})
    assert (commonest[0], longest, foreign) == (20, [40, 41, 42], [0, 0, 0])
    draw(FIRST_RECORD + 200, {2: [40, 50, 51]})  # 40 was right, so 50 follows it, and 51 is void
    assert draw(FIRST_RECORD + 300, {1: [40]})[0][0] in (41, 50)
    assert draw(FIRST_RECORD + 4096 + 150, {0: [40]})[0][:2] == [50, 0]  # the prompt is forgotten


@pytest.mark.parametrize("listed", [None, 900])
def test_a_head_that_has_the_models_logits_guesses_its_seeded_draws(make_bench, listed):
    bench, vocab, columns = make_bench(BOUNDS, vocab=2500), 2500, None
    own = logits = bench.random(4, vocab)
    if listed:  # the head knows only some tokens, and the model draws no other
        ids, places = np.sort(bench.rng.choice(vocab, listed, replace=False)), np.full(vocab, -1)
        places[ids], own = np.arange(listed), logits[:, ids]
        logits, columns = np.where(places < 0, -1e4, logits), bench.runtime.tensor(places, "int32")
    for row, temperature in enumerate([0.0, 0.5, 1.0, 3.0]):
        bench.admit(row, [5] * (row + 1), [1], row, temperature=temperature, seed=-row, choice=row)
    every = dict.fromkeys(range(4), 1)
    bench.stage(every)
    bench.ops.heads.hold_progress()
    bench.ops.sample(bench.wide(logits), filtered=False)
    bench.ops.heads.swap_progress()
    bench.ops.heads.choose(bench.wide(own), bench.tensor(bench.random(4, 8)), columns, first=True)
    bench.ops.heads.swap_progress()
    bench.stage(every)
    bench.ops.sample(bench.wide(logits), filtered=False)
    assert bench.table("drawn")[:4, Drawn.GUESSED].all()


def test_no_collision_brings_a_token_from_another_scope(monkeypatch):
    tokens = np.array([[1, 2, 3], [1, 2, 9]], np.int32)
    index = SuffixIndex(tokens, scopes := np.array([1, 2], np.int32), 4096)
    monkeypatch.setattr(index, "_hash", lambda rows, _: (np.zeros((len(rows), 8), int),) * 2)
    index.learn(np.array([0]), np.array([2]), np.array([FIRST_RECORD]))
    for scopes[1], expected in [(2, 0), (1, 3)]:
        index.draft(np.array([1]), np.array([2]), FIRST_RECORD + 1)
        assert tokens[1, 2] == expected
