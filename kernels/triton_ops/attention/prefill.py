"""Prefill attention: causal, for runs of several tokens, over the cached blocks and their own.

queries, out  [tokens, query heads * width]
grid          KV heads x tiles, the longest tiles first
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_TILES,
    TILE_FIRST_TOKEN,
    TILE_OFFSET,
    TILE_ROW,
    TILE_TOKENS,
    TILE_WIDTH,
)
from sluice.kernels.triton_ops.attention.inner_loop import all_columns, attend, window_start
from sluice.kernels.triton_ops.attention.results import load_queries, store_output
from sluice.kernels.triton_ops.attention.softmax import empty_result
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


@triton.jit
def prefill_attention(
    out, queries, keys, values, kv_scales, sinks, rows, blocks, counts, tiles, geometry,
    QUERIES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    token = lane // geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + COUNT_TILES), tl.num_programs(1)):
        row, first_token, first, count = read_tile(tiles + index * TILE_WIDTH, rows)
        if count > 0:
            lanes = lane % geometry.GROUP, token < count, all_columns(geometry)
            q = load_queries(queries, first_token + token, lanes, geometry)
            empty = empty_result(QUERIES, geometry.PADDED_WIDTH)
            start = window_start(first, geometry) // geometry.KEYS * geometry.KEYS
            result = attend(
                empty, empty, q, keys, values, kv_scales, blocks + row * geometry.row_blocks,
                start, first + count, first, first + token[:, None], None, None, geometry,
            )  # fmt: skip
            store_output(out, first_token + token, lanes, result, sinks, kv_scales, geometry)


@triton.jit
def read_tile(tile, rows):
    """Read a tile's row, first token, first position and count, which is 0 if the row is done."""
    row = tl.load(tile + TILE_ROW)
    first = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(tile + TILE_OFFSET)
    count = tl.load(tile + TILE_TOKENS) * (1 - tl.load(rows + row * ROW_WIDTH + ROW_DONE))
    return row, tl.load(tile + TILE_FIRST_TOKEN), first, count
