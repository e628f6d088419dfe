"""Sampling masks and long lists of top logprobs, on every op set."""

import numpy as np
import pytest

from sluice.kernels.layers import Linear
from sluice.kernels.reference import draw
from sluice.kernels.state.rows import Bounds, Drawn, Mask, in_entry
from sluice.shared.protocol.messages import MAX_TOP_LOGPROBS
from sluice.shared.replay import bitmap_words, mask_ids
from sluice.shared.speculation import Speculation
from tests.kernels.sampling_reference import kept_by_sorting, log_softmax, make_logits, sample

VOCAB = 4201  # three chunks, and a ragged word
WORDS, POISON = bitmap_words(VOCAB), 0x7F7F7F7F
FILTERS = [
    {"temperature": 0.8, "top_k": 50},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 1.3, "min_p": 0.05},
    {"temperature": 0.7, "top_k": WORDS, "top_p": 0.999},
    {"temperature": 1.0, "top_k": 40, "min_p": 0.5, "top_p": 0.83},
    {"temperature": 1.0},
]


def masks_of(bench, params):
    """List the last draws' masks, each in the least room that its row may be given."""
    most = [(own.get("top_k") or WORDS) if own.get("temperature") else 1 for own in params]
    rooms = np.minimum(most, WORDS)
    starts = np.cumsum(rooms + Mask.IDS + 1) - rooms - Mask.IDS - 1
    out = bench.pinned(np.full(starts[-1] + rooms[-1] + Mask.IDS + 1, POISON))
    bench.ops.extras.list_masks(places := bench.pinned(np.stack([starts, rooms], 1)), out)
    bench.runtime.device.synchronize()
    masks = []
    for start, room in places:
        count, words = out[start + Mask.COUNT], out[start + Mask.IDS :]
        assert words[room] == POISON
        ids = mask_ids(words[: min(count, room)].tobytes(), VOCAB)
        assert len(ids) == count
        masks.append((ids.tolist(), out.view(np.float32)[start + Mask.LOGPROB]))
    return masks


def test_a_mask_is_the_set_that_sorting_keeps_and_that_was_drawn_from(make_bench):
    bench = make_bench(vocab=VOCAB)
    kinds = ["peaked", "tied", "peaked", "peaked", "tied", "tied", "tied"]
    each = bench.rounded([make_logits(bench.rng, kind)[:VOCAB] for kind in kinds])
    params = [*FILTERS, {}]
    drawn = sample(bench, each, params, seed=5, limit=4)  # each row ends with its token
    *masks, greedy = masks_of(bench, params)
    assert greedy == ([each[-1].argmax()], 0)
    for own, logits, entry, (ids, logprob) in zip(FILTERS, each, drawn, masks, strict=False):
        kept, token = kept_by_sorting(logits, **own), entry[Drawn.TOKEN]
        assert ids == np.flatnonzero(kept).tolist(), own
        assert token == draw.draw(logits, kept, own["temperature"], 5, 0, position=3)
        expected = log_softmax(logits[ids] / own["temperature"])[ids.index(token)]
        assert logprob == pytest.approx(expected, abs=1e-4)


def test_a_mask_follows_grammars_biases_penalties_and_min_tokens(make_bench):
    bench = make_bench(vocab=VOCAB)
    logits = bench.rounded(make_logits(bench.rng, "peaked")[:VOCAB])
    logits[[1, 2, 3]], logits[4000] = 30, -np.inf  # the prompt's tokens are the best
    order, everything = np.argsort(-logits, kind="stable").tolist(), np.arange(VOCAB)
    few = [7, 2050, 4200]
    cases = [
        ({"allowed": np.isin(everything, few), "top_k": 50}, few),
        ({"allowed": everything % 2 == 1}, everything[1::2].tolist()),
        ({"repetition_penalty": 1e3, "top_k": 5}, order[3:8]),
        ({"logit_bias": ((9, 100.0), (1, -100.0)), "top_k": 3}, [9, 2, 3]),
        ({"min_tokens": 1, "stop_ids": (2,)}, np.delete(everything, [2, 4000]).tolist()),
        ({"min_tokens": 1, "stop_ids": (7,), "allowed": everything == 7}, [7]),
        ({}, np.delete(everything, 4000).tolist()),
    ]
    params = [own | {"temperature": 1.0} for own, _ in cases]
    sample(bench, logits, params)
    assert [ids for ids, _ in masks_of(bench, params)] == [sorted(ids) for _, ids in cases]


