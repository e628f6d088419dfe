"""The loop that all attention kernels share: a tile of queries over a range of one row's blocks.

It is FlashAttention's online softmax. The state is `acc`, the weighted sum of values, `best`, the
largest score so far (in base 2), and `denom`, the sum of weights. Query heads that share a KV head
lie in one tile, so each key is read once for all of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

NO_SCORE = tl.constexpr(-1e30)  # finite, so that an empty range gives weight 0 and never NaN


class Geometry(NamedTuple):
    """The compile-time sizes of the heads and the KV pool."""

    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    WIDTH: tl.constexpr
    PADDED_WIDTH: tl.constexpr
    SCALE: tl.constexpr  # of scores, with the change to base 2
    BLOCK_SIZE: tl.constexpr
    BLOCK_STRIDE: tl.constexpr
    ROW_BLOCKS: tl.constexpr


@triton.jit
def head_offsets(index, head_in_group, present, geometry):
    """Find a tile's offsets and mask in [tokens or partials, query heads, width], at this head."""
    head = (
        index.to(tl.int64) * geometry.KV_HEADS + tl.program_id(0)
    ) * geometry.GROUP + head_in_group
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
    return head[:, None] * geometry.WIDTH + column, present[:, None] & (column < geometry.WIDTH)


@triton.jit
def pool_offsets(blocks, position, present, geometry):
    """Find where a row's positions lie in a region of the pool, for this program's KV head."""
    block = tl.load(blocks + position // geometry.BLOCK_SIZE, present, 0)
    in_block = tl.program_id(0) * geometry.BLOCK_SIZE + position % geometry.BLOCK_SIZE
    return block.to(tl.int64) * geometry.BLOCK_STRIDE + in_block * geometry.WIDTH


@triton.jit
def empty_state(QUERIES: tl.constexpr, geometry):
    return (
        tl.zeros([QUERIES, geometry.PADDED_WIDTH], tl.float32),
        tl.full([QUERIES], NO_SCORE, tl.float32),
        tl.zeros([QUERIES], tl.float32),
    )


@triton.jit
def attend_range(
    acc, best, denom, q, keys, values, blocks, start, end, last_seen, kv_scales, geometry,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` to `end` to the softmax state.

    Unless MASKED, the range is whole tiles of keys, and every query sees all of it. `acc` sums
    values as they are stored: `scale_values` finishes it.
    """
    scale = geometry.SCALE if kv_scales is None else geometry.SCALE * tl.load(kv_scales)
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
    if keys.dtype.element_ty.is_fp8() and q.dtype.is_bf16():
        q = q.to(tl.float16)  # the only type that one instruction widens FP8 to
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        present = position < end if MASKED else tl.full([KEYS], True, tl.int1)
        offset = pool_offsets(blocks, position, present, geometry)
        inside = present[:, None] & (column < geometry.WIDTH)
        k = tl.load(keys + offset[:, None] + column, inside, 0.0).to(q.dtype)
        v = tl.load(values + offset[:, None] + column, inside, 0.0).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            scores = tl.where(position[None, :] <= last_seen, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_best[:, None])
        fade = tl.exp2(best - new_best)
        denom = denom * fade + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        best = new_best
    return acc, best, denom


@triton.jit
def scale_values(acc, kv_scales):
    return acc if kv_scales is None else acc * tl.load(kv_scales + 1)
