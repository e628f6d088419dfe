"""What few requests ask about a draw: a long list of top logprobs, and the set that it came from.

These run after the sampler, outside the graphs, and read the summaries and cuts that it left.
`ExtraOps` has the shapes of their inputs and outputs, which lie in pinned host memory.

A long list starts from the best token, which the sampler has listed: its logprob holds the
softmax's total. So a token has the same bits in a long list as in a short one.
"""

import triton
import triton.language as tl

from sluice.kernels.reference import draw
from sluice.kernels.state.rows import Mask
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.sampling.logits import (
    ABSENT,
    CHUNK,
    DRAWN,
    REPORTED,
    is_kept,
    load_cut,
    load_float,
    load_logits,
    load_summary,
    row_of,
    store_float,
    summary_of,
    weight_of,
)
from sluice.kernels.triton_ops.sampling.logprobs import list_top
from sluice.kernels.triton_ops.step.append_tokens import position_drawn
from sluice.kernels.triton_ops.step.columns import (
    DRAWN_TOKEN,
    DRAWN_TOP_LOGPROBS,
    DRAWN_WIDTH,
    MODE_PROCESSED,
    MODE_RAW,
    ROW_ADJUST_UNTIL,
    ROW_MIN_P,
    ROW_MODE,
    ROW_TEMPERATURE,
    ROW_TOP_K,
    ROW_TOP_P,
)
from sluice.shared.protocol.messages import MAX_TOP_LOGPROBS

LONGEST = tl.constexpr(MAX_TOP_LOGPROBS)
LOWEST_DRAWN = tl.constexpr(draw.LOWEST_DRAWN)
MASK_COUNT = tl.constexpr(Mask.COUNT.value)
MASK_LOGPROB = tl.constexpr(Mask.LOGPROB.value)
MASK_IDS = tl.constexpr(Mask.IDS.value)


@triton.jit
def drawn_tops(
    out, counts, logits, adjusted, summary, cuts, rows, runs, drawn,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    count, entry = tl.load(counts + run), drawn + run * DRAWN_WIDTH
    if (count > 0) & (tl.load(entry + DRAWN_TOKEN) >= 0):
        row = row_of(rows, runs, run)
        mode = tl.load(row + ROW_MODE)
        source, _, scale, cut = _last_draw(logits, adjusted, cuts, rows, runs, drawn, run, VOCAB)
        chunk_best, _ = load_summary(summary, run, REPORTED, VOCAB, PADDED_CHUNKS)
        softmax = (
            tl.max(chunk_best),
            tl.where(mode == MODE_RAW, 1.0, scale),
            -load_float(entry + DRAWN_TOP_LOGPROBS),
            (tl.where(mode == MODE_PROCESSED, cut[0], ABSENT), cut[1]),
        )
        reported = source[0], source[1], source[2] & (mode != MODE_RAW)
        out += run * 2 * LONGEST
        list_top(out, 0, LONGEST, reported, count, chunk_best, softmax, VOCAB, PADDED_CHUNKS)


@triton.jit(do_not_specialize=["first"])
def scored_tops(
    out, counts, logits, unused, scores, first,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index = first + tl.program_id(0)
    count, entry = tl.load(counts + index), scores + index * DRAWN_WIDTH
    if (count > 0) & (tl.load(entry + DRAWN_TOKEN) >= 0):
        source = logits + tl.program_id(0).to(tl.int64) * VOCAB, unused, count < 0
        chunk_best = tl.full([PADDED_CHUNKS], ABSENT, tl.float32)
        for chunk in range((VOCAB + CHUNK - 1) // CHUNK):
            ids = chunk * CHUNK + tl.arange(0, CHUNK)
            peak = tl.max(load_logits(source, ids, ids < VOCAB))
            chunk_best = tl.where(tl.arange(0, PADDED_CHUNKS) == chunk, peak, chunk_best)
        softmax = tl.max(chunk_best), 1.0, -load_float(entry + DRAWN_TOP_LOGPROBS), (ABSENT, 0)
        out += index * 2 * LONGEST
        list_top(out, 0, LONGEST, source, count, chunk_best, softmax, VOCAB, PADDED_CHUNKS)


@triton.jit
def sampling_masks(
    out, places, logits, adjusted, summary, cuts, rows, runs, drawn,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """List the ids of each run's mask, reading only the chunks that reach its pivot."""
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    out += tl.load(places + 2 * run)
    room, token = tl.load(places + 2 * run + 1), tl.load(drawn + run * DRAWN_WIDTH + DRAWN_TOKEN)
    if (room > 0) & (token >= 0):
        source, greedy, scale, cut = _last_draw(
            logits, adjusted, cuts, rows, runs, drawn, run, VOCAB
        )
        best = tl.max(load_summary(summary, run, DRAWN, VOCAB, PADDED_CHUNKS)[0])
        cut = tl.where(greedy, best, cut[0]), tl.where(greedy, token, cut[1])  # the first best
        lowest, bests = tl.minimum(best, LOWEST_DRAWN), summary_of(summary, run, DRAWN, VOCAB)[0]
        count, masses = 0, tl.zeros([CHUNK], tl.float32)
        for chunk in range(CHUNKS):
            if tl.load(bests + chunk) >= tl.maximum(cut[0], lowest):
                ids = chunk * CHUNK + tl.arange(0, CHUNK)
                x = load_logits(source, ids, ids < VOCAB)
                kept = is_kept(x, ids, cut) & (x >= lowest)
                place = count + tl.cumsum(kept.to(tl.int32)) - 1
                tl.store(out + MASK_IDS + place, ids, kept & (place < room))
                count += tl.sum(kept.to(tl.int32))
                masses += tl.where(kept, weight_of(x, best, scale), 0.0)
        own = load_logits(source, token, token >= 0)
        tl.store(out + MASK_COUNT, count)
        store_float(out + MASK_LOGPROB, (own - best) * scale - tl.log(tl.sum(masses)))
        if count >= WORDS:
            tl.debug_barrier()  # the bitmap replaces ids that other threads wrote
            bit = tl.arange(0, 32)[None, :]
            for chunk in range(CHUNKS):
                word = chunk * (CHUNK // 32) + tl.arange(0, CHUNK // 32)
                by_word = word[:, None] * 32 + bit
                values = load_logits(source, by_word, by_word < VOCAB)
                bits = (is_kept(values, by_word, cut) & (values >= lowest)).to(tl.int32) << bit
                tl.store(out + MASK_IDS + word, tl.sum(bits, 1), word < room)


@triton.jit
def _last_draw(logits, adjusted, cuts, rows, runs, drawn, run, VOCAB: tl.constexpr):
    """Find a run's source, whether it is greedy, one over its temperature, and its cut.

    Its token has been appended, so the row is longer than the sampler found it, and may be done.
    """
    row = row_of(rows, runs, run)
    start, temperature = run.to(tl.int64) * VOCAB, load_float(row + ROW_TEMPERATURE)
    was_adjusted = position_drawn(rows, runs, drawn, run) < tl.load(row + ROW_ADJUST_UNTIL)
    narrowed = (tl.load(row + ROW_TOP_K) > 0) | (load_float(row + ROW_TOP_P) < 1)
    narrowed |= load_float(row + ROW_MIN_P) > 0
    greedy = temperature == 0
    pivot, last_tie = load_cut(cuts, run)
    cut = tl.where(narrowed & (temperature > 0), pivot, ABSENT), last_tie
    source = logits + start, adjusted + start, was_adjusted
    return source, greedy, 1 / tl.where(greedy, 1.0, temperature), cut
