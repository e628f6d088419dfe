"""What the sampler's kernels share: reading logits, a row's parameters, and the chunk summaries.

summary  [runs, 2, 2, chunks]: each chunk's best logit, and the log of its mass relative to that,
         in the distribution that is DRAWN from and in the one whose logprobs are REPORTED
peaks    [runs, chunks]: for an adjusted row, each chunk's best logit as the model gave it

A source is where a run's logits lie: (the model's, the adjusted copy in fp32, whether to take the
copy). So one compiled sampler serves both kinds of row, and a plain row reads nothing more.
"""

import math

import triton
import triton.language as tl

from sluice.kernels.reference import draw
from sluice.kernels.triton_ops.step.columns import (
    ROW_ADJUST_UNTIL,
    ROW_DONE,
    ROW_LENGTH,
    ROW_MIN_P,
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
TOO_EARLY = tl.constexpr(draw.TOO_EARLY)
ABSENT = tl.constexpr(2 * draw.FLOOR)  # past the vocabulary: below every logit, and of mass 0
DRAWN, REPORTED = tl.constexpr(0), tl.constexpr(1)
LOG2_E = tl.constexpr(math.log2(math.e))

# The columns of `cuts`. From CUT_SEARCH on they are `top_filter.py`'s own.
CUT_PIVOT, CUT_LAST_TIE, CUT_TIES, CUT_SEARCH = map(tl.constexpr, range(4))
CUT_WIDTH = tl.constexpr(16)


@triton.jit
def source_of(logits, adjusted, row, run, VOCAB: tl.constexpr):
    start = run.to(tl.int64) * VOCAB
    return logits + start, adjusted + start, is_adjusted(row)


@triton.jit
def is_adjusted(row):
    return tl.load(row + ROW_LENGTH) < tl.load(row + ROW_ADJUST_UNTIL)


@triton.jit
def load_logits(source, ids, present):
    if source[2]:
        x = tl.load(source[1] + ids, present, 0)
    else:
        x = tl.load(source[0] + ids, present, 0).to(tl.float32)
    return clamp(x, present)


@triton.jit
def clamp(x, present):
    return tl.where(present, tl.where(x < -FLOOR, tl.maximum(x, FLOOR), -FLOOR), ABSENT)


@triton.jit
def is_finite(chunk_best):
    """Tell what `draw.is_finite` does, from each chunk's best of the model's clamped logits."""
    return tl.abs(tl.max(chunk_best)) < -FLOOR


@triton.jit
def weight_of(x, best, scale):
    return tl.exp2((x - best) * (scale * LOG2_E))


@triton.jit
def add_up(weights):
    """Sum the weights in fixed point, so that scoring, laid out otherwise, finds the same mass.

    The sum must be under 2 ** 23.
    """
    return tl.sum((weights * 2.0**40).to(tl.int64)).to(tl.float32) * 2.0**-40


@triton.jit
def row_of(rows, runs, run):
    """Point to a run's row. The host stages `runs`, so this may come before `await_inputs`."""
    return rows + tl.load(runs + run * RUN_WIDTH + RUN_ROW) * ROW_WIDTH


@triton.jit
def load_float(address):
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def store_float(address, value):
    tl.store(address, value.to(tl.int32, bitcast=True))


@triton.jit
def sampling_of(row):
    """Read whether a row is greedy, whether it is filtered, and one over its temperature."""
    temperature = load_float(row + ROW_TEMPERATURE)
    narrowed = (tl.load(row + ROW_TOP_K) > 0) | (load_float(row + ROW_TOP_P) < 1)
    narrowed |= load_float(row + ROW_MIN_P) > 0
    greedy = temperature == 0
    filtered = narrowed & (temperature > 0) & (tl.load(row + ROW_DONE) == 0)
    return greedy, filtered, 1 / tl.where(greedy, 1.0, temperature)


@triton.jit
def summary_of(summary, run, WHICH: tl.constexpr, VOCAB: tl.constexpr):
    """Point to a run's best logits, and to its masses, each by chunk."""
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    bests = summary + (4 * run + 2 * WHICH) * CHUNKS
    return bests, bests + CHUNKS


@triton.jit
def load_summary(
    summary, run, WHICH: tl.constexpr, VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr
):
    bests, masses = summary_of(summary, run, WHICH, VOCAB)
    chunk = tl.arange(0, PADDED_CHUNKS)
    present = chunk * CHUNK < VOCAB
    return tl.load(bests + chunk, present, ABSENT), tl.load(masses + chunk, present, -float("inf"))


@triton.jit
def load_cut(cuts, run):
    cuts += run * CUT_WIDTH
    return load_float(cuts + CUT_PIVOT), tl.load(cuts + CUT_LAST_TIE)


@triton.jit
def is_kept(x, ids, cut):
    """Tell which logits pass a cut: a pivot, and the last id kept among those equal to it."""
    return (x > cut[0]) | ((x == cut[0]) & (ids <= cut[1]))