def test_each_kept_draft_has_its_own_mask_and_a_rejected_one_has_none(make_bench):
    bench = make_bench(Bounds(4, 64, 64, 16, Speculation(3, 2, 4)), vocab=128)
    own = {"temperature": 1.0, "top_k": 2, "min_tokens": 2, "stop_ids": (103, 104)}
    bench.admit(0, [1, 2, 3, 4, 5, 6, 1], [1], cached=6, **own)
    for tokens in ([2], [3, 4, 9, 6]):  # it drafts 3, 4 and 5. Two draws are adjusted
        step = bench.ops.rows.advance([0], [len(tokens)])
        bench.ops.rows.write_mask_indices(step, [])
        bench.ops.stage(step)
        logits = 60 * np.eye(128)[tokens] + np.eye(128)[np.add(tokens, 100)]
        bench.ops.sample(bench.tensor(logits), step.adjusted, step.filtered)
        bench.ops.lookups.follow_ngrams(len(tokens))
    out = bench.pinned(np.full((4, Mask.IDS + 2), -1))
    bench.ops.extras.list_masks(
        places := bench.pinned([[4 * run, 2] for run in range(4)]), out.ravel()
    )
    bench.runtime.device.synchronize()
    assert out[: len(places), Mask.IDS :].tolist() == [[0, 3], [4, 104], [9, 109], [-1, -1]]


def test_a_long_list_of_top_logprobs_goes_on_from_the_short_one_bit_for_bit(make_bench):
    bench = make_bench(vocab=VOCAB)
    logits = bench.rounded(np.round(make_logits(bench.rng, "peaked")[:VOCAB], 1))  # with ties
    biased = logits + 50 * (np.arange(VOCAB) == 11)
    shared = {"temperature": 0.7, "top_k": 18, "logit_bias": ((11, 50.0),)}
    kept = kept_by_sorting(biased, 0.7, top_k=18)
    modes = {
        "raw_logprobs": (MAX_TOP_LOGPROBS, logits, logits),
        "temperature_logprobs": (21, biased, biased / 0.7),
        "processed_logprobs": (22, biased, np.where(kept, biased / 0.7, -np.inf)),
    }
    params = [shared | {"logprobs_mode": mode} for mode in modes]
    short = sample(bench, logits, params, top_logprobs=4)
    sample(bench, logits, params, top_logprobs=MAX_TOP_LOGPROBS)
    counts = bench.pinned([count for count, _, _ in modes.values()])
    out = bench.pinned(np.full((len(modes), 2 * MAX_TOP_LOGPROBS), POISON))
    bench.ops.extras.list_drawn_tops(counts, out)
    bench.runtime.device.synchronize()
    for entry, (tokens, bits), (count, ranked, weighed) in zip(
        short, out.reshape(len(modes), 2, -1), modes.values(), strict=True
    ):
        top = np.argsort(-ranked, kind="stable")[:count]
        assert tokens.tolist() == [*top, *[POISON] * (MAX_TOP_LOGPROBS - count)]
        expected = np.maximum(log_softmax(weighed)[top], draw.LOWEST_LOGPROB)
        np.testing.assert_allclose(bits.view(np.float32)[:count], expected, atol=1e-4)
        assert bits[:4].tolist() == entry[Drawn.TOP_LOGPROBS :][:4].tolist()


def test_a_scored_token_gets_a_long_list(make_bench):
    bench = make_bench(vocab=VOCAB)
    hidden, head = bench.random(2, 16), bench.random(VOCAB, 16)
    bench.ops.rows.tables.write("targets", [[-1, -1], [5, 0], [7, in_entry(21)]])
    bench.stage({})
    bench.ops.score(bench.tensor(hidden), 1, Linear(bench.tensor(head)))
    out = bench.pinned(np.full((3, 2 * MAX_TOP_LOGPROBS), POISON))
    bench.ops.extras.list_scored_tops(counts := bench.pinned([0, 0, 21]), out, 1, len(counts))
    bench.runtime.device.synchronize()
    assert (out[:2] == POISON).all()
    logprobs = log_softmax(bench.rounded(head @ hidden[1]))
    listed = out[2].view(np.float32)[MAX_TOP_LOGPROBS:][:21]
    tolerance = 1e-4 if bench.dtype == "float32" else 0.13
    np.testing.assert_allclose(listed, np.sort(logprobs)[::-1][:21], atol=tolerance)
    np.testing.assert_allclose(listed, logprobs[out[2, :21]], atol=tolerance)
