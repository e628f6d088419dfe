"""Attention for runs of one token, split over the context.

    queries, out  [tokens, query heads * width]
    partials      [slots, query heads, width] in fp32: a part's own softmax result...
    masses        [slots, query heads]: ...and log2 of its sum of weights
    grid          KV heads x parts

A row in one part writes its output at once. Otherwise each part leaves a partial result, and the
last to arrive merges them, which saves a launch. `shared_attention` runs first and leaves the
partial results for prefixes that rows have in common.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.inner_loop import (
    NO_SCORE,
    attend,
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
    token_offsets=None, kv_scales=None,
):  # fmt: skip
    part = parts + 8 * tl.program_id(1)
    row, token, start, end = tl.load(part), tl.load(part + 1), tl.load(part + 2), tl.load(part + 3)
    slot, first_slot = tl.load(part + 4), tl.load(part + 5)
    slots, own_parts = tl.load(part + 6), tl.load(part + 7)
    done = tl.load(rows + row * ROW_WIDTH + ROW_DONE)
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED)
    if token_offsets is not None:  # a draft lies further on
        position += tl.load(token_offsets + token)
    end = tl.minimum(end, position + 1)
    blocks += row * geometry.ROW_BLOCKS
    await_inputs(OVERLAP)
    if done == 0:
        lane = tl.arange(0, QUERIES)
        present = lane < geometry.GROUP
        offsets, inside = head_offsets(token, lane, present, geometry)
        mixed, best, total = empty_state(QUERIES, geometry)
        mixed, best, total = attend(
            mixed, best, total, tl.load(queries + offsets, inside, 0), keys, values,
            blocks, start, end, end - 1, kv_scales, geometry, KEYS, True,
        )  # fmt: skip
        mixed = scale_values(mixed, kv_scales)
        if slots == 1:
            tl.store(out + offsets, mixed / total[:, None], inside)
        else:
            _store_partial(partials, masses, mixed, best, total, slot, lane, present, geometry)
            arrived = arrivals + first_slot * geometry.KV_HEADS + tl.program_id(0)
            tl.debug_barrier()  # the whole program's stores must precede its arrival
            earlier = 0
            if own_parts > 1:  # arriving waits for the stores, which is slow
                earlier = tl.atomic_add(arrived, 1)
            if earlier == own_parts - 1:
                tl.store(arrived, 0)
                _merge(out, partials, masses, token, first_slot, slots, geometry, PADDED_GROUP)


@triton.jit
def shared_attention(
    queries, keys, values, blocks, counts, groups, members, partials, masses, geometry,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr, kv_scales=None,
):  # fmt: skip
    await_inputs(OVERLAP)
    lane = tl.arange(0, QUERIES)
    head = lane % geometry.GROUP
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        group = groups + 6 * index
        member, present, offsets, inside = open_group(group, members, lane, geometry)
        start, end = tl.load(group + 3), tl.load(group + 4)
        mixed, best, total = empty_state(QUERIES, geometry)
        table = blocks + tl.load(group) * geometry.ROW_BLOCKS
        mixed, best, total = attend(
            mixed, best, total, tl.load(queries + offsets, inside, 0), keys, values,
            table, start, end, end - 1, kv_scales, geometry, KEYS, True,
        )  # fmt: skip
        mixed = scale_values(mixed, kv_scales)
        slot = tl.load(member + 1, present, 0) + tl.load(group + 5)
        _store_partial(partials, masses, mixed, best, total, slot, head, present, geometry)


@triton.jit
def open_group(group, members, lane, geometry):
    """Each lane's line of `members`, whether it has one, and the offsets and mask of its query."""
    present = lane // geometry.GROUP < tl.load(group + 2)
    member = members + 2 * (tl.load(group + 1) + lane // geometry.GROUP)
    token = tl.load(member, present, 0)
    offsets, inside = head_offsets(token, lane % geometry.GROUP, present, geometry)
    return member, present, offsets, inside


@triton.jit
def _store_partial(partials, masses, mixed, best, total, slot, head, present, geometry):
    total = tl.maximum(total, 1e-30)  # a part may be empty
    offsets, inside = head_offsets(slot, head, present, geometry)
    tl.store(partials + offsets, mixed / total[:, None], inside)
    line = (slot * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP + head
    tl.store(masses + line, best + tl.log2(total), present)


@triton.jit
def _merge(out, partials, masses, token, first_slot, slots, geometry, PADDED_GROUP: tl.constexpr):
    SLOTS: tl.constexpr = (32 + PADDED_GROUP - 1) // PADDED_GROUP
    head = tl.arange(0, PADDED_GROUP)
    column = tl.arange(0, geometry.PADDED_WIDTH)[None, None, :]
    mixed, best, total = empty_state(PADDED_GROUP, geometry)
    for first in range(0, slots, SLOTS):
        slot = first + tl.arange(0, SLOTS)[:, None]
        present = (slot < slots) & (head[None, :] < geometry.GROUP)
        line = ((first_slot + slot) * geometry.KV_HEADS + tl.program_id(0)) * geometry.GROUP
        line += head[None, :]
        # Other programs wrote these, so read past this processor's cache.
        mass = tl.load(masses + line, present, NO_SCORE, cache_modifier=".cg")
        inside = present[:, :, None] & (column < geometry.WIDTH)
        address = partials + line[:, :, None] * geometry.WIDTH + column
        partial = tl.load(address, inside, 0, cache_modifier=".cg")
        new_best = tl.maximum(best, tl.max(mass, 0))
        weight, fade = tl.exp2(mass - new_best[None, :]), tl.exp2(best - new_best)
        mixed = mixed * fade[:, None] + tl.sum(partial * weight[:, :, None], 0)
        total = total * fade + tl.sum(weight, 0)
        best = new_best
    offsets, wanted = head_offsets(token, head, head < geometry.GROUP, geometry)
    tl.store(out + offsets, mixed / total[:, None], wanted)
