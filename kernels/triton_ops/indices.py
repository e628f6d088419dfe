"""The two sources of indices: a sliding window, and the indexer's choice. `paging.py` has the form.

    scores     [tokens of a slice, context]: fp32, as integers of the same order
    positions  the same shape, for the candidates

Choosing k needs no sort. Fold a token's scores into 2k lanes, keeping each lane's best. A floor
that k lanes reach is reached by k scores or more, and by about 1.4k if they are in no order. Those
candidates are packed together, and the exact pivot is searched for among them alone.
"""

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.sparse import Columns
from sluice.kernels.triton_ops.latent_inputs import line_of, source
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.paging import Paging, context_of, place_of, share_of, slots_at
from sluice.kernels.triton_ops.sparse_tuning import SCORE_PROGRAMS, SCORE_TILE

LOWEST = tl.constexpr(-(2**31))  # below every score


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


@triton.jit(do_not_specialize=["first_token"])
def _index_scores(
    scores, queries, weights, keys, paging, first_token, WIDTH: tl.constexpr,
    CONTEXT: tl.constexpr, CHOSEN: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is tokens x parts of their contexts."""
    HEADS: tl.constexpr = weights.WIDTH
    await_inputs(OVERLAP)
    token = first_token + tl.program_id(0).to(tl.int64)
    table, count = context_of(paging, token)
    start, end = share_of(count, tl.program_id(1), tl.num_programs(1), KEYS)
    if count > CHOSEN and start < end:
        head = tl.arange(0, triton.next_power_of_2(HEADS if HEADS > 16 else 16))
        column = tl.arange(0, triton.next_power_of_2(WIDTH if WIDTH > 16 else 16))[None, :]
        offsets = (token * HEADS + head[:, None]) * WIDTH + column
        q = tl.trans(tl.load(queries + offsets, (head[:, None] < HEADS) & (column < WIDTH), 0))
        weight = tl.load(line_of(weights, token) + head, head < HEADS, 0).to(tl.float32)
        scores += tl.program_id(0).to(tl.int64) * CONTEXT
        for first in range(start, end, KEYS):
            position = first + tl.arange(0, KEYS)
            present = position < end
            line = place_of(paging, slots_at(paging, table, position, present), WIDTH)
            k = tl.load(keys + line[:, None] + column, present[:, None] & (column < WIDTH), 0)
            products = tl.maximum(tl.dot(k, q, input_precision="ieee"), 0)
            bits = tl.sum(products * weight[None, :], 1).to(tl.int32, bitcast=True)
            tl.store(scores + position, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), present)


@triton.jit(do_not_specialize=["first_token"])
def _choose(
    indices, scores, positions, paging, first_token,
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
        positions += tl.program_id(0).to(tl.int64) * CONTEXT
        lane = tl.arange(0, LANES)
        best = tl.full([LANES], LOWEST, tl.int32)
        for first in tl.range(0, count, LANES, loop_unroll_factor=4):
            best = tl.maximum(best, _load_scores(scores, first + lane, count))
        tl.store(positions + lane, best, lane < count)
        top = tl.max(best)
        floor = _pivot(positions, tl.minimum(count, LANES), LOWEST, top, CHOSEN, LANES)
        count = _pack(scores, positions, count, floor, LANES)
        pivot = _pivot(scores, count, floor, top, CHOSEN, LANES)

        ties = CHOSEN - _reaching(scores, count, pivot.to(tl.int64) + 1, LANES)
        for first in range(0, count, LANES):
            score = _load_scores(scores, first + lane, count)
            tied = ((score == pivot) & (first + lane < count)).to(tl.int32)
            kept = (score > pivot) | ((tied > 0) & (tl.cumsum(tied) <= ties))
            slot = slots_at(paging, table, tl.load(positions + first + lane, kept, 0), kept)
            tl.store(indices + tl.cumsum(kept.to(tl.int32)) - 1, slot, kept)
            indices += tl.sum(kept.to(tl.int32))
            ties -= tl.sum(tied)


@triton.jit
def _load_scores(scores, index, count):
    """Whole vectors are read, as a line's length is a multiple of theirs."""
    score = tl.load(scores + index, index < tl.cdiv(count, 16) * 16, LOWEST)
    return tl.where(index < count, score, LOWEST)


@triton.jit
def _reaching(scores, count, floor, LANES: tl.constexpr):
    """The floor is an int64 above LOWEST."""
    found, below = tl.zeros([LANES], tl.int32), (floor - 1).to(tl.int32)
    for first in range(0, count, LANES):
        found += (_load_scores(scores, first + tl.arange(0, LANES), count) > below).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _pivot(scores, count, floor, top, CHOSEN: tl.constexpr, LANES: tl.constexpr):
    """A value that at least CHOSEN scores reach and no more exceed, by bisection."""
    tl.debug_barrier()  # other threads wrote the scores
    low, high = tl.cast(floor, tl.int64), top.to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        found = _reaching(scores, count, middle, LANES)
        low = tl.where(found >= CHOSEN, middle, low)
        high = tl.where(found > CHOSEN, high, tl.where(found == CHOSEN, middle, middle - 1))
    return low.to(tl.int32)


@triton.jit
def _pack(scores, positions, count, floor, LANES: tl.constexpr):
    """Move the scores that reach the floor to the front, in order, and return how many they are."""
    lane, packed = tl.arange(0, LANES), 0
    coming = _load_scores(scores, lane, count)
    for first in range(0, count, LANES):
        score, coming = coming, _load_scores(scores, first + LANES + lane, count)
        kept = ((score >= floor) & (first + lane < count)).to(tl.int32)
        place = packed + tl.cumsum(kept) - 1
        tl.store(scores + place, score, kept > 0)
        tl.store(positions + place, first + lane, kept > 0)
        packed += tl.sum(kept)
    return packed


def choose(
    launch: Launcher,
    indices: Tensor,
    scratch: tuple[Tensor, Tensor],
    queries: Tensor,
    weights: Columns,
    keys: Pointer,
    paging: Paging,
    processors: int,
) -> None:
    """`scratch` is the scores and the positions. Their width must be a multiple of 16."""
    (tokens, chosen), (most, context) = indices.shape, scratch[0].shape
    width, lanes = queries.shape[1] // weights.width, max(triton.next_power_of_2(2 * chosen), 128)
    tile = SCORE_TILE
    for first in range(0, tokens, most):
        count = min(most, tokens - first)
        parts = min(
            max(SCORE_PROGRAMS * processors // count, 1), triton.cdiv(context, 4 * tile.keys)
        )
        launch(
            _index_scores, (count, parts), scratch[0], queries, source(weights), keys, paging,
            first, width, context, chosen, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        launch(
            _choose, (count,), indices, *scratch, paging, first, context, chosen, lanes,
            num_warps=min(max(lanes // 256, 1), 16),
        )  # fmt: skip
