"""Prefill attention: causal, for runs of several tokens, over the cached blocks and their own.

    queries, out  [tokens, query heads * width]
    grid          KV heads x tiles, the longest tiles first

A program first takes the keys that all its queries see, with no mask, and then the rest.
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
from sluice.kernels.triton_ops.attention.inner_loop import (
    attend_range,
    empty_state,
    head_offsets,
    scale_values,
)
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


@triton.jit
def prefill_attention(
    out, queries, keys, values, rows, blocks, counts, tiles, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr, kv_scales=None,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    token = lane // geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + COUNT_TILES), tl.num_programs(1)):
        tile = tiles + index * TILE_WIDTH
        row, first, count, offsets, inside = open_tile(tile, rows, lane, geometry)
        q = tl.load(queries + offsets, inside, 0)
        table = blocks + row * geometry.ROW_BLOCKS

        seen_by_all = first // KEYS * KEYS
        last_seen = first + token[:, None]
        acc, best, denom = empty_state(QUERIES, geometry)
        acc, best, denom = attend_range(
            acc, best, denom, q, keys, values, table,
            0, seen_by_all, last_seen, kv_scales, geometry, KEYS, False,
        )  # fmt: skip
        acc, best, denom = attend_range(
            acc, best, denom, q, keys, values, table,
            seen_by_all, first + count, last_seen, kv_scales, geometry, KEYS, True,
        )  # fmt: skip
        acc = scale_values(acc, kv_scales)
        tl.store(out + offsets, acc * (1 / tl.maximum(denom, 1e-30))[:, None], inside)


@triton.jit
def open_tile(tile, rows, lane, geometry):
    """Read a tile's row, first position and count, and find its queries' offsets and mask."""
    row, first_token = tl.load(tile + TILE_ROW), tl.load(tile + TILE_FIRST_TOKEN)
    token = lane // geometry.GROUP
    live = 1 - tl.load(rows + row * ROW_WIDTH + ROW_DONE)
    first = live * (tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(tile + TILE_OFFSET))
    count = live * tl.load(tile + TILE_TOKENS)
    head = lane % geometry.GROUP
    offsets, inside = head_offsets(first_token + token, head, token < count, geometry)
    return row, first, count, offsets, inside
