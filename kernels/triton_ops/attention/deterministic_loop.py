"""The arithmetic of attention under --deterministic, which all its kernels share.

    context   | segment 0     | segment 1     | segment 2 ...
    tiles     |   |   |   |   |   |   |   |   |   |

Segments and tiles lie at fixed positions. Each segment has a softmax of its own, and their results
are folded together from the left. So it does not matter which program works out which segment.

A result is (weighted sum of values, best score, sum of weights). Three things keep its bits from
depending on how a kernel lays out its registers: the tensor cores add in one order whatever the
tile's shape, they also add up the weights, and the best score is rounded up to a whole number. That
makes every rescaling exact, so that it does not matter whether the compiler fuses it with a sum.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.inner_loop import (
    NO_SCORE,
    empty_state,
    head_offsets,
    pool_lines,
)


@triton.jit
def weigh(scores, best, geometry):
    """A tile's weights, the new best score, and the factor for all that came before."""
    new_best = tl.maximum(best, tl.ceil(tl.max(scores, 1) * geometry.SCALE))
    weights = tl.exp2(tl.fma(scores, geometry.SCALE, -new_best[:, None]))
    return weights, new_best, tl.exp2(best - new_best)


@triton.jit
def fold(left, right):
    """An empty result on either side leaves the other as it is."""
    best = tl.maximum(left[1], right[1])
    first, second = tl.exp2(left[1] - best), tl.exp2(right[1] - best)
    mixed = left[0] * first[:, None] + right[0] * second[:, None]
    return mixed, best, left[2] * first + right[2] * second


@triton.jit
def normalized(result):
    return result[0] * (1 / result[2])[:, None]


@triton.jit
def attend_segments(
    folded, q, keys, values, blocks, start, end, last_seen, slots, apart, geometry,
    KEYS: tl.constexpr, SEGMENT: tl.constexpr,
):  # fmt: skip
    """Fold in the segments from `start` on. If `apart`, leave each in a slot of its own instead.

    With no `last_seen`, they are whole, and every query sees all of them.
    """
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
    ones = tl.full([KEYS, 8], 1, q.dtype)
    mixed, best, _ = empty_state(q.shape[0], geometry)
    totals = tl.zeros([q.shape[0], 8], tl.float32)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        present = tl.full([KEYS], True, tl.int1) if last_seen is None else position < end
        line = pool_lines(blocks, position, present, geometry)
        inside = present[:, None] & (column < geometry.WIDTH)
        k = tl.load(keys + line[:, None] + column, inside, 0.0)
        v = tl.load(values + line[:, None] + column, inside, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if last_seen is not None:
            scores = tl.where(position[None, :] <= last_seen, scores, -float("inf"))
        weights, best, fade = weigh(scores, best, geometry)
        weights = weights.to(v.dtype)
        mixed = tl.dot(weights, v, mixed * fade[:, None], input_precision="ieee")
        totals = tl.dot(weights, ones, totals * fade[:, None], input_precision="ieee")
        ends = ((first + KEYS) % SEGMENT == 0) | (first + KEYS >= end)
        if ends:
            result = mixed, best, tl.max(totals, 1)
            if slots is None:
                folded = fold(folded, result)
            elif apart:
                store_result(slots, (first - start) // SEGMENT, result, geometry)
            else:
                folded = fold(folded, result)
        # Outside the branch, or Triton would not wait for the product before it.
        mixed, totals = tl.where(ends, 0.0, mixed), tl.where(ends, 0.0, totals)
        best = tl.where(ends, NO_SCORE, best)
    return folded


@triton.jit
def _slot_lines(slots, index, geometry):
    """`slots` is (partials, masses, each query's first slot, its head, whether it is present)."""
    partials, masses, slot, head, present = slots
    offsets, inside = head_offsets(slot + index, head, present, geometry)
    line = ((slot + index) * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP + head
    return partials + offsets, inside, masses + 2 * line


@triton.jit
def store_result(slots, index, result, geometry):
    partial, inside, mass = _slot_lines(slots, index, geometry)
    tl.store(partial, result[0], inside)
    tl.store(mass, result[1], slots[4])
    tl.store(mass + 1, result[2], slots[4])


@triton.jit
def fold_slots(slots, start, end, geometry, AT_ONCE: tl.constexpr):
    folded = empty_state(slots[3].shape[0], geometry)
    for first in range(start, end, AT_ONCE):
        for ahead in tl.static_range(AT_ONCE):
            partial, inside, mass = _slot_lines(slots, first + ahead, geometry)
            exists = first + ahead < end
            # Other programs wrote these, so read past this processor's cache.
            mixed = tl.load(partial, inside & exists, 0, cache_modifier=".cg")
            best = tl.load(mass, slots[4] & exists, NO_SCORE, cache_modifier=".cg")
            total = tl.load(mass + 1, slots[4] & exists, 0, cache_modifier=".cg")
            folded = fold(folded, (mixed, best, total))
    return folded
