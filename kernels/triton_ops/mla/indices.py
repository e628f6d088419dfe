"""Listing the keys that each token attends to: a sliding window, or the indexer's top k.

    scores      [tokens of a slice, context]: fp32, as integers of the same order
    candidates  the same shape: positions

`paging.py` has the form of the list.

Choosing k needs no sort. Fold a token's scores into 2k lanes, keeping each lane's best. A floor
that k lanes reach is reached by k scores or more, and by about 1.4k if they are in no order. Those
candidates are packed together, and the exact pivot is searched for among them alone.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Columns
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.mla.inputs import input_slice, token_start
from sluice.kernels.triton_ops.mla.paging import Paging, context_of, place_of, share_of, slots_at
from sluice.kernels.triton_ops.mla.tuning import Tile

LOWEST = tl.constexpr(-(2**31))  # below every score
LANES_A_WARP = 512


@triton.jit
def _store_range(out, paging, table, start, end):
    for first in range(start, end, 1024):
        position = first + tl.arange(0, 1024)
        slot = slots_at(paging, table, position, position < end)
        tl.store(out + position - start, slot, position < end)


@triton.jit
def _window(indices, paging, SIZE: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    table, count = context_of(paging, token)
    _store_range(indices + token * SIZE, paging, table, tl.maximum(count - SIZE, 0), count)


def window(launch: Launcher, indices: Tensor, paging: Paging) -> None:
    launch(_window, (indices.shape[0],), indices, paging, indices.shape[1])


@triton.jit(do_not_specialize=["first_token", "last_token"])
def _index_scores(
    scores, queries, weights, keys, paging, first_token, last_token, WIDTH: tl.constexpr,
    CONTEXT: tl.constexpr, CHOSEN: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Score each token's context with the indexer. Tokens of one row share a pass over its keys.

    The grid is tiles of tokens x parts of their contexts.
    """
    HEADS: tl.constexpr = triton.next_power_of_2(weights.WIDTH if weights.WIDTH > 16 else 16)
    tile = first_token + tl.program_id(0).to(tl.int64) * TOKENS
    token, lane = tile + tl.arange(0, TOKENS), tl.arange(0, TOKENS * HEADS)
    owner, head = tl.minimum(tile + lane // HEADS, last_token), lane % HEADS
    column = tl.arange(0, triton.next_power_of_2(WIDTH if WIDTH > 16 else 16))[None, :]
    await_inputs(OVERLAP)
    queries += (owner * weights.WIDTH + head)[:, None] * WIDTH + column
    q = tl.trans(tl.load(queries, (head[:, None] < weights.WIDTH) & (column < WIDTH), 0))
    weight = tl.load(token_start(weights, owner) + head, head < weights.WIDTH, 0).to(tl.float32)
    rows = tl.load(paging.token_rows + token, token <= last_token, -1)
    scores += (token - first_token)[None, :] * CONTEXT

    last = tl.minimum(tile + TOKENS - 1, last_token)
    while last >= tile:
        together = rows == tl.load(paging.token_rows + last)
        table, count = context_of(paging, last)
        start, end = share_of(count * (count > CHOSEN), tl.program_id(1), tl.num_programs(1), KEYS)
        for first in range(start, end, KEYS):
            position = first + tl.arange(0, KEYS)
            present = position < end
            offset = place_of(paging, slots_at(paging, table, position, present), WIDTH)
            k = tl.load(keys + offset[:, None] + column, present[:, None] & (column < WIDTH), 0)
            products = tl.maximum(tl.dot(k, q, input_precision="ieee"), 0) * weight[None, :]
            bits = tl.sum(products.reshape([KEYS, TOKENS, HEADS]), 2).to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            tl.store(scores + position[:, None], ordered, present[:, None] & together[None, :])
        last -= tl.sum(together.to(tl.int64))


@triton.jit(do_not_specialize=["first_token"])
def _choose(
    indices, scores, candidates, paging, first_token,
    CONTEXT: tl.constexpr, CHOSEN: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = first_token + tl.program_id(0).to(tl.int64)
    table, count = context_of(paging, token)
    indices += token * CHOSEN
    if count <= CHOSEN:
        _store_range(indices, paging, table, 0, count)
    else:
        scores += tl.program_id(0).to(tl.int64) * CONTEXT
        candidates += tl.program_id(0).to(tl.int64) * CONTEXT
        lane = tl.arange(0, LANES)
        best = tl.full([LANES], LOWEST, tl.int32)
        for first in tl.range(0, count, LANES, loop_unroll_factor=4):
            best = tl.maximum(best, _load_scores(scores, first + lane, count))
        top = tl.max(best)
        floor = tl.min(tl.where(lane < count, best, top))
        floor = _pivot((best, scores, candidates, 0), floor, top, CHOSEN, CHOSEN // 8)
        count = _pack(scores, candidates, count, floor, LANES)
        tl.debug_barrier()
        pool = _candidates(scores, candidates, lane, count)[0], scores, candidates, count
        pivot = _pivot(pool, floor, top, CHOSEN, 0)

        ties = CHOSEN - _exceeding(pool, pivot)
        for first in range(0, count, LANES):
            score, position = _candidates(scores, candidates, first + lane, count)
            tied = (score == pivot).to(tl.int32)
            kept = (score > pivot) | ((tied > 0) & (tl.cumsum(tied) <= ties))
            slot = slots_at(paging, table, position, kept)
            tl.store(indices + tl.cumsum(kept.to(tl.int32)) - 1, slot, kept)
            indices += tl.sum(kept.to(tl.int32))
            ties -= tl.sum(tied)


@triton.jit
def _load_scores(scores, position, count):
    """Load scores in whole vectors, which is safe as CONTEXT is a multiple of 16."""
    score = tl.load(scores + position, position < tl.cdiv(count, 16) * 16, LOWEST)
    return tl.where(position < count, score, LOWEST)


@triton.jit
def _pack(scores, candidates, count, floor, LANES: tl.constexpr):
    """List the positions whose scores reach the floor, in order, and return how many they are."""
    lane, packed = tl.arange(0, LANES), 0
    coming = _load_scores(scores, lane, count)
    for first in range(0, count, LANES):
        kept = (coming >= floor).to(tl.int32)
        coming = _load_scores(scores, first + LANES + lane, count)
        rank = tl.cumsum(kept) * kept
        tl.store(candidates + packed + rank - 1, first + lane, rank > 0)
        packed += tl.sum(kept)
    return packed


@triton.jit
def _candidates(scores, candidates, index, count):
    position = tl.load(candidates + index, index < count, 0)
    return tl.load(scores + position, index < count, LOWEST), position


@triton.jit
def _exceeding(pool, value):
    """Count the candidates whose scores exceed a value.

    A pool is (its first scores, in registers; all scores; its candidates; how many they are).
    """
    LANES: tl.constexpr = pool[0].shape[0]
    found = (pool[0] > value).to(tl.int32)
    for first in range(LANES, pool[3], LANES):
        score, _ = _candidates(pool[1], pool[2], first + tl.arange(0, LANES), pool[3])
        found += (score > value).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _pivot(pool, floor, top, CHOSEN: tl.constexpr, SLACK: tl.constexpr):
    """Bisect for a value that CHOSEN scores reach, and at most SLACK more than that exceed."""
    low, high = floor.to(tl.int64), top.to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        spare = _exceeding(pool, (middle - 1).to(tl.int32)) - CHOSEN
        low = tl.where(spare >= 0, middle, low)
        high = tl.where(spare > SLACK, high, tl.where(spare >= 0, middle, middle - 1))
    return low.to(tl.int32)


def choose(
    launch: Launcher,
    indices: Tensor,
    scratch: tuple[Tensor, Tensor],
    queries: Tensor,
    weights: Columns,
    keys: Pointer,
    paging: Paging,
    tile: Tile,
    programs: int,
) -> None:
    """Fill `indices` with the slots of each token's best-scored keys.

    `scratch` is the scores and the candidates. Their width must be a multiple of 16.
    """
    (tokens, chosen), (most, context) = indices.shape, scratch[0].shape
    width, lanes = queries.shape[1] // weights.width, max(triton.next_power_of_2(2 * chosen), 128)
    for first in range(0, tokens, most):
        count = min(most, tokens - first)
        tiles = triton.cdiv(count, tile.queries)
        parts = min(max(programs // tiles, 1), triton.cdiv(context, 4 * tile.keys))
        launch(
            _index_scores, (tiles, parts), scratch[0], queries, input_slice(weights), keys, paging,
            first, first + count - 1, width, context, chosen, tile.queries, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        launch(
            _choose, (count,), indices, *scratch, paging, first, context, chosen, lanes,
            num_warps=min(max(lanes // LANES_A_WARP, 1), 16),
        )  # fmt: skip
