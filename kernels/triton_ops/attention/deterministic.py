"""The three attention kernels again, over the segments of `segments.py`, for --deterministic.

    queries, out  [tokens, query heads * width]
    partials      [slots, query heads, width] in fp32: a result's weighted sum of values...
    masses        [slots, query heads, 2]: ...its best score, and its sum of weights

`segment_work.py` says what their parts and slots are.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.decode import open_group
from sluice.kernels.triton_ops.attention.deterministic_loop import (
    attend_segments,
    fold_slots,
    normalized,
    store_result,
)
from sluice.kernels.triton_ops.attention.inner_loop import empty_state, head_offsets
from sluice.kernels.triton_ops.attention.prefill import open_tile
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


@triton.jit
def prefill_segments(
    out, queries, keys, values, rows, blocks, counts, tiles, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    token = lane // geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        row, first, count, offsets, inside = open_tile(tiles + 4 * index, rows, lane, geometry)
        folded = attend_segments(
            empty_state(QUERIES, geometry), tl.load(queries + offsets, inside, 0), keys, values,
            blocks + row * geometry.ROW_BLOCKS, 0, first + count, first + token[:, None],
            None, False, geometry, KEYS, SEGMENT,
        )  # fmt: skip
        tl.store(out + offsets, normalized(folded), inside)


@triton.jit
def shared_segments(
    queries, keys, values, blocks, counts, groups, members, partials, masses, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    head = lane % geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        group = groups + 6 * index
        member, present, offsets, inside = open_group(group, members, lane, geometry)
        start, end = tl.load(group + 3), tl.load(group + 4)
        slot = tl.load(member + 1, present, 0) + tl.load(group + 5)
        slots = partials, masses, slot, head, present
        folded = attend_segments(
            empty_state(QUERIES, geometry), tl.load(queries + offsets, inside, 0), keys, values,
            blocks + tl.load(group) * geometry.ROW_BLOCKS, start, end, None,
            slots, start > 0, geometry, KEYS, SEGMENT,
        )  # fmt: skip
        if start == 0:
            store_result(slots, 0, folded, geometry)


@triton.jit
def decode_segments(
    out, queries, keys, values, rows, blocks, parts, partials, masses, arrivals, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEGMENT: tl.constexpr,
    PADDED_GROUP: tl.constexpr, OVERLAP: tl.constexpr, token_offsets,
):  # fmt: skip
    part = parts + 8 * tl.program_id(1)
    row, token, start, end = tl.load(part), tl.load(part + 1), tl.load(part + 2), tl.load(part + 3)
    lead_end, lead_slot = tl.load(part + 4), tl.load(part + 5)
    group_slots, own_parts = tl.load(part + 6), tl.load(part + 7)
    done = tl.load(rows + row * ROW_WIDTH + ROW_DONE)
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + tl.load(token_offsets + token)
    blocks += row * geometry.ROW_BLOCKS
    await_inputs(OVERLAP)
    if done == 0:
        lane = tl.arange(0, QUERIES)
        present, trails = lane < geometry.GROUP, start >= lead_end
        offsets, inside = head_offsets(token, lane, present, geometry)
        q = tl.load(queries + offsets, inside, 0)
        slot = lead_slot + tl.where(trails, 1 + (start - lead_end) // SEGMENT, 0)
        slots = partials, masses, slot, lane, present
        folded = fold_slots(slots, tl.where(trails, 0, -group_slots), 0, geometry, 1)
        folded = attend_segments(
            folded, q, keys, values, blocks, start, tl.minimum(end, position + 1), position,
            slots, trails, geometry, KEYS, SEGMENT,
        )  # fmt: skip
        if own_parts == 1:
            tl.store(out + offsets, normalized(folded), inside)
        else:
            if start < lead_end:
                store_result(slots, 0, folded, geometry)
            arrived = arrivals + lead_slot * geometry.KV_HEADS + tl.program_id(0)
            tl.debug_barrier()  # the whole program's stores must precede its arrival
            if tl.atomic_add(arrived, 1) == own_parts - 1:
                tl.store(arrived, 0)
                count = 1 + tl.cdiv(tl.maximum(position + 1 - lead_end, 0), SEGMENT)
                _merge(out, partials, masses, token, lead_slot, count, geometry, PADDED_GROUP)


@triton.jit
def _merge(out, partials, masses, token, slot, count, geometry, PADDED_GROUP: tl.constexpr):
    AT_ONCE: tl.constexpr = (16 + PADDED_GROUP - 1) // PADDED_GROUP
    head = tl.arange(0, PADDED_GROUP)
    present = head < geometry.GROUP
    folded = fold_slots((partials, masses, slot, head, present), 0, count, geometry, AT_ONCE)
    offsets, inside = head_offsets(token, head, present, geometry)
    tl.store(out + offsets, normalized(folded), inside)
