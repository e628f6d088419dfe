"""Copies of a 4-bit matmul's input: with its rows sorted by expert, or its columns by group.

Sorted rows let TMA fetch an expert's tokens as it does a dense layer's. `tiles.py` has the tables.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.four_bit.tiles import find_tile
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.moe.routing import COUNT_STRIDE


@triton.jit(do_not_specialize=["tokens"])
def sort_pairs(
    out, tiles, pairs, x, counts, members, tokens,
    EXPERTS: tl.constexpr, MOST_TOKENS: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Copy some columns of a tile's tokens, from the lists of moe/routing.py. Fill its tables."""
    await_inputs(OVERLAP)
    tile, member = tl.program_id(1), tl.arange(0, TOKENS)[:, None]
    if members is None:  # a lone token
        expert, start, count, pair = tl.load(counts + tile), tile, 1, tile + member
    else:
        each = tl.arange(0, triton.next_power_of_2(EXPERTS))
        sizes = tl.load(counts + each * COUNT_STRIDE, each < EXPERTS, 0)
        needed = tl.cdiv(sizes, TOKENS)
        before = tl.cumsum(needed) <= tile
        expert = tl.sum(before.to(tl.int32))
        first = (tile - tl.sum(tl.where(before, needed, 0))) * TOKENS
        start = tl.sum(tl.where(before, sizes, 0)) + first
        count = tl.sum(tl.where(each == expert, sizes, 0)) - first  # at most 0 in a spare tile
        pair = tl.load(members + expert * MOST_TOKENS + first + member, member < count, 0)
    if tl.program_id(0) == 0:
        tl.store(tiles + 3 * tile, expert)
        tl.store(tiles + 3 * tile + 1, start)
        tl.store(tiles + 3 * tile + 2, count)
        tl.store(pairs + start + member, pair, member < count)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (member < count) & (column < WIDTH)
    values = tl.load(x + (pair % tokens).to(tl.int64) * WIDTH + column, inside)
    tl.store(out + (start + member).to(tl.int64) * WIDTH + column, values, inside)


@triton.jit(do_not_specialize=["tokens"])
def reorder_columns(
    out, x, order, tiles, pairs, tokens,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Copy a tile's columns in its weight's order. An expert has PARTS rows of `order`.

    A column past WIDTH is another rank's, whose x follows this one's.
    """
    await_inputs(OVERLAP)
    expert, start, count = find_tile(tiles, pairs, tokens, tl.program_id(0), TOKENS)
    member = tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = tl.load(order + expert * PARTS * WIDTH + column, (column < WIDTH) & (count > 0), 0)
    row, inside = (start + member).to(tl.int64), (member < count) & (column < WIDTH)
    values = tl.load(x + (source // WIDTH * tokens + row) * WIDTH + source % WIDTH, inside)
    tl.store(out + row * WIDTH + column, values, inside)
