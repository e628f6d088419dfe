"""The loop of the attention kernels: a tile of queries over a range of one row's blocks.

Query heads that share a KV head lie in one tile, so each key is read once for all of them. A
program's KV head is its first index in the grid. A result that another program goes on with is
kept as a partial:

    partials  [max_partials, query heads, width] in fp32: its weighted sum of values...
    masses    [max_partials, query heads, 2]: ...its best score, and its sum of weights

`scratch` is (partials, masses, each query's leading partial, its head, whether it is present).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.softmax import (
    NO_SCORE,
    empty_result,
    fold,
    normalizer,
    weigh,
)


class Geometry(NamedTuple):
    """The compile-time sizes of the heads, the KV pool and the arithmetic."""

    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    WIDTH: tl.constexpr
    PADDED_WIDTH: tl.constexpr
    WINDOW: tl.constexpr
    SCALE: tl.constexpr  # of scores, with the change to base 2
    BLOCK_SIZE: tl.constexpr
    BLOCK_STRIDE: tl.constexpr
    ROW_BLOCKS: tl.constexpr
    KEYS: tl.constexpr  # in a tile
    SEGMENT: tl.constexpr


@triton.jit
def head_offsets(index, head_in_group, present, geometry):
    """Find a tile's offsets and mask in [tokens or partials, query heads, width], at this head."""
    head = (index.to(tl.int64) * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
    offsets = (head + head_in_group)[:, None] * geometry.WIDTH + column
    return offsets, present[:, None] & (column < geometry.WIDTH)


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
    scale = geometry.SCALE if kv_scales is None else geometry.SCALE * tl.load(kv_scales)
    if keys.dtype.element_ty.is_fp8() and q.dtype.is_bf16():
        q = q.to(tl.float16)  # the only type that one instruction widens FP8 to
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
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
        weights, best, denom, fade = weigh(scores, best, denom, scale)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        ends = ((first + KEYS) % geometry.SEGMENT == 0) | (first + KEYS >= end)
        if ends:
            if scratch is None:  # noqa: SIM114
                folded = fold(folded, (acc, best, denom))
            elif first < lead_end:
                folded = fold(folded, (acc, best, denom))
            else:
                index = 1 + (first - lead_end) // geometry.SEGMENT
                store_partial(scratch, index, (acc, best, denom), geometry)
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


@triton.jit
def store_output(out, token, head, present, result, sinks, kv_scales, geometry):
    offsets, inside = head_offsets(token, head, present, geometry)
    head = tl.program_id(0) * geometry.GROUP + tl.where(present, head, 0)
    factor = normalizer(result[1], result[2], sinks, head, kv_scales)
    tl.store(out + offsets, result[0] * factor[:, None], inside)


@triton.jit
def _partial_heads(scratch, index, geometry):
    """Number each query's head among all partials', in the one so far from its leading partial."""
    partial, head = scratch[2] + index, scratch[3]
    return (partial * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP + head


@triton.jit
def store_partial(scratch, index, result, geometry):
    partials, masses, _, _, present = scratch
    head, acc = _partial_heads(scratch, index, geometry), result[0]
    if acc.numel > 4096:  # in halves, as a store passes through shared memory, which is scarce
        left, right = acc.reshape([acc.shape[0], 2, acc.shape[1] // 2]).permute(0, 2, 1).split()
        _store_columns(partials, head, present, left, 0, geometry)
        _store_columns(partials, head, present, right, acc.shape[1] // 2, geometry)
    else:
        _store_columns(partials, head, present, acc, 0, geometry)
    tl.store(masses + 2 * head, result[1], present)
    tl.store(masses + 2 * head + 1, result[2], present)


@triton.jit
def _store_columns(partials, head, present, values, FIRST: tl.constexpr, geometry):
    column = FIRST + tl.arange(0, values.shape[1])[None, :]
    inside = present[:, None] & (column < geometry.WIDTH)
    tl.store(partials + head[:, None] * geometry.WIDTH + column, values, inside)


@triton.jit
def load_partial(scratch, index, exists, geometry):
    partials, masses, _, _, present = scratch
    head, present = _partial_heads(scratch, index, geometry), present & exists
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, :]
    inside = present[:, None] & (column < geometry.WIDTH)
    # Other programs wrote these, so read past this processor's cache.
    return (
        tl.load(
            partials + head[:, None] * geometry.WIDTH + column, inside, 0, cache_modifier=".cg"
        ),
        tl.load(masses + 2 * head, present, NO_SCORE, cache_modifier=".cg"),
        tl.load(masses + 2 * head + 1, present, 0, cache_modifier=".cg"),
    )


@triton.jit
def fold_partials(scratch, start, end, geometry, AT_ONCE: tl.constexpr):
    folded = empty_result(scratch[3].shape[0], geometry.PADDED_WIDTH)
    for first in range(start, end, AT_ONCE):
        loaded = ()
        for ahead in tl.static_range(AT_ONCE):
            loaded += (load_partial(scratch, first + ahead, first + ahead < end, geometry),)
        for ahead in tl.static_range(AT_ONCE):
            folded = fold(folded, loaded[ahead])
    return folded
