"""Attention over the compressed KV, for prefill and decode alike. All heads share each key.

    queries   [tokens, heads, rank + rope], absorbed
    out       the same shape, perhaps the same memory: a head's first `rank` columns are written
    partials  [tokens, parts, heads, rank] in fp32: a result's weighted sum of values...
    masses    [tokens, parts, heads, 2]: ...its best score, and its sum of weights
    grid      (tokens x tiles of heads) x parts

A token attends to its indices, or with none to its whole context, with the arithmetic of
`attention/softmax.py`. Only its number of keys decides their segments. With one part, a program
folds them all. Where tokens are too few to fill the card, each segment is a part, and a second
kernel folds those. A launch takes the tokens from `first_token` on.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.triton_ops.attention.softmax import (
    NO_SCORE,
    add_weights,
    empty_result,
    fold,
    weigh,
)
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.mla.paging import context_of, place_of, slots_at


class LatentSizes(NamedTuple):
    """The compile-time sizes of latent attention."""

    HEADS: tl.constexpr
    RANK: tl.constexpr
    ROPE: tl.constexpr
    SCALE: tl.constexpr  # of scores, with the change to base 2
    INDICES: tl.constexpr  # for each token; 0 if there are none
    KEYS: tl.constexpr  # in a tile
    SHORTEST_SEGMENT: tl.constexpr
    MOST_SEGMENTS: tl.constexpr


@triton.jit
def _keys_of(token, indices, paging, latent):
    """Find a token's list of keys, their number, and the size of their segments."""
    listed, count = context_of(paging, token)
    if latent.INDICES:
        listed, count = indices + token * latent.INDICES, tl.minimum(count, latent.INDICES)
    size = tl.cdiv(count, latent.MOST_SEGMENTS * latent.KEYS) * latent.KEYS
    return listed, count, tl.maximum(size, latent.SHORTEST_SEGMENT)


@triton.jit
def work_of(first_token, indices, paging, latent, HEADS: tl.constexpr):
    """Find this program's token, first head, list of keys, range of that list and segment size."""
    TILES: tl.constexpr = (latent.HEADS + HEADS - 1) // HEADS
    token = (first_token + tl.program_id(0) // TILES).to(tl.int64)
    listed, count, size = _keys_of(token, indices, paging, latent)
    start = tl.program_id(1) * size
    end = tl.where(tl.num_programs(1) == 1, count, tl.minimum(start + size, count))
    return token, tl.program_id(0) % TILES * HEADS, listed, start, end, size


@triton.jit
def key_places(listed, key, present, paging, latent):
    if latent.INDICES:
        slot = tl.load(listed + key, present, 0)
    else:
        slot = slots_at(paging, listed, key, present)
    return place_of(paging, slot, latent.RANK + latent.ROPE)


@triton.jit
def partial_index(head, latent, HEADS: tl.constexpr):
    token = tl.program_id(0) // ((latent.HEADS + HEADS - 1) // HEADS)
    return (token * tl.num_programs(1) + tl.program_id(1)) * latent.HEADS + head


@triton.jit(do_not_specialize=["first_token"])
def latent_attention(
    out, partials, masses, queries, keys, indices, paging, first_token, latent,
    HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attend from some heads of a token to a part of its keys."""
    HEAD_DIM: tl.constexpr = latent.RANK + latent.ROPE
    await_inputs(OVERLAP)
    token, head, listed, start, end, size = work_of(first_token, indices, paging, latent, HEADS)
    head += tl.arange(0, HEADS)
    exists, place = head < latent.HEADS, (token * latent.HEADS + head) * HEAD_DIM
    q, q_rope = _load_vectors(queries + place, exists & (start < end), latent)
    folded = empty_result(HEADS, q.shape[1])
    acc, best, denom = folded
    for first in range(start, end, latent.KEYS):
        key = first + tl.arange(0, latent.KEYS)
        vectors = keys + key_places(listed, key, key < end, paging, latent)
        compressed, rope_key = _load_vectors(vectors, key < end, latent)
        scores = tl.dot(q_rope, tl.trans(rope_key), input_precision="ieee")
        scores = tl.dot(q, tl.trans(compressed), scores, input_precision="ieee")
        scores = tl.where(key[None, :] < end, scores, -float("inf"))
        weights, best, fade = weigh(scores, best, latent.SCALE)
        denom = add_weights(denom, fade, weights)
        acc = tl.dot(weights.to(q.dtype), compressed, acc * fade[:, None], input_precision="ieee")
        ends = ((first + latent.KEYS) % size == 0) | (first + latent.KEYS >= end)
        if ends:
            folded = fold(folded, (acc, best, denom))
        acc, denom = tl.where(ends, 0.0, acc), tl.where(ends, 0.0, denom)
        best = tl.where(ends, NO_SCORE, best)

    column = tl.arange(0, q.shape[1])[None, :]
    inside = exists[:, None] & (column < latent.RANK)
    if tl.num_programs(1) == 1:
        tl.store(out + place[:, None] + column, folded[0] * (1 / folded[2])[:, None], inside)
    elif start < end:
        index = partial_index(head, latent, HEADS)
        tl.store(partials + index[:, None] * latent.RANK + column, folded[0], inside)
        tl.store(masses + 2 * index, folded[1], exists)
        tl.store(masses + 2 * index + 1, folded[2], exists)


@triton.jit
def _load_vectors(vectors, present, latent):
    first = _load_columns(vectors, present, latent.RANK)
    return first, _load_columns(vectors + latent.RANK, present, latent.ROPE)


@triton.jit
def _load_columns(vectors, present, WIDTH: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(WIDTH if WIDTH > 16 else 16))[None, :]
    return tl.load(vectors[:, None] + column, present[:, None] & (column < WIDTH), 0)


@triton.jit(do_not_specialize=["parts"])
def merge_latent(
    out, partials, masses, indices, paging, parts, latent,
    HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Fold each token's partials into its output. The grid is tokens x tiles of heads."""
    await_inputs(OVERLAP)
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    column = tl.arange(0, triton.next_power_of_2(latent.RANK))[None, :]
    exists = head < latent.HEADS
    inside = exists[:, None] & (column < latent.RANK)
    _, count, size = _keys_of(token, indices, paging, latent)
    folded = empty_result(HEADS, column.shape[1])
    for part in tl.range(tl.cdiv(count, size), loop_unroll_factor=4):
        index = (token * parts + part) * latent.HEADS + head
        acc = tl.load(partials + index[:, None] * latent.RANK + column, inside, 0)
        mass = masses + 2 * index
        folded = fold(folded, (acc, tl.load(mass, exists, 0), tl.load(mass + 1, exists, 1)))
    out += (token * latent.HEADS + head)[:, None] * (latent.RANK + latent.ROPE) + column
    tl.store(out, folded[0] * (1 / folded[2])[:, None], inside)
