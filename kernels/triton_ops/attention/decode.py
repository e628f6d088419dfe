"""Decode attention, split over the context, and cascade attention over common prefixes.

    queries, out  [tokens, query heads * width]
    grid          KV heads x parts

A row in one part writes its output at once. Otherwise each part leaves partials, and the last to
arrive folds them, which saves a launch. `cascade_attention` runs first, and leaves partials for
prefixes that rows have in common. `metadata.py` says which part leaves which.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_GROUPS,
    COUNT_PARTS,
    GROUP_END,
    GROUP_FIRST_MEMBER,
    GROUP_LEAD_END,
    GROUP_MEMBERS,
    GROUP_ROW,
    GROUP_START,
    GROUP_WIDTH,
    MEMBER_FIRST_PARTIAL,
    MEMBER_TOKEN,
    MEMBER_WIDTH,
    PART_END,
    PART_GROUP_PARTIALS,
    PART_LEAD_END,
    PART_LEAD_PARTIAL,
    PART_OWN_PARTS,
    PART_ROW,
    PART_START,
    PART_TOKEN,
    PART_WIDTH,
)
from sluice.kernels.triton_ops.attention.inner_loop import all_columns, attend, window_start
from sluice.kernels.triton_ops.attention.results import (
    fold_partials,
    load_partial,
    load_queries,
    store_output,
    store_partial,
)
from sluice.kernels.triton_ops.attention.softmax import empty_result
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


class DecodePart(NamedTuple):
    """An entry of the table `parts`, clamped to its row's state."""

    live: tl.tensor
    token: tl.tensor
    position: tl.tensor
    settled: tl.tensor  # the keys before this position are from earlier steps
    blocks: tl.tensor
    start: tl.tensor
    end: tl.tensor
    lead_end: tl.tensor
    lead_partial: tl.tensor
    group_partials: tl.tensor
    own_parts: tl.tensor


