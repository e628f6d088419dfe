"""Top-k and top-p with no sort: find the pivot, the smallest logit that is kept.

    logits  [runs, vocabulary]
    maxima  [runs, groups]: the best logit in each group of 32 tokens
    listed  [runs, groups]: scratch for the groups that can matter
    cuts    [runs, 2]: the pivot's bits, and the last id that is kept among its ties

The pivot is the largest value with enough weight at or above it, where weight is a count for top-k
and a mass for top-p. It is built two bits a pass. The same search over the maxima alone gives a
lower bound, so only the few groups that reach it are read again. If the distribution is too flat
for such a bound, all groups are listed and the result is still exact.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.columns import ROW_TOP_K
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.logits import (
    FLOOR,
    GROUP,
    load_logits,
    load_summary,
    row_of,
    sampling_of,
    top_p_of,
)

TILE = tl.constexpr(256)  # groups in one pass of a loop


@triton.jit
def find_cuts(
    logits, summary, maxima, listed, cuts, rows, runs,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    run = tl.program_id(0)
    row = row_of(rows, runs, run)
    _, filtered, scale = sampling_of(row)
    if filtered:
        GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        logits += run.to(tl.int64) * VOCAB
        maxima += run * GROUPS
        listed += run * GROUPS
        top_k, top_p = tl.load(row + ROW_TOP_K).to(tl.float32), top_p_of(row)
        chunk_best, _raw, chunk_mass = load_summary(summary, run, VOCAB, PADDED_CHUNKS)
        best = tl.max(chunk_best)
        mass = tl.sum(tl.exp((chunk_best - best) * scale + chunk_mass))

        # At a scale of 0 every weight is 1, so a search counts.
        pivot = _search(
            maxima, None, (GROUPS + GROUP - 1) // GROUP, GROUPS, best,
            tl.where(top_k > 0, 0.0, scale), tl.where(top_k > 0, top_k, top_p * mass), BITS,
        )  # fmt: skip
        count = _list_groups(listed, maxima, pivot, GROUPS)
        ties = tl.full([], VOCAB, tl.float32)  # how many of the pivot's ties are kept
        if top_k > 0:
            pivot = _search(logits, listed, count, VOCAB, best, 0.0, top_k, BITS)
            above, mass = _weigh_above(logits, listed, count, VOCAB, best, scale, pivot)
            ties = top_k - above
            mass += ties * tl.exp((pivot - best) * scale)
        if top_p < 1:
            found = _search(logits, listed, count, VOCAB, best, scale, top_p * mass, BITS)
            if found >= pivot:  # only rounding can make it less
                _above, held = _weigh_above(logits, listed, count, VOCAB, best, scale, found)
                each = tl.maximum(tl.exp((found - best) * scale), 1e-30)
                needed = tl.maximum(tl.ceil((top_p * mass - held) / each), 1.0)
                ties = tl.minimum(needed, tl.where(found == pivot, ties, VOCAB))
                pivot = found
        tl.store(cuts + 2 * run, pivot.to(tl.int32, bitcast=True))
        tl.store(cuts + 2 * run + 1, _last_tie(logits, listed, count, VOCAB, pivot, ties))


@triton.jit
def _load_tile(source, listed, first, count, SIZE: tl.constexpr):
    group = first + tl.arange(0, TILE)
    present = group < count
    if listed is not None:
        group = tl.load(listed + group, present, 0)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return load_logits(source, ids, present[:, None] & (ids < SIZE)), ids


@triton.jit
def _value_of(key, BITS: tl.constexpr):
    """The float whose rank among the values with this many leading bits is `key`."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    bits = tl.where(key >= SIGN, key - SIGN, 2 * SIGN - 1 - key) << (32 - BITS)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _search(source, listed, count, SIZE: tl.constexpr, best, scale, target, BITS: tl.constexpr):
    target = tl.maximum(target, 1.0)  # the best token weighs 1, and always survives
    key = tl.zeros([], tl.int64)
    for index in range(BITS // 2):
        step = tl.full([], 1, tl.int64) << (BITS - 2 - 2 * index)
        low, middle = _value_of(key + step, BITS), _value_of(key + 2 * step, BITS)
        high = _value_of(key + 3 * step, BITS)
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
    pivot = _value_of(key, BITS)
    return tl.where(pivot > FLOOR, pivot, FLOOR)


@triton.jit
def _list_groups(listed, maxima, bound, GROUPS: tl.constexpr):
    count = 0
    for first in range(0, GROUPS, TILE * GROUP):
        group = first + tl.arange(0, TILE * GROUP)
        wanted = load_logits(maxima, group, group < GROUPS) >= bound
        tl.store(listed + count + tl.cumsum(wanted.to(tl.int32)) - 1, group, wanted)
        count += tl.sum(wanted.to(tl.int32))
    tl.debug_barrier()  # other threads read the list
    return count


@triton.jit
def _weigh_above(logits, listed, count, VOCAB: tl.constexpr, best, scale, pivot):
    number, mass = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(0, count, TILE):
        x, _ = _load_tile(logits, listed, first, count, VOCAB)
        number += tl.sum(tl.where(x > pivot, 1.0, 0.0), 1)
        mass += tl.sum(tl.where(x > pivot, tl.exp((x - best) * scale), 0.0), 1)
    return tl.sum(number), tl.sum(mass)


@triton.jit
def _last_tie(logits, listed, count, VOCAB: tl.constexpr, pivot, ties):
    seen, last = 0, 0
    for first in range(0, count, TILE):
        x, ids = _load_tile(logits, listed, first, count, VOCAB)
        tied = (x == pivot).to(tl.int32)
        in_group = tl.sum(tied, 1)
        rank = seen + (tl.cumsum(in_group) - in_group)[:, None] + tl.cumsum(tied, 1)
        last = tl.maximum(last, tl.max(tl.where((x == pivot) & (rank <= ties), ids, 0)))
        seen += tl.sum(in_group)
    return last
