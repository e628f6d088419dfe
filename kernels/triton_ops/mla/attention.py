"""Attention over the compressed KV, for prefill and decode alike. All heads share each key.

    queries   [tokens, heads, rank + rope], absorbed
    out       the same shape, perhaps the same memory: a head's first `rank` columns are written
    partials  [tokens, parts, heads, rank] in fp32: a part's own softmax result...
    masses    [tokens, parts, heads]: ...and log2 of its sum of weights
    grid      (tokens x tiles of heads) x parts

A token attends to its indices, or with none to its whole context. Where tokens are too few to fill
the card, their keys are split into parts, which a second kernel merges.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.inner_loop import NO_SCORE
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.mla.paging import context_of, place_of, share_of, slots_at


class Latent(NamedTuple):
    """Each field is a constexpr."""

    HEADS: tl.constexpr
    RANK: tl.constexpr
    ROPE: tl.constexpr
    SCALE: tl.constexpr  # of scores, with the change to base 2
    INDICES: tl.constexpr  # for each token; 0 if there are none


@triton.jit
def work_of(indices, paging, latent, HEADS: tl.constexpr, KEYS: tl.constexpr):
    """This program's token and first head, the list that its keys are in, and its range of that."""
    TILES: tl.constexpr = (latent.HEADS + HEADS - 1) // HEADS
    token = (tl.program_id(0) // TILES).to(tl.int64)
    listed, count = context_of(paging, token)
    if latent.INDICES:
        listed, count = indices + token * latent.INDICES, tl.minimum(count, latent.INDICES)
    start, end = share_of(count, tl.program_id(1), tl.num_programs(1), KEYS)
    return token, tl.program_id(0) % TILES * HEADS, listed, start, end


@triton.jit
def key_places(listed, key, present, paging, latent):
    if latent.INDICES:
        slot = tl.load(listed + key, present, 0)
    else:
        slot = slots_at(paging, listed, key, present)
    return place_of(paging, slot, latent.RANK + latent.ROPE)


@triton.jit
def part_lines(token, head, latent):
    return (token * tl.num_programs(1) + tl.program_id(1)) * latent.HEADS + head


@triton.jit
def latent_attention(
    out, masses, queries, keys, indices, paging, latent,
    HEADS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With masses, `out` is the partials."""
    LINE: tl.constexpr = latent.RANK + latent.ROPE
    await_inputs(OVERLAP)
    token, head, listed, start, end = work_of(indices, paging, latent, HEADS, KEYS)
    head += tl.arange(0, HEADS)
    exists = head < latent.HEADS
    q, q_rope = _load_lines(queries + (token * latent.HEADS + head) * LINE, exists, latent)
    mixed = tl.zeros(q.shape, tl.float32)
    best, total = tl.full([HEADS], NO_SCORE, tl.float32), tl.zeros([HEADS], tl.float32)
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        lines = keys + key_places(listed, key, key < end, paging, latent)
        compressed, rope_key = _load_lines(lines, key < end, latent)
        scores = tl.dot(q_rope, tl.trans(rope_key), input_precision="ieee")
        scores = tl.dot(q, tl.trans(compressed), scores, input_precision="ieee")
        scores = tl.where(key[None, :] < end, scores * latent.SCALE, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total, best = total * fade + tl.sum(weights, 1), new_best
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(q.dtype), compressed, mixed, input_precision="ieee")

    line, total = part_lines(token, head, latent), tl.maximum(total, 1e-30)
    column = tl.arange(0, q.shape[1])[None, :]
    out += line[:, None] * (LINE if masses is None else latent.RANK) + column
    tl.store(out, mixed / total[:, None], exists[:, None] & (column < latent.RANK))
    if masses is not None:
        tl.store(masses + line, best + tl.log2(total), exists)


@triton.jit
def _load_lines(lines, present, latent):
    first = _load_columns(lines, present, latent.RANK)
    return first, _load_columns(lines + latent.RANK, present, latent.ROPE)


@triton.jit
def _load_columns(lines, present, WIDTH: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(WIDTH if WIDTH > 16 else 16))[None, :]
    return tl.load(lines[:, None] + column, present[:, None] & (column < WIDTH), 0)


@triton.jit(do_not_specialize=["parts"])
def merge_latent(out, partials, masses, parts, latent, HEADS: tl.constexpr, OVERLAP: tl.constexpr):
    """The grid is tokens x tiles of heads."""
    await_inputs(OVERLAP)
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(latent.RANK))[None, :]
    inside = (head < latent.HEADS) & (column < latent.RANK)
    mixed = tl.zeros(inside.shape, tl.float32)
    best, total = tl.full([HEADS, 1], NO_SCORE, tl.float32), tl.zeros([HEADS, 1], tl.float32)
    for part in tl.range(parts, loop_unroll_factor=4):
        line = (token * parts + part) * latent.HEADS + head
        mass = tl.load(masses + line, head < latent.HEADS, 0)
        new_best = tl.maximum(best, mass)
        weight, fade = tl.exp2(mass - new_best), tl.exp2(best - new_best)
        mixed = mixed * fade + tl.load(partials + line * latent.RANK + column, inside, 0) * weight
        total, best = total * fade + weight, new_best
    out += (token * latent.HEADS + head) * (latent.RANK + latent.ROPE) + column
    tl.store(out, mixed / total, inside)
