"""Causal attention for runs of several tokens, over the cached blocks and their own.

queries, out  [tokens, query heads * width]
grid          KV heads x tiles, the longest tiles first
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.inner_loop import (
    attend,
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
    for index in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        row, first, count, offsets, inside = open_tile(tiles + 4 * index, rows, lane, geometry)
        q = tl.load(queries + offsets, inside, 0)
        table = blocks + row * geometry.ROW_BLOCKS

        seen_by_all = first // KEYS * KEYS
        last_seen = first + token[:, None]
        mixed, best, total = empty_state(QUERIES, geometry)
        mixed, best, total = attend(
            mixed, best, total, q, keys, values, table,
            0, seen_by_all, last_seen, kv_scales, geometry, KEYS, False,
        )  # fmt: skip
        mixed, best, total = attend(
            mixed, best, total, q, keys, values, table,
            seen_by_all, first + count, last_seen, kv_scales, geometry, KEYS, True,
        )  # fmt: skip
        mixed = scale_values(mixed, kv_scales)
        tl.store(out + offsets, mixed * (1 / tl.maximum(total, 1e-30))[:, None], inside)


@triton.jit
def open_tile(tile, rows, lane, geometry):
    """Its row, first position and count of tokens, and the offsets and mask of its queries."""
    row, first_token, token = tl.load(tile), tl.load(tile + 1), lane // geometry.GROUP
    live = 1 - tl.load(rows + row * ROW_WIDTH + ROW_DONE)
    first = live * (tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(tile + 2))
    count = live * tl.load(tile + 3)
    head = lane % geometry.GROUP
    offsets, inside = head_offsets(first_token + token, head, token < count, geometry)
    return row, first, count, offsets, inside
