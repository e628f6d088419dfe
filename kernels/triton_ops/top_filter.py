"""Min-p, top-k and top-p with no sort: find the pivot, the smallest logit that is kept.

    logits  [runs, vocabulary]
    maxima  [runs, groups]: the best logit in each group of 32 tokens
    listed  [runs, groups]: scratch for the groups that can matter
    cuts    [runs, 2]: the pivot's bits, and the last id that is kept among its ties

The pivot is the largest value with enough weight at or above it, where weight is a count for top-k
and a mass for top-p. It is built two bits a pass. The same search over the maxima alone gives a
lower bound, so only the few groups that reach it are read again. If the distribution is too flat
for such a bound, all groups are listed and the result is still exact. Min-p needs no
search: its pivot lies a fixed way below the best logit.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.columns import (
    ROW_MIN_P,
    ROW_NUM_BIASES,
    ROW_PENALISED,
    ROW_TOP_K,
    ROW_TOP_P,
)
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.logits import (
    ABSENT,
    DRAWN,
    FLOOR,
    GROUP,
    TOO_EARLY,
    load_float,
    load_logits,
    load_summary,
    row_of,
    sampling_of,
    source_of,
)

TILE = tl.constexpr(256)  # groups in one pass of a loop


@triton.jit
def find_cuts(
    logits, adjusted, summary, maxima, listed, cuts, rows, runs,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    row = row_of(rows, runs, run)
    _, filtered, scale = sampling_of(row)
    if filtered:
        GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        source = source_of(logits, adjusted, row, run, VOCAB)
        maxima += run * GROUPS
        listed += run * GROUPS
        top_k, top_p = tl.load(row + ROW_TOP_K).to(tl.float32), load_float(row + ROW_TOP_P)
        min_p = load_float(row + ROW_MIN_P)
        # A bias or a penalty makes values that the model's own type does not have.
        bits = tl.where(tl.load(row + ROW_NUM_BIASES) + tl.load(row + ROW_PENALISED) > 0, 32, BITS)
        chunk_best, chunk_mass = load_summary(summary, run, DRAWN, VOCAB, PADDED_CHUNKS)
        best = tl.max(chunk_best)
        mass = tl.sum(tl.exp((chunk_best - best) * scale + chunk_mass))

        # What a grammar has masked is never listed, even if fewer than k tokens are left.
        pivot = tl.minimum(tl.maximum(best + tl.log(min_p) / scale, TOO_EARLY), best)
        if (top_k > 0) | (min_p == 0):
            bound = _search(  # at a scale of 0 every weight is 1, so a search counts
                maxima, None, (GROUPS + GROUP - 1) // GROUP, GROUPS, best,
                tl.where(top_k > 0, 0.0, scale), tl.where(top_k > 0, top_k, top_p * mass), bits,
            )  # fmt: skip
            pivot = tl.maximum(pivot, bound)
        count = _list_groups(listed, maxima, pivot, GROUPS)
        ties = tl.full([], VOCAB, tl.float32)  # how many of the pivot's ties are kept
        if top_k > 0:
            pivot = tl.maximum(pivot, _search(source, listed, count, VOCAB, best, 0.0, top_k, bits))
        if (top_k > 0) | (min_p > 0):
            above, tied, mass = _weigh_above(source, listed, count, VOCAB, best, scale, pivot)
            ties = tl.where(top_k > 0, tl.minimum(top_k - above, tied), tied)
            mass += ties * tl.exp((pivot - best) * scale)
        if top_p < 1:
            found = _search(source, listed, count, VOCAB, best, scale, top_p * mass, bits)
            if found >= pivot:  # only rounding can make it less
                _above, _tied, held = _weigh_above(source, listed, count, VOCAB, best, scale, found)
                each = tl.maximum(tl.exp((found - best) * scale), 1e-30)
                needed = tl.maximum(tl.ceil((top_p * mass - held) / each), 1.0)
                ties = tl.minimum(needed, tl.where(found == pivot, ties, VOCAB))
                pivot = found
        tl.store(cuts + 2 * run, pivot.to(tl.int32, bitcast=True))
        tl.store(cuts + 2 * run + 1, _last_tie(source, listed, count, VOCAB, pivot, ties))


@triton.jit
def _load_tile(source, listed, first, count, SIZE: tl.constexpr):
    """Of the listed groups of a run's logits, or with no list, of its maxima."""
    group = first + tl.arange(0, TILE)
    present = group < count
    if listed is not None:
        group = tl.load(listed + group, present, 0)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if listed is not None:
        x = load_logits(source, ids, present[:, None] & (ids < SIZE))
    else:
        x = tl.load(source + ids, ids < SIZE, ABSENT)
    return x, ids


