"""What the sampler's kernels share: reading logits, a row's parameters, and the chunk summaries.

summary  [runs, 3, chunks]: each chunk's best logit; log of its mass relative to that best;
         and the same at the row's temperature, over its kept tokens
"""

import triton
import triton.language as tl

from sluice.kernels import draw
from sluice.kernels.triton_ops.columns import (
    ROW_DONE,
    ROW_TEMPERATURE,
    ROW_TOP_K,
    ROW_TOP_P,
    ROW_WIDTH,
    RUN_ROW,
    RUN_WIDTH,
)

CHUNK = tl.constexpr(draw.CHUNK)
GROUP = tl.constexpr(32)  # tokens that the filter takes or skips together
FLOOR = tl.constexpr(draw.FLOOR)
ABSENT = tl.constexpr(2 * draw.FLOOR)  # past the vocabulary: below every logit, and of mass 0


@triton.jit
def load_logits(logits, ids, present):
    x = tl.load(logits + ids, present, 0).to(tl.float32)
    return tl.where(present, tl.where(x > FLOOR, tl.minimum(x, -FLOOR), FLOOR), ABSENT)


@triton.jit
def row_of(rows, runs, run):
    return rows + tl.load(runs + run * RUN_WIDTH + RUN_ROW) * ROW_WIDTH


@triton.jit
def sampling_of(row):
    """Whether the row is greedy, whether it is filtered, and one over its temperature."""
    temperature = tl.load(row + ROW_TEMPERATURE).to(tl.float32, bitcast=True)
    narrowed = (tl.load(row + ROW_TOP_K) > 0) | (top_p_of(row) < 1)
    greedy = temperature == 0
    filtered = narrowed & (temperature > 0) & (tl.load(row + ROW_DONE) == 0)
    return greedy, filtered, 1 / tl.where(greedy, 1.0, temperature)


@triton.jit
def top_p_of(row):
    return tl.load(row + ROW_TOP_P).to(tl.float32, bitcast=True)


@triton.jit
def load_summary(summary, run, VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr):
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    chunk = tl.arange(0, PADDED_CHUNKS)
    summary += run * 3 * CHUNKS + chunk
    return (
        tl.load(summary, chunk < CHUNKS, ABSENT),
        tl.load(summary + CHUNKS, chunk < CHUNKS, -float("inf")),
        tl.load(summary + 2 * CHUNKS, chunk < CHUNKS, -float("inf")),
    )


@triton.jit
def is_kept(x, ids, cuts, run):
    """A filter is a pivot, and the last id that is kept among the logits equal to it."""
    pivot = tl.load(cuts + 2 * run).to(tl.float32, bitcast=True)
    return (x > pivot) | ((x == pivot) & (ids <= tl.load(cuts + 2 * run + 1)))
