"""Prefill, cascade and decode attention for --deterministic, on `deterministic_loop.py`.

    queries, out  [tokens, query heads * width]
    partials      [max_partials, query heads, width] in fp32: a result's weighted sum of values...
    masses        [max_partials, query heads, 2]: ...its best score, and its sum of weights

`deterministic_metadata.py` says what their parts and partials are.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_GROUPS,
    COUNT_TILES,
    GROUP_END,
    GROUP_PARTIAL,
    GROUP_ROW,
    GROUP_START,
    GROUP_WIDTH,
    MEMBER_FIRST_PARTIAL,
    PART_END,
    PART_GROUP_PARTIALS,
    PART_LEAD_END,
    PART_LEAD_PARTIAL,
    PART_OWN_PARTS,
    PART_ROW,
    PART_START,
    PART_TOKEN,
    PART_WIDTH,
    TILE_WIDTH,
)
from sluice.kernels.triton_ops.attention.decode import open_group
from sluice.kernels.triton_ops.attention.deterministic_loop import (
    attend_segments,
    fold_partials,
    normalized,
    store_result,
)
from sluice.kernels.triton_ops.attention.inner_loop import empty_state, head_offsets
from sluice.kernels.triton_ops.attention.prefill import open_tile
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


@triton.jit
def deterministic_prefill(
    out, queries, keys, values, rows, blocks, counts, tiles, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    token = lane // geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + COUNT_TILES), tl.num_programs(1)):
        tile = tiles + index * TILE_WIDTH
        row, first, count, offsets, inside = open_tile(tile, rows, lane, geometry)
        folded = attend_segments(
            empty_state(QUERIES, geometry), tl.load(queries + offsets, inside, 0), keys, values,
            blocks + row * geometry.ROW_BLOCKS, 0, first + count, first + token[:, None],
            None, False, geometry, KEYS, SEGMENT,
        )  # fmt: skip
        tl.store(out + offsets, normalized(folded), inside)


@triton.jit
def deterministic_cascade(
    queries, keys, values, blocks, counts, groups, members, partials, masses, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    head = lane % geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + COUNT_GROUPS), tl.num_programs(1)):
        group = groups + index * GROUP_WIDTH
        member, present, offsets, inside = open_group(group, members, lane, geometry)
        start, end = tl.load(group + GROUP_START), tl.load(group + GROUP_END)
        partial = tl.load(member + MEMBER_FIRST_PARTIAL, present, 0)
        partial += tl.load(group + GROUP_PARTIAL)
        scratch = partials, masses, partial, head, present
        folded = attend_segments(
            empty_state(QUERIES, geometry), tl.load(queries + offsets, inside, 0), keys, values,
            blocks + tl.load(group + GROUP_ROW) * geometry.ROW_BLOCKS, start, end, None,
            scratch, start > 0, geometry, KEYS, SEGMENT,
        )  # fmt: skip
        if start == 0:
            store_result(scratch, 0, folded, geometry)


@triton.jit
def deterministic_decode(
    out, queries, keys, values, rows, blocks, parts, partials, masses, arrivals, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr,
    PADDED_GROUP: tl.constexpr, OVERLAP: tl.constexpr, token_offsets,
):  # fmt: skip
    part = parts + tl.program_id(1) * PART_WIDTH
    row, token = tl.load(part + PART_ROW), tl.load(part + PART_TOKEN)
    start, end = tl.load(part + PART_START), tl.load(part + PART_END)
    lead_end, lead_partial = tl.load(part + PART_LEAD_END), tl.load(part + PART_LEAD_PARTIAL)
    group_partials, own_parts = tl.load(part + PART_GROUP_PARTIALS), tl.load(part + PART_OWN_PARTS)
    done = tl.load(rows + row * ROW_WIDTH + ROW_DONE)
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(token_offsets + token)
    blocks += row * geometry.ROW_BLOCKS
    await_inputs(OVERLAP)
    if done == 0:
        lane = tl.arange(0, QUERIES)
        present, trails = lane < geometry.GROUP, start >= lead_end
        offsets, inside = head_offsets(token, lane, present, geometry)
        q = tl.load(queries + offsets, inside, 0)
        partial = lead_partial + tl.where(trails, 1 + (start - lead_end) // SEGMENT, 0)
        scratch = partials, masses, partial, lane, present
        folded = fold_partials(scratch, tl.where(trails, 0, -group_partials), 0, geometry, 1)
        folded = attend_segments(
            folded, q, keys, values, blocks, start, tl.minimum(end, position + 1), position,
            scratch, trails, geometry, KEYS, SEGMENT,
        )  # fmt: skip
        if own_parts == 1:
            tl.store(out + offsets, normalized(folded), inside)
        else:
            if start < lead_end:
                store_result(scratch, 0, folded, geometry)
            arrived = arrivals + lead_partial * geometry.KV_HEADS + tl.program_id(0)
            tl.debug_barrier()  # the whole program's stores must precede its arrival
            if tl.atomic_add(arrived, 1) == own_parts - 1:
                tl.store(arrived, 0)
                count = 1 + tl.cdiv(tl.maximum(position + 1 - lead_end, 0), SEGMENT)
                _merge(out, partials, masses, token, lead_partial, count, geometry, PADDED_GROUP)


@triton.jit
def _merge(out, partials, masses, token, partial, count, geometry, PADDED_GROUP: tl.constexpr):
    AT_ONCE: tl.constexpr = (16 + PADDED_GROUP - 1) // PADDED_GROUP
    head = tl.arange(0, PADDED_GROUP)
    present = head < geometry.GROUP
    folded = fold_partials((partials, masses, partial, head, present), 0, count, geometry, AT_ONCE)
    offsets, inside = head_offsets(token, head, present, geometry)
    tl.store(out + offsets, normalized(folded), inside)