@triton.jit
def _value_of(key, bits):
    """The float whose rank among the values with this many leading bits is `key`."""
    sign = tl.full([], 1, tl.int64) << (bits - 1)
    pattern = tl.where(key >= sign, key - sign, 2 * sign - 1 - key) << (32 - bits)
    return pattern.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _search(source, listed, count, SIZE: tl.constexpr, best, scale, target, bits):
    target = tl.maximum(target, 1.0)  # the best token weighs 1, and always survives
    key = tl.zeros([], tl.int64)
    for index in range(bits // 2):
        step = tl.full([], 1, tl.int64) << (bits - 2 - 2 * index)
        low, middle = _value_of(key + step, bits), _value_of(key + 2 * step, bits)
        high = _value_of(key + 3 * step, bits)
        at_low = tl.zeros([TILE], tl.float32)
        at_middle, at_high = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        for first in range(0, count, TILE):
            x, _ = _load_tile(source, listed, first, count, SIZE)
            weight = tl.exp((x - best) * scale)
            at_low += tl.sum(tl.where(x >= low, weight, 0.0), 1)
            at_middle += tl.sum(tl.where(x >= middle, weight, 0.0), 1)
            at_high += tl.sum(tl.where(x >= high, weight, 0.0), 1)
        key += step * (tl.sum(at_low) >= target).to(tl.int64)
        key += step * (tl.sum(at_middle) >= target).to(tl.int64)
        key += step * (tl.sum(at_high) >= target).to(tl.int64)
    pivot = _value_of(key, bits)
    return tl.where(pivot > FLOOR, pivot, FLOOR)


@triton.jit
def _list_groups(listed, maxima, bound, GROUPS: tl.constexpr):
    count = 0
    for first in range(0, GROUPS, TILE * GROUP):
        group = first + tl.arange(0, TILE * GROUP)
        wanted = tl.load(maxima + group, group < GROUPS, ABSENT) >= bound
        tl.store(listed + count + tl.cumsum(wanted.to(tl.int32)) - 1, group, wanted)
        count += tl.sum(wanted.to(tl.int32))
    tl.debug_barrier()  # other threads read the list
    return count


@triton.jit
def _weigh_above(source, listed, count, VOCAB: tl.constexpr, best, scale, pivot):
    """How many logits are above the pivot, how many equal it, and the mass of those above."""
    above, tied = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    mass = tl.zeros([TILE], tl.float32)
    for first in range(0, count, TILE):
        x, _ = _load_tile(source, listed, first, count, VOCAB)
        above += tl.sum(tl.where(x > pivot, 1.0, 0.0), 1)
        tied += tl.sum(tl.where(x == pivot, 1.0, 0.0), 1)
        mass += tl.sum(tl.where(x > pivot, tl.exp((x - best) * scale), 0.0), 1)
    return tl.sum(above), tl.sum(tied), tl.sum(mass)


@triton.jit
def _last_tie(source, listed, count, VOCAB: tl.constexpr, pivot, ties):
    seen, last = 0, 0
    for first in range(0, count, TILE):
        x, ids = _load_tile(source, listed, first, count, VOCAB)
        tied = (x == pivot).to(tl.int32)
        in_group = tl.sum(tied, 1)
        rank = seen + (tl.cumsum(in_group) - in_group)[:, None] + tl.cumsum(tied, 1)
        last = tl.maximum(last, tl.max(tl.where((x == pivot) & (rank <= ties), ids, 0)))
        seen += tl.sum(in_group)
    return last
