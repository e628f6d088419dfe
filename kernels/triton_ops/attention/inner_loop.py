"""The loop of the attention kernels: a tile of queries over a range of one row's blocks.

Query heads that share a KV head lie in one tile, so each key is read once for all of them. A
program's KV head is its first index in the grid.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.results import end_segment
from sluice.kernels.triton_ops.attention.softmax import NO_SCORE, add_weights, fold, weigh


class Geometry(NamedTuple):
    """The sizes of the heads, the KV pool and the arithmetic."""

    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    WIDTH: tl.constexpr
    PADDED_WIDTH: tl.constexpr
    WINDOW: tl.constexpr
    SCALE: tl.constexpr  # of scores, with the change to base 2
    BLOCK_SIZE: tl.constexpr
    BLOCK_STRIDE: tl.constexpr
    KEYS: tl.constexpr  # in a tile
    SEGMENT: tl.constexpr
    row_blocks: int  # given at run time, so that every context length has the same kernels


@triton.jit
def all_columns(geometry):
    return tl.arange(0, geometry.PADDED_WIDTH)[None, :]


@triton.jit
def score_scale(kv_scales, geometry):
    return geometry.SCALE if kv_scales is None else geometry.SCALE * tl.load(kv_scales)


@triton.jit
def pool_offsets(blocks, kv_head, first, lane, present, geometry):
    """Find where the tile of keys from position `first` on lies in a region of the pool."""
    if geometry.KEYS % geometry.BLOCK_SIZE == 0:  # then most of this is the same for every tile
        blocks += first // geometry.BLOCK_SIZE
    else:
        lane += first
    block = tl.load(blocks + lane // geometry.BLOCK_SIZE, present, 0)
    in_block = kv_head * geometry.BLOCK_SIZE + lane % geometry.BLOCK_SIZE
    return block.to(tl.int64) * geometry.BLOCK_STRIDE + in_block * geometry.WIDTH


@triton.jit
def window_start(position, geometry):
    """Find the first position that a query sees."""
    return tl.maximum(position + 1 - geometry.WINDOW, 0) if geometry.WINDOW else 0 * position


@triton.jit
def is_between(position, low, end, geometry):
    """Tell which positions lie before `end`, and under a window also from `low` on."""
    return (position >= low) & (position < end) if geometry.WINDOW else position < end


@triton.jit
def hide_unseen(scores, key, position, geometry):
    seen = is_between(key, position + 1 - geometry.WINDOW, position + 1, geometry)
    return tl.where(seen, scores, -float("inf"))


@triton.jit
def attend(
    folded, begun, q, keys, values, kv_scales, blocks, start, end, earliest, position,
    scratch, lead_end, geometry,
):  # fmt: skip
    """Go on from `begun`, the result of a segment up to `start`, over the tiles until `end`.

    Segments before `lead_end` are folded into `folded`, which is returned, and each later one is
    stored as a partial. With no scratch, all are folded. `position` is that of each query, and
    `earliest` the least of them. With none, the tiles are whole and every query sees them.
    """
    KEYS: tl.constexpr = geometry.KEYS
    scale = score_scale(kv_scales, geometry)
    if keys.dtype.element_ty.is_fp8() and q.dtype.is_bf16():
        q = q.to(tl.float16)  # the only type that one instruction widens FP8 to
    column = all_columns(geometry)
    acc, best, denom = begun
    lane = tl.arange(0, KEYS)
    for first in range(start, end, KEYS):
        if position is None:
            present = tl.full([KEYS], True, tl.int1)
        else:
            low = window_start(earliest, geometry) - first
            present = is_between(lane, low, end - first, geometry)
        offset = pool_offsets(blocks, tl.program_id(0), first, lane, present, geometry)
        offset, inside = offset[:, None] + column, present[:, None] & (column < geometry.WIDTH)
        k = _widen(tl.load(keys + offset, inside, 0.0), q.dtype)
        v = _widen(tl.load(values + offset, inside, 0.0), q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if position is not None:
            scores = hide_unseen(scores, lane[None, :], position - first, geometry)
        weights, best, fade = weigh(scores, best, scale)
        denom = add_weights(denom, fade, weights)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        ends = ((first + KEYS) % geometry.SEGMENT == 0) | (first + KEYS >= end)
        if ends:
            if scratch is None:
                folded = fold(folded, (acc, best, denom))
            else:
                folded = end_segment(folded, (acc, best, denom), first, lead_end, scratch, geometry)
        # Outside the branch, or Triton would not wait for the product before it.
        acc, denom = tl.where(ends, 0.0, acc), tl.where(ends, 0.0, denom)
        best = tl.where(ends, NO_SCORE, best)
    return folded


@triton.jit
def _widen(x, TYPE: tl.constexpr):
    if x.dtype.is_fp8() and TYPE.is_fp16():
        # Where Triton sees that an operand was in FP8, it may reorder the terms of the product.
        x = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2;"
            " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r", [x.to(tl.int8, bitcast=True)], tl.float16, is_pure=False, pack=4,
        )  # fmt: skip
    return x.to(TYPE)
