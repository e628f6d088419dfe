"""Decode attention, split over the context, and cascade attention over common prefixes.

    queries, out  [tokens, query heads * width]
    partials      [max_partials, query heads, width] in fp32: a part's softmax result...
    masses        [max_partials, query heads]: ...and log2 of its sum of weights
    grid          KV heads x parts

A row in one part writes its output at once. Otherwise each part leaves a partial result, and the
last to arrive merges them, which saves a launch. `cascade_attention` runs first and leaves
partial results for prefixes that rows have in common.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_GROUPS,
    GROUP_END,
    GROUP_FIRST_MEMBER,
    GROUP_MEMBERS,
    GROUP_PARTIAL,
    GROUP_ROW,
    GROUP_START,
    GROUP_WIDTH,
    MEMBER_FIRST_PARTIAL,
    MEMBER_TOKEN,
    MEMBER_WIDTH,
    PART_END,
    PART_FIRST_PARTIAL,
    PART_NUM_PARTIALS,
    PART_OWN_PARTS,
    PART_PARTIAL,
    PART_ROW,
    PART_START,
    PART_TOKEN,
    PART_WIDTH,
)
from sluice.kernels.triton_ops.attention.inner_loop import (
    NO_SCORE,
    attend_range,
    empty_state,
    head_offsets,
    scale_values,
)
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH


@triton.jit
def decode_attention(
    out, queries, keys, values, rows, blocks, parts, partials, masses, arrivals, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PADDED_GROUP: tl.constexpr, OVERLAP: tl.constexpr,
    token_offsets, kv_scales=None,
):  # fmt: skip
    """Attend from one token to one part of its context. The last part to end merges them all."""
    part = parts + tl.program_id(1) * PART_WIDTH
    row, token = tl.load(part + PART_ROW), tl.load(part + PART_TOKEN)
    start, end = tl.load(part + PART_START), tl.load(part + PART_END)
    partial, first_partial = tl.load(part + PART_PARTIAL), tl.load(part + PART_FIRST_PARTIAL)
    num_partials, own_parts = tl.load(part + PART_NUM_PARTIALS), tl.load(part + PART_OWN_PARTS)
    done = tl.load(rows + row * ROW_WIDTH + ROW_DONE)
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED)
    position += tl.load(token_offsets + token)  # a draft lies further on
    end = tl.minimum(end, position + 1)
    blocks += row * geometry.ROW_BLOCKS
    await_inputs(OVERLAP)
    if done == 0:
        lane = tl.arange(0, QUERIES)
        present = lane < geometry.GROUP
        offsets, inside = head_offsets(token, lane, present, geometry)
        acc, best, denom = empty_state(QUERIES, geometry)
        acc, best, denom = attend_range(
            acc, best, denom, tl.load(queries + offsets, inside, 0), keys, values,
            blocks, start, end, end - 1, kv_scales, geometry, KEYS, True,
        )  # fmt: skip
        acc = scale_values(acc, kv_scales)
        if num_partials == 1:
            tl.store(out + offsets, acc / denom[:, None], inside)
        else:
            _store_partial(partials, masses, acc, best, denom, partial, lane, present, geometry)
            arrived = arrivals + first_partial * geometry.KV_HEADS + tl.program_id(0)
            tl.debug_barrier()  # the whole program's stores must precede its arrival
            earlier = 0
            if own_parts > 1:  # arriving waits for the stores, which is slow
                earlier = tl.atomic_add(arrived, 1)
            if earlier == own_parts - 1:
                tl.store(arrived, 0)
                _merge(
                    out, partials, masses, token, first_partial, num_partials,
                    geometry, PADDED_GROUP,
                )  # fmt: skip


@triton.jit
def cascade_attention(
    queries, keys, values, blocks, counts, groups, members, partials, masses, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr, kv_scales=None,
):  # fmt: skip
    """Attend from all of a group's tokens to parts of their common prefix, leaving partials."""
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    head = lane % geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + COUNT_GROUPS), tl.num_programs(1)):
        group = groups + index * GROUP_WIDTH
        member, present, offsets, inside = open_group(group, members, lane, geometry)
        start, end = tl.load(group + GROUP_START), tl.load(group + GROUP_END)
        acc, best, denom = empty_state(QUERIES, geometry)
        table = blocks + tl.load(group + GROUP_ROW) * geometry.ROW_BLOCKS
        acc, best, denom = attend_range(
            acc, best, denom, tl.load(queries + offsets, inside, 0), keys, values,
            table, start, end, end - 1, kv_scales, geometry, KEYS, True,
        )  # fmt: skip
        acc = scale_values(acc, kv_scales)
        partial = tl.load(member + MEMBER_FIRST_PARTIAL, present, 0)
        partial += tl.load(group + GROUP_PARTIAL)
        _store_partial(partials, masses, acc, best, denom, partial, head, present, geometry)


@triton.jit
def open_group(group, members, lane, geometry):
    """Find each lane's entry of `members`, whether it has one, and its query's offsets and mask."""
    present = lane // geometry.GROUP < tl.load(group + GROUP_MEMBERS)
    member = members + (tl.load(group + GROUP_FIRST_MEMBER) + lane // geometry.GROUP) * MEMBER_WIDTH
    token = tl.load(member + MEMBER_TOKEN, present, 0)
    offsets, inside = head_offsets(token, lane % geometry.GROUP, present, geometry)
    return member, present, offsets, inside


@triton.jit
def _store_partial(partials, masses, acc, best, denom, partial, head, present, geometry):
    denom = tl.maximum(denom, 1e-30)  # a part may be empty
    offsets, inside = head_offsets(partial, head, present, geometry)
    tl.store(partials + offsets, acc / denom[:, None], inside)
    index = (partial * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP + head
    tl.store(masses + index, best + tl.log2(denom), present)


@triton.jit
def _merge(
    out, partials, masses, token, first_partial, num_partials, geometry, PADDED_GROUP: tl.constexpr
):
    AT_ONCE: tl.constexpr = (32 + PADDED_GROUP - 1) // PADDED_GROUP
    head = tl.arange(0, PADDED_GROUP)
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, None, :]
    acc, best, denom = empty_state(PADDED_GROUP, geometry)
    for first in range(0, num_partials, AT_ONCE):
        partial = first + tl.arange(0, AT_ONCE)[:, None]
        present = (partial < num_partials) & (head[None, :] < geometry.GROUP)
        index = ((first_partial + partial) * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP
        index += head[None, :]
        # Other programs wrote these, so read past this processor's cache.
        mass = tl.load(masses + index, present, NO_SCORE, cache_modifier=".cg")
        inside = present[:, :, None] & (column < geometry.WIDTH)
        address = partials + index[:, :, None] * geometry.WIDTH + column
        result = tl.load(address, inside, 0, cache_modifier=".cg")
        new_best = tl.maximum(best, tl.max(mass, 0))
        weight, fade = tl.exp2(mass - new_best[None, :]), tl.exp2(best - new_best)
        acc = acc * fade[:, None] + tl.sum(result * weight[:, :, None], 0)
        denom = denom * fade + tl.sum(weight, 0)
        best = new_best
    offsets, wanted = head_offsets(token, head, head < geometry.GROUP, geometry)
    tl.store(out + offsets, acc / denom[:, None], wanted)
