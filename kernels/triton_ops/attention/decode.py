"""Decode attention, split over the context, and cascade attention over common prefixes.

    queries, out  [tokens, query heads * width]
    grid          KV heads x parts

A row in one part writes its output at once. Otherwise each part leaves partials, and the last to
arrive folds them, which saves a launch. `cascade_attention` runs first, and leaves partials for
prefixes that rows have in common. `metadata.py` says which part leaves which.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_GROUPS,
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
from sluice.kernels.triton_ops.attention.inner_loop import (
    attend,
    fold_partials,
    head_offsets,
    load_partial,
    store_output,
    store_partial,
    window_start,
)
from sluice.kernels.triton_ops.attention.softmax import empty_result
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


@triton.jit
def decode_attention(
    out, queries, keys, values, kv_scales, sinks, rows, blocks, token_offsets, parts,
    partials, masses, arrivals, geometry, QUERIES: tl.constexpr, AT_ONCE: tl.constexpr,
    PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attend from one token to one part of its context. The last part to end folds them all."""
    part = parts + tl.program_id(1) * PART_WIDTH
    row, token = tl.load(part + PART_ROW), tl.load(part + PART_TOKEN)
    start, end = tl.load(part + PART_START), tl.load(part + PART_END)
    lead_end, lead_partial = tl.load(part + PART_LEAD_END), tl.load(part + PART_LEAD_PARTIAL)
    group_partials, own_parts = tl.load(part + PART_GROUP_PARTIALS), tl.load(part + PART_OWN_PARTS)
    live = tl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED)
    position += tl.load(token_offsets + token)  # a draft lies further on
    if live:
        leads, end = start < lead_end, tl.minimum(end, position + 1)
        if geometry.WINDOW:
            first_tile = window_start(position, geometry) // geometry.KEYS * geometry.KEYS
            start = tl.where(leads, first_tile, start)
        blocks += row * geometry.ROW_BLOCKS
        low = tl.maximum(start, window_start(position, geometry))
        _prefetch(keys, values, blocks, low, end, geometry, PREFETCH if OVERLAP else 0)
        await_inputs(OVERLAP)

        head = tl.arange(0, QUERIES)
        present = head < geometry.GROUP
        offsets, inside = head_offsets(token, head, present, geometry)
        q = tl.load(queries + offsets, inside, 0)
        scratch = partials, masses, lead_partial, head, present
        # A group's prefix may end within a segment, and then its last partial is only begun.
        resumes = (group_partials > 0) & (start % geometry.SEGMENT > 0)
        begun = load_partial(scratch, -1, resumes, geometry)
        first, last = tl.where(leads, -group_partials, 0), -resumes.to(tl.int32)
        folded = attend(
            fold_partials(scratch, first, last, geometry, 2), begun,
            q, keys, values, kv_scales, blocks, start, end, position, position,
            scratch, lead_end, geometry,
        )  # fmt: skip
        if own_parts == 1:
            store_output(out, token, head, present, folded, sinks, kv_scales, geometry)
        else:
            if leads:
                store_partial(scratch, 0, folded, geometry)
            arrived = arrivals + lead_partial * geometry.KV_HEADS + tl.program_id(0)
            tl.debug_barrier()  # the whole program's stores must precede its arrival
            if tl.atomic_add(arrived, 1) == own_parts - 1:
                tl.store(arrived, 0)
                count = 1 + tl.cdiv(tl.maximum(position + 1 - lead_end, 0), geometry.SEGMENT)
                _merge(out, token, scratch, count, sinks, kv_scales, geometry, AT_ONCE)
    else:
        _leave(OVERLAP)


@triton.jit
def cascade_attention(
    queries, keys, values, kv_scales, blocks, counts, groups, members, partials, masses, geometry,
    QUERIES: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attend from all of a group's tokens to a part of their common prefix, leaving partials."""
    lane = tl.arange(0, QUERIES)
    head = lane % geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + COUNT_GROUPS), tl.num_programs(1)):
        group = groups + index * GROUP_WIDTH
        start, end = tl.load(group + GROUP_START), tl.load(group + GROUP_END)
        table = blocks + tl.load(group + GROUP_ROW) * geometry.ROW_BLOCKS
        present = lane // geometry.GROUP < tl.load(group + GROUP_MEMBERS)
        member = tl.load(group + GROUP_FIRST_MEMBER) + lane // geometry.GROUP
        token = tl.load(members + member * MEMBER_WIDTH + MEMBER_TOKEN, present, 0)
        partial = tl.load(members + member * MEMBER_WIDTH + MEMBER_FIRST_PARTIAL, present, 0)
        scratch = partials, masses, partial, head, present
        lead_end = tl.load(group + GROUP_LEAD_END)
        _prefetch(keys, values, table, start, end, geometry, PREFETCH if OVERLAP else 0)
        await_inputs(OVERLAP)

        offsets, inside = head_offsets(token, head, present, geometry)
        empty = empty_result(QUERIES, geometry.PADDED_WIDTH)
        folded = attend(
            empty, empty, tl.load(queries + offsets, inside, 0), keys, values, kv_scales,
            table, start, end, None, None, scratch, lead_end, geometry,
        )  # fmt: skip
        if start == 0:
            store_partial(scratch, 0, folded, geometry)
    _leave(OVERLAP)


@triton.jit
def _merge(out, token, scratch, count, sinks, kv_scales, geometry, AT_ONCE: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(geometry.GROUP))  # not padded for a product
    present = head < geometry.GROUP
    whole = fold_partials(scratch[:3] + (head, present), 0, count, geometry, AT_ONCE)  # noqa: RUF005
    store_output(out, token, head, present, whole, sinks, kv_scales, geometry)


@triton.jit
def _leave(OVERLAP: tl.constexpr):
    """End a program that has nothing to do, which makes room for the next kernel.

    One program's wait is enough to keep this kernel from ending before an earlier one.
    """
    if tl.program_id(1) == 0:
        await_inputs(OVERLAP)


@triton.jit
def _prefetch(keys, values, blocks, start, end, geometry, TOKENS: tl.constexpr):
    """Start moving a range's first blocks into the L2 cache, while earlier kernels still run."""
    BYTES: tl.constexpr = (
        geometry.BLOCK_SIZE * geometry.WIDTH * keys.dtype.element_ty.primitive_bitwidth // 8
    )
    if TOKENS > 0 and BYTES % 16 == 0:
        THREADS: tl.constexpr = 32 * tl.extra.cuda.num_warps()
        thread = tl.arange(0, THREADS)
        index = start // geometry.BLOCK_SIZE + thread % 32 * (THREADS // 32) + thread // 32
        wanted = index * geometry.BLOCK_SIZE < tl.minimum(end, start + TOKENS)
        offset = tl.load(blocks + index, wanted, 0).to(tl.int64) * geometry.BLOCK_STRIDE
        offset += tl.program_id(0) * (geometry.BLOCK_SIZE * geometry.WIDTH)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $3;"
            " @p cp.async.bulk.prefetch.L2.global [$2], $3; }",
            "=r,l,l,r", [keys + offset, values + offset, tl.where(wanted, BYTES, 0)],
            tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