@triton.jit
def decode_attention(
    out, queries, keys, values, kv_scales, sinks, rows, blocks, token_offsets, counts, parts,
    partials, masses, arrivals, geometry, QUERIES: tl.constexpr, AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attend from one token to one part of its context. The last part to end folds them all."""
    count = tl.load(counts + COUNT_PARTS)
    part = read_part(tl.program_id(1), count, parts, rows, blocks, token_offsets, geometry)
    if part.live:
        await_inputs(OVERLAP)
        head = tl.arange(0, QUERIES)
        lanes = head, head < geometry.GROUP, all_columns(geometry)
        q = load_queries(queries, part.token, lanes, geometry)
        scratch = partials, masses, part.lead_partial, lanes
        folded, begun = begin_part(part, scratch, geometry, 2)
        folded = attend(
            folded, begun, q, keys, values, kv_scales, part.blocks, part.start, part.end,
            part.position, part.position, scratch, part.lead_end, geometry,
        )  # fmt: skip
        end_part(out, part, folded, scratch, arrivals, sinks, kv_scales, geometry, AT_ONCE)
    leave(OVERLAP)


@triton.jit
def cascade_attention(
    queries, keys, values, kv_scales, rows, blocks, counts, groups, members, partials, masses,
    geometry, QUERIES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attend from all of a group's tokens to a part of their common prefix, leaving partials."""
    lane = tl.arange(0, QUERIES)
    for index in range(tl.program_id(1), tl.load(counts + COUNT_GROUPS), tl.num_programs(1)):
        group = groups + index * GROUP_WIDTH
        row, start, end, lead_end = read_group(group)
        token, partial, present = read_members(group, members, lane, geometry)
        await_inputs(OVERLAP)

        lanes = lane % geometry.GROUP, present, all_columns(geometry)
        scratch = partials, masses, partial, lanes
        empty = empty_result(QUERIES, geometry.PADDED_WIDTH)
        folded = attend(
            empty, empty, load_queries(queries, token, lanes, geometry), keys, values, kv_scales,
            blocks + row * geometry.row_blocks, start, end, None, None, scratch, lead_end, geometry,
        )  # fmt: skip
        if start == 0:
            store_partial(scratch, 0, folded, geometry)
    leave(OVERLAP)


@triton.jit
def read_group(group):
    """Read an entry of `groups`: the row whose blocks it reads, its start, end and lead's end."""
    start, end = tl.load(group + GROUP_START), tl.load(group + GROUP_END)
    return tl.load(group + GROUP_ROW), start, end, tl.load(group + GROUP_LEAD_END)


@triton.jit
def read_members(group, members, lane, geometry):
    """Find each lane's token and first partial, and whether it has a member at all."""
    present = lane // geometry.GROUP < tl.load(group + GROUP_MEMBERS)
    members += (tl.load(group + GROUP_FIRST_MEMBER) + lane // geometry.GROUP) * MEMBER_WIDTH
    token = tl.load(members + MEMBER_TOKEN, present, 0)
    return token, tl.load(members + MEMBER_FIRST_PARTIAL, present, 0), present


@triton.jit
def read_part(index, count, parts, rows, blocks, token_offsets, geometry):
    part = parts + tl.where(index < count, index, 0) * PART_WIDTH
    row, token = tl.load(part + PART_ROW), tl.load(part + PART_TOKEN)
    start, lead_end = tl.load(part + PART_START), tl.load(part + PART_LEAD_END)
    settled = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED)
    position = settled + tl.load(token_offsets + token)  # a draft lies further on
    end = tl.minimum(tl.load(part + PART_END), position + 1)
    if geometry.WINDOW:
        first_tile = window_start(position, geometry) // geometry.KEYS * geometry.KEYS
        start = tl.where(start < lead_end, tl.minimum(first_tile, lead_end - geometry.KEYS), start)
    return DecodePart(
        (index < count) & (tl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0), token, position,
        settled, blocks + row * geometry.row_blocks, start, end,
        lead_end, tl.load(part + PART_LEAD_PARTIAL), tl.load(part + PART_GROUP_PARTIALS),
        tl.load(part + PART_OWN_PARTS),
    )  # fmt: skip


@triton.jit
def begin_part(part, scratch, geometry, AT_ONCE: tl.constexpr):
    """Load what a group has left for a leading part: its folded segments, and one only begun."""
    resumes = (part.group_partials > 0) & (part.start % geometry.SEGMENT > 0)
    begun = load_partial(scratch, -1, resumes, geometry)
    first = tl.where(part.start < part.lead_end, -part.group_partials, 0)
    return fold_partials(scratch, first, -resumes.to(tl.int32), geometry, AT_ONCE), begun


@triton.jit
def end_part(
    out, part, folded, scratch, arrivals, sinks, kv_scales, geometry, AT_ONCE: tl.constexpr
):
    """Write the output if this part is its run's only one, or the last to arrive."""
    if part.own_parts > 1:
        if part.start < part.lead_end:
            store_partial(scratch, 0, folded, geometry)
        arrived = arrivals + part.lead_partial * geometry.KV_HEADS + tl.program_id(0)
        tl.debug_barrier()  # the whole program's stores must precede its arrival
        if tl.atomic_add(arrived, 1) == part.own_parts - 1:
            tl.store(arrived, 0)
            trailing = tl.cdiv(tl.maximum(part.position + 1 - part.lead_end, 0), geometry.SEGMENT)
            whole = fold_partials(scratch, 0, 1 + trailing, geometry, AT_ONCE)
            store_output(out, part.token, scratch[3], whole, sinks, kv_scales, geometry)
    else:
        store_output(out, part.token, scratch[3], folded, sinks, kv_scales, geometry)


@triton.jit
def leave(OVERLAP: tl.constexpr):
    """End a program. One that had nothing to do makes room for the next kernel at once.

    One program's wait is enough to keep this kernel from ending before an earlier one.
    """
    if tl.program_id(1) == 0:
        await_inputs(OVERLAP)
