"""The two kernels on either side of an adapted linear layer's matmul.

    shrink   low [splits, tokens, parts * RANK] = x times each part's A, as split-K partials in fp32
    expand   out = the layer's result + low times B, and then its activation or its cap

The host sorts the tokens by adapter into tiles, and a program takes one: a line of `tiles` is its
slot, where it begins in `order`, and how many tokens it has. The inputs alone choose the splits, so
no sum's order depends on the step. A token with no adapter comes out as the plain matmul gives it.

`hopper.py` has faster forms of both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.state import adapters
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.linear.epilogue import activate, soft_cap
from sluice.kernels.triton_ops.linear.split_k import load_partials

UNIT, ENTRY = tl.constexpr(adapters.UNIT), tl.constexpr(adapters.PartEntry.WIDTH.value)


class LoraSizes(NamedTuple):
    """The compile-time sizes of an adapted layer and of its tiles."""

    ALL_PARTS: tl.constexpr  # of the model
    PARTS: tl.constexpr
    INPUTS: tl.constexpr
    RANK: tl.constexpr  # the largest, padded
    TOKENS: tl.constexpr
    COLUMNS: tl.constexpr


@triton.jit
def find_part(store, entries, slot, part, sizes):
    """Find a part's A, its B and its rank, which is 0 with no adapter."""
    entry, exists = entries + (slot * sizes.ALL_PARTS + part) * ENTRY, slot >= 0
    a = store + tl.load(entry, exists, 0).to(tl.int64) * UNIT
    b = store + tl.load(entry + 1, exists, 0).to(tl.int64) * UNIT
    return a, b, tl.load(entry + 2, exists, 0)


@triton.jit
def find_slot(tiles):
    """Find the slot of this program's tile, and how many tokens that has."""
    count = tl.load(tiles + 3 * tl.program_id(1) + 2)
    return tl.where(count > 0, tl.load(tiles + 3 * tl.program_id(1)), -1), count


@triton.jit
def find_tile(tiles, order, TOKENS: tl.constexpr):
    slot, count = find_slot(tiles)
    first, member = tl.load(tiles + 3 * tl.program_id(1) + 1), tl.arange(0, TOKENS)[:, None]
    token = tl.load(order + first + member, member < count, 0).to(tl.int64)
    return slot, count, token, member < count


@triton.jit(do_not_specialize=["first_part", "tokens"])
def lora_shrink(
    low, x, token_scales, store, entries, tiles, order, first_part, tokens, sizes,
    SPLITS: tl.constexpr, SHARE: tl.constexpr, LINES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply a tile's tokens by LINES lines of one part's A, over a SHARE of the inputs."""
    slot, _, token, present = find_tile(tiles, order, sizes.TOKENS)
    first_line = tl.program_id(0) % (sizes.PARTS * sizes.RANK // LINES) * LINES
    split = tl.program_id(0) // (sizes.PARTS * sizes.RANK // LINES)
    a, _, rank = find_part(store, entries, slot, first_part + first_line // sizes.RANK, sizes)
    if first_line % sizes.RANK < rank:
        line = first_line % sizes.RANK + tl.arange(0, LINES)[:, None]
        starts = a + line * sizes.INPUTS
        await_inputs(OVERLAP)
        acc = tl.zeros([sizes.TOKENS, LINES], tl.float32)
        for first in range(0, SHARE, sizes.COLUMNS):
            column = split * SHARE + first + tl.arange(0, sizes.COLUMNS)[None, :]
            inside = (column < sizes.INPUTS) | (SPLITS * SHARE == sizes.INPUTS)
            lines = tl.load(starts + column, inside & (line < rank), 0.0)
            vectors = tl.load(x + token * sizes.INPUTS + column, inside & present, 0.0)
            acc = tl.dot(vectors.to(lines.dtype), tl.trans(lines), acc, input_precision="ieee")
        if token_scales is not None:
            acc *= tl.load(token_scales + token, present, 0)
        place = (split * tokens + token) * (sizes.PARTS * sizes.RANK) + first_line
        tl.store(low + place + tl.arange(0, LINES)[None, :], acc, present)
    elif tl.program_id(0) + tl.program_id(1) == 0:
        await_inputs(OVERLAP)


@triton.jit(do_not_specialize=["first_part", "tokens"])
def lora_expand(
    out, base, low, store, entries, tiles, order, first_part, tokens, epilogue, sizes, widths,
    ALIGN: tl.constexpr, STRIDE: tl.constexpr, BASE_SPLITS: tl.constexpr, SPLITS: tl.constexpr,
    GATED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Finish some columns of a tile. `base` is [BASE_SPLITS, tokens, STRIDE], and may be `out`.

    `widths` are the parts', in units of ALIGN. If GATED, there are two, and `out` has one's width.
    """
    slot, count, token, present = find_tile(tiles, order, sizes.TOKENS)
    part, start, width, first = find_columns(widths, ALIGN, sizes.COLUMNS, GATED)
    column = first + tl.arange(0, sizes.COLUMNS)[None, :]
    weights, rank = _load_b(store, entries, slot, first_part + part, width, column, sizes)
    if GATED:
        up_weights, up_rank = _load_b(store, entries, slot, first_part + 1, width, column, sizes)
    ALWAYS: tl.constexpr = GATED or BASE_SPLITS > 1 or epilogue.CAP != 0
    if (count > 0) & ((rank > 0) | ALWAYS):
        inside, apart = present & (column < width), tokens * (sizes.PARTS * sizes.RANK)
        results = base + token * STRIDE + start + column
        line = tl.arange(0, sizes.RANK)[None, :]
        own = low + token * (sizes.PARTS * sizes.RANK) + part * sizes.RANK + line
        await_inputs(OVERLAP)
        result = load_partials(results, inside, tokens * STRIDE, BASE_SPLITS)
        lows = load_partials(own, present & (line < rank), apart, SPLITS)
        if GATED:
            up = tl.load(results + width, inside, 0).to(tl.float32)
            up_lows = load_partials(own + sizes.RANK, present & (line < up_rank), apart, SPLITS)
        result += _delta(lows, weights, rank)
        if GATED:
            result = activate(result, up + _delta(up_lows, up_weights, up_rank), epilogue)
        place = token * (STRIDE // (1 + GATED)) + start + column
        tl.store(out + place, soft_cap(result, epilogue), inside)
    elif tl.program_id(0) + tl.program_id(1) == 0:
        await_inputs(OVERLAP)


@triton.jit
def find_columns(widths, ALIGN: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr):
    """Find this program's part, where that starts, its width, and its own first column in it."""
    block = tl.program_id(0)
    part, start, width = block * 0, block * 0, block * 0 + widths[0]
    for index in tl.static_range(1, 1 if GATED else len(widths)):
        blocks = tl.cdiv(width * ALIGN, COLUMNS)
        passes = block >= blocks
        block, start = tl.where(passes, block - blocks, block), start + tl.where(passes, width, 0)
        part, width = tl.where(passes, index, part), tl.where(passes, widths[index], width)
    return part, start * ALIGN, width * ALIGN, block * COLUMNS


@triton.jit
def _load_b(store, entries, slot, part, width, column, sizes):
    _, b, rank = find_part(store, entries, slot, part, sizes)
    line = tl.arange(0, sizes.RANK)[:, None]
    return tl.load(b + line * width + column, (line < rank) & (column < width), 0.0), rank


@triton.jit
def _delta(lows, weights, rank):
    """The `where` keeps the compiler from adding the layer's result within the tensor cores."""
    return tl.where(rank > 0, tl.dot(lows.to(weights.dtype), weights, input_precision="ieee"), 0.0)
