"""The arithmetic that all attention kernels share, so that a token has the same bits in any step.

    context   | segment 0     | segment 1     | segment 2 ...
    tiles     |   |   |   |   |   |   |   |   |   |

Segments and tiles lie at fixed positions. Each segment has an online softmax of its own, as in
FlashAttention, and their results are folded together from the left. So it does not matter which
program works out which segment, nor whether it also goes over keys that a query cannot see.

A result is (weighted sum of values, best score in base 2, sum of weights). Three things keep its
bits from depending on how a kernel lays out its registers: the tensor cores add in one order
whatever the tile's shape, a tile's weights are added up as integers, and kernels are compiled with
`EXACT`, so that a product is fused with a sum only where `fma` says so.
"""

import math

import triton
import triton.language as tl

EXACT = {"enable_fp_fusion": False}
NO_SCORE = tl.constexpr(-1e30)  # finite, so that an empty range gives weight 0 and never NaN
LOG2_E = tl.constexpr(math.log2(math.e))
# The floats from 2 to 4 are evenly spaced, so the bits of 2 + weight count the weight in units.
BITS_OF_TWO, UNIT = tl.constexpr(0x40000000), tl.constexpr(2.0**-22)


@triton.jit
def empty_result(QUERIES: tl.constexpr, WIDTH: tl.constexpr):
    return (
        tl.zeros([QUERIES, WIDTH], tl.float32),
        tl.full([QUERIES], NO_SCORE, tl.float32),
        tl.zeros([QUERIES], tl.float32),
    )


@triton.jit
def weigh(scores, best, scale, AXIS: tl.constexpr = 1):
    """Weigh a tile's keys. Gives their weights, the new best, and the factor for all before."""
    return weigh_against(scores, best, tl.maximum(best, tl.max(scores, AXIS) * scale), scale, AXIS)


@triton.jit
def weigh_against(scores, best, new_best, scale, AXIS: tl.constexpr = 1):
    weights = tl.exp2(tl.fma(scores, scale, -tl.expand_dims(new_best, AXIS)))
    return weights, new_best, tl.exp2(best - new_best)


@triton.jit
def add_weights(denom, fade, weights, AXIS: tl.constexpr = 1):
    units = tl.sum((weights + 2).to(tl.int32, bitcast=True) - BITS_OF_TWO, AXIS)
    return tl.fma(denom, fade, units.to(tl.float32) * UNIT)


@triton.jit
def fold_masses(left_best, left_denom, best, denom):
    """Fold two results but for their values. Gives the best, the sum, and each side's factor."""
    new_best = tl.maximum(left_best, best)
    left, right = tl.exp2(left_best - new_best), tl.exp2(best - new_best)
    return new_best, tl.fma(left_denom, left, denom * right), left, right


@triton.jit
def fold_values(left, left_factor, right, right_factor):
    return tl.fma(left, left_factor[:, None], right * right_factor[:, None])


@triton.jit
def fold(left, right):
    """Merge two results. An empty one on either side leaves the other as it is."""
    best, denom, left_factor, right_factor = fold_masses(left[1], left[2], right[1], right[2])
    return fold_values(left[0], left_factor, right[0], right_factor), best, denom


@triton.jit
def normalizer(best, denom, sinks, head, kv_scales):
    """Compute the factor that turns a whole context's sum of values into the output."""
    if sinks is not None:
        denom += tl.exp2(tl.fma(tl.load(sinks + head).to(tl.float32), LOG2_E, -best))
    return (1.0 if kv_scales is None else tl.load(kv_scales + 1)) / denom
