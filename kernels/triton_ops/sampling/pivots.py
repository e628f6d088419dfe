"""The search for a pivot: the smallest logit with less than a target's weight above it.

A token weighs exp((logit - best) * scale), so a search at a scale of 0 counts. Values are handled
as keys, integers in the same order.

    a pile     what is weighed: (a source, a list of its groups, the list's length), or with None
               for the list, (plain floats, None, how many groups they fill)
    a goal     (best, scale, target)
    a bracket  (low, high, above): the pivot's key is from low to high, and `above` is the weight
               above high. It is closed once low and high meet

A round weighs the pile above WAYS values at once, and keeps the part of the bracket between two of
them. No value below `low` is tried, so a pile may leave out whatever is not above that.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.sampling.logits import ABSENT, GROUP, load_logits, weight_of

ROUND_BITS = 3  # of a key, that a round decides. With more, a round is bound by arithmetic
WAYS = tl.constexpr(1 << ROUND_BITS)
TILE = tl.constexpr(64)  # groups in one pass of a loop
NEAR = tl.constexpr(2**24 - 1)  # keys from a value to a quarter of it
VECTOR = tl.constexpr(4)  # values that a thread loads at once, and adds up before any others
SIGN = tl.constexpr(-(2**31))


@triton.jit
def key_of(value):
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & ~SIGN), bits)


@triton.jit
def value_of(key):
    return tl.where(key < 0, -key | SIGN, key).to(tl.float32, bitcast=True)


@triton.jit
def close(pile, bracket, goal, SIZE: tl.constexpr):
    """Narrow a bracket until it is closed, in one program.

    Most pivots are near the best logit, so the first round looks there.
    """
    low, high, above = bracket
    start = tl.maximum(low, high - NEAR)
    while low < high:
        weights = weigh(pile, marks(start, high), goal, 0, 1, SIZE)
        low, high, above = narrow((low, high, above), start, weights, goal)
        start = low
    return low, high, above


@triton.jit
def marks(start, high):
    """List the values that a round tries."""
    return value_of(start + tl.arange(0, WAYS) * _step(start, high))


@triton.jit
def narrow(bracket, start, weights, goal):
    """Narrow a bracket, given the weight above each mark."""
    low, high, above = bracket
    target = goal[2]
    step, passed = _step(start, high), tl.sum((weights >= target).to(tl.int32))
    low = tl.where(passed > 0, start + (passed - 1) * step + 1, low)
    high = tl.where(passed < WAYS, tl.minimum(start + passed * step, high), high)
    return low, high, tl.maximum(above, tl.max(tl.where(weights < target, weights, 0.0)))


@triton.jit
def _step(start, high):
    keys = high.to(tl.int64) - start
    return ((keys + WAYS - 1) // WAYS).to(tl.int32)


@triton.jit
def weigh(pile, values, goal, part, PARTS: tl.constexpr, SIZE: tl.constexpr):
    """Sum the weight above each of the values, in one of the pile's parts."""
    source, listed, count = pile
    VECTORS: tl.constexpr = TILE * GROUP // VECTOR
    vector = tl.arange(0, VECTORS)[None, :, None]
    sums = tl.zeros([values.shape[0], VECTORS], tl.float32)
    for first in range(part * TILE, count, PARTS * TILE):
        group = first + vector // (GROUP // VECTOR)
        present = group < count
        if listed is not None:
            group = tl.load(listed + group, present, 0)
        ids = (
            group * GROUP
            + vector % (GROUP // VECTOR) * VECTOR
            + tl.arange(0, VECTOR)[None, None, :]
        )
        if listed is not None:
            x = load_logits(source, ids, present & (ids < SIZE))
        else:
            x = tl.load(source + ids, ids < SIZE, ABSENT)
        counted = (x > values[:, None, None]).to(tl.float32)
        sums += tl.sum(counted * weight_of(x, goal[0], goal[1]), 2)
    return tl.sum(sums, 1)
