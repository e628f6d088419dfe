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
    pool_offsets,
)


@triton.jit
def weigh(scores, best, geometry):
    """Compute a tile's softmax weights, the new best score, and the factor for all before it."""
    new_best = tl.maximum(best, tl.ceil(tl.max(scores, 1) * geometry.SCALE))
    weights = tl.exp2(tl.fma(scores, geometry.SCALE, -new_best[:, None]))
    return weights, new_best, tl.exp2(best - new_best)


@triton.jit
def fold(left, right):
    """Merge two softmax results. An empty one on either side leaves the other as it is."""
    best = tl.maximum(left[1], right[1])
    first, second = tl.exp2(left[1] - best), tl.exp2(right[1] - best)
    acc = left[0] * first[:, None] + right[0] * second[:, None]
    return acc, best, left[2] * first + right[2] * second


@triton.jit
def normalized(result):
    return result[0] * (1 / result[2])[:, None]


@triton.jit
def attend_segments(
    folded, q, keys, values, blocks, start, end, last_seen, scratch, apart, geometry,
    KEYS: tl.constexpr, SEGMENT: tl.constexpr,
):  # fmt: skip
    """Fold in the segments from `start` on. If `apart`, store each as a partial instead.

    With no `last_seen`, they are whole, and every query sees all of them.
    """
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
    ones = tl.full([KEYS, 8], 1, q.dtype)
    acc, best, _ = empty_state(q.shape[0], geometry)
    denoms = tl.zeros([q.shape[0], 8], tl.float32)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        present = tl.full([KEYS], True, tl.int1) if last_seen is None else position < end
        offset = pool_offsets(blocks, position, present, geometry)
        inside = present[:, None] & (column < geometry.WIDTH)
        k = tl.load(keys + offset[:, None] + column, inside, 0.0)
        v = tl.load(values + offset[:, None] + column, inside, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if last_seen is not None:
            scores = tl.where(position[None, :] <= last_seen, scores, -float("inf"))
        weights, best, fade = weigh(scores, best, geometry)
        weights = weights.to(v.dtype)
        acc = tl.dot(weights, v, acc * fade[:, None], input_precision="ieee")
        denoms = tl.dot(weights, ones, denoms * fade[:, None], input_precision="ieee")
        ends = ((first + KEYS) % SEGMENT == 0) | (first + KEYS >= end)
        if ends:
            result = acc, best, tl.max(denoms, 1)
            if scratch is None:
                folded = fold(folded, result)
            elif apart:
                store_result(scratch, (first - start) // SEGMENT, result, geometry)
            else:
                folded = fold(folded, result)
        # Outside the branch, or Triton would not wait for the product before it.
        acc, denoms = tl.where(ends, 0.0, acc), tl.where(ends, 0.0, denoms)
        best = tl.where(ends, NO_SCORE, best)
    return folded


@triton.jit
def _addresses(scratch, index, geometry):
    """Find a partial's addresses and mask, and the address of its mass.

    `scratch` is (partials, masses, each query's first partial, its head, whether it is present).
    """
    partials, masses, partial, head, present = scratch
    offsets, inside = head_offsets(partial + index, head, present, geometry)
    offset = ((partial + index) * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP + head
    return partials + offsets, inside, masses + 2 * offset


@triton.jit
def store_result(scratch, index, result, geometry):
    address, inside, mass = _addresses(scratch, index, geometry)
    tl.store(address, result[0], inside)
    tl.store(mass, result[1], scratch[4])
    tl.store(mass + 1, result[2], scratch[4])


@triton.jit
def fold_partials(scratch, start, end, geometry, AT_ONCE: tl.constexpr):
    folded = empty_state(scratch[3].shape[0], geometry)
    for first in range(start, end, AT_ONCE):
        for ahead in tl.static_range(AT_ONCE):
            address, inside, mass = _addresses(scratch, first + ahead, geometry)
            exists = first + ahead < end
            # Other programs wrote these, so read past this processor's cache.
            acc = tl.load(address, inside & exists, 0, cache_modifier=".cg")
            best = tl.load(mass, scratch[4] & exists, NO_SCORE, cache_modifier=".cg")
            denom = tl.load(mass + 1, scratch[4] & exists, 0, cache_modifier=".cg")
            folded = fold(folded, (acc, best, denom))
    return folded
