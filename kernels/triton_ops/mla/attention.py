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


class LatentSizes(NamedTuple):
    """The compile-time sizes of latent attention."""

    HEADS: tl.constexpr
    RANK: tl.constexpr
    ROPE: tl.constexpr
    SCALE: tl.constexpr  # of scores, with the change to base 2
    INDICES: tl.constexpr  # for each token; 0 if there are none


@triton.jit
def work_of(indices, paging, latent, HEADS: tl.constexpr, KEYS: tl.constexpr):
    """Find this program's token, first head, list of keys, and range of that list."""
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
def partial_index(token, head, latent):
    return (token * tl.num_programs(1) + tl.program_id(1)) * latent.HEADS + head


@triton.jit
def latent_attention(
    out, masses, queries, keys, indices, paging, latent,
    HEADS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attend from some heads of a token to a part of its keys. With masses, `out` is partials."""
    HEAD_DIM: tl.constexpr = latent.RANK + latent.ROPE
    await_inputs(OVERLAP)
    token, head, listed, start, end = work_of(indices, paging, latent, HEADS, KEYS)
    head += tl.arange(0, HEADS)
    exists = head < latent.HEADS
    q, q_rope = _load_vectors(queries + (token * latent.HEADS + head) * HEAD_DIM, exists, latent)
    acc = tl.zeros(q.shape, tl.float32)
    best, denom = tl.full([HEADS], NO_SCORE, tl.float32), tl.zeros([HEADS], tl.float32)
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        vectors = keys + key_places(listed, key, key < end, paging, latent)
        compressed, rope_key = _load_vectors(vectors, key < end, latent)
        scores = tl.dot(q_rope, tl.trans(rope_key), input_precision="ieee")
        scores = tl.dot(q, tl.trans(compressed), scores, input_precision="ieee")
        scores = tl.where(key[None, :] < end, scores * latent.SCALE, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        denom, best = denom * fade + tl.sum(weights, 1), new_best
        acc *= fade[:, None]
        acc = tl.dot(weights.to(q.dtype), compressed, acc, input_precision="ieee")

    index, denom = partial_index(token, head, latent), tl.maximum(denom, 1e-30)
    column = tl.arange(0, q.shape[1])[None, :]
    out += index[:, None] * (HEAD_DIM if masses is None else latent.RANK) + column
    tl.store(out, acc / denom[:, None], exists[:, None] & (column < latent.RANK))
    if masses is not None:
        tl.store(masses + index, best + tl.log2(denom), exists)


@triton.jit
def _load_vectors(vectors, present, latent):
    first = _load_columns(vectors, present, latent.RANK)
    return first, _load_columns(vectors + latent.RANK, present, latent.ROPE)


@triton.jit
def _load_columns(vectors, present, WIDTH: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(WIDTH if WIDTH > 16 else 16))[None, :]
    return tl.load(vectors[:, None] + column, present[:, None] & (column < WIDTH), 0)


@triton.jit(do_not_specialize=["parts"])
def merge_latent(out, partials, masses, parts, latent, HEADS: tl.constexpr, OVERLAP: tl.constexpr):
    """Merge each token's partials into its output. The grid is tokens x tiles of heads."""
    await_inputs(OVERLAP)
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(latent.RANK))[None, :]
    inside = (head < latent.HEADS) & (column < latent.RANK)
    acc = tl.zeros(inside.shape, tl.float32)
    best, denom = tl.full([HEADS, 1], NO_SCORE, tl.float32), tl.zeros([HEADS, 1], tl.float32)
    for part in tl.range(parts, loop_unroll_factor=4):
        index = (token * parts + part) * latent.HEADS + head
        mass = tl.load(masses + index, head < latent.HEADS, 0)
        new_best = tl.maximum(best, mass)
        weight, fade = tl.exp2(mass - new_best), tl.exp2(best - new_best)
        acc = acc * fade + tl.load(partials + index * latent.RANK + column, inside, 0) * weight
        denom, best = denom * fade + weight, new_best
    out += (token * latent.HEADS + head) * (latent.RANK + latent.ROPE) + column
    tl.store(out, acc / denom, inside)
