"""`deterministic_prefill` for Hopper, in Gluon, on the schedule of `hopper_prefill.py`.

The folded result takes as many registers as a segment's own, so tiles of keys are half as long.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.deterministic_loop import fold, normalized, weigh
from sluice.kernels.triton_ops.attention.hopper_tiles import (
    HALF,
    as_operand,
    copy_tiles,
    count_rounds,
    find_tile,
    query_offsets,
    score_keys,
)
from sluice.kernels.triton_ops.attention.inner_loop import NO_SCORE
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, give_back, make_ring, take
from sluice.kernels.triton_ops.launch import await_inputs

DEPTH = gl.constexpr(4)  # buffers in the rings of keys and values
DENOMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))


@gluon.jit
def hopper_deterministic(
    out, queries, keys, values, rows, blocks, counts, tiles, geometry,
    QUERIES: gl.constexpr, KEYS: gl.constexpr, SEGMENT: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gl.static_assert(QUERIES == 2 * HALF)
    TYPE: gl.constexpr = queries.dtype.element_ty
    low = make_ring(TYPE, 2, HALF, geometry.WIDTH)
    high = make_ring(TYPE, 2, HALF, geometry.WIDTH)
    key_ring = make_ring(TYPE, DEPTH, KEYS, geometry.WIDTH, READERS=2)
    value_ring = make_ring(TYPE, DEPTH, KEYS, geometry.WIDTH, READERS=2)
    ones = gl.allocate_shared_memory(TYPE, [8, KEYS], gl.NVMMASharedLayout(128, 16))
    ones.store(gl.full([8, KEYS], 1, TYPE, COPY_LAYOUT))
    hopper.fence_async_shared()
    work, sources = (rows, counts, tiles), (queries, keys, values, blocks)
    rings = key_ring, value_ring, ones
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_compute, (out, work, low, rings, geometry, gl.to_tensor(0), SEGMENT)),
            (_compute, (out, work, high, rings, geometry, gl.to_tensor(HALF), SEGMENT)),
            (copy_tiles, (sources, work, low, high, key_ring, value_ring, geometry)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit
def _compute(out, work, query_ring, rings, geometry, first_lane, SEGMENT: gl.constexpr):
    KEYS: gl.constexpr = rings[0][0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, geometry.WIDTH, 16])
    tile_turn, turn = 0, 0
    for round in range(count_rounds(work, geometry)):
        head, _row, first_token, first, count = find_tile(work, round, geometry)
        if count > 0:
            lane = first_lane + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
            last_seen = first + lane // geometry.GROUP
            q = take(query_ring, tile_turn)
            scores = hopper.warpgroup_mma_wait(0, [score_keys(q, rings[0], turn, SCORES)])
            give_back(rings[0], turn)
            best = gl.full([HALF], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
            acc = gl.zeros([HALF, geometry.WIDTH], gl.float32, ACC)
            denoms = gl.zeros([HALF, 8], gl.float32, DENOMS)
            folded = _result(acc, best, denoms)
            weights, best, _ = weigh(_mask(scores, last_seen), best, geometry)
            weights = as_operand(weights, q.dtype, ACC)
            denoms = hopper.warpgroup_mma_wait(0, [_add_up(weights, rings[2], denoms)])
            take(rings[1], turn)
            state = acc, denoms, weights, best, folded
            seen_by_all = gl.maximum(first // KEYS, 1) * KEYS
            for start in range(KEYS, seen_by_all, KEYS):
                turn += 1
                begins = start % SEGMENT == 0
                state = _attend(state, q, rings, turn, None, begins, geometry)
            for start in range(seen_by_all, first + count, KEYS):
                turn += 1
                begins = start % SEGMENT == 0
                state = _attend(state, q, rings, turn, last_seen - start, begins, geometry)
            give_back(query_ring, tile_turn)
            mixing = _mix(state, rings[1], turn)
            acc, _weights = hopper.warpgroup_mma_wait(0, [mixing, state[2]])
            give_back(rings[1], turn)
            tile_turn, turn = tile_turn + 1, turn + 1

            acc = normalized(fold(state[4], _result(acc, state[3], state[1])))
            offset, present = query_offsets(head, first_token, count, first_lane, geometry)
            column = gl.arange(0, geometry.WIDTH, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
            result = gl.convert_layout(acc.to(q.dtype), COPY_LAYOUT)
            gl.store(out + offset[:, None] + column, result, present[:, None])


@gluon.jit
def _attend(state, q, rings, turn, last_seen, begins, geometry):
    """Score this turn's keys, which may begin a segment, and accumulate the last turn's values."""
    _, denoms, earlier, best, folded = state
    ACC: gl.constexpr = state[0].type.layout
    SCORES: gl.constexpr = best.type.layout.parent
    scores = score_keys(q, rings[0], turn, SCORES)
    mixing = _mix(state, rings[1], turn - 1)
    scores = hopper.warpgroup_mma_wait(1, [scores])
    give_back(rings[0], turn)
    if last_seen is not None:
        scores = _mask(scores, last_seen)
    weights, new_best, fade = weigh(scores, gl.where(begins, NO_SCORE, best), geometry)
    weights, fade = as_operand(weights, q.dtype, ACC), gl.where(begins, 0.0, fade)
    faded = denoms * gl.convert_layout(fade, gl.SliceLayout(1, DENOMS))[:, None]
    adding = _add_up(weights, rings[2], faded)
    take(rings[1], turn)
    acc, new_denoms, _ = hopper.warpgroup_mma_wait(0, [mixing, adding, earlier])
    give_back(rings[1], turn - 1)
    if begins:
        folded = fold(folded, _result(acc, best, denoms))
    acc *= gl.convert_layout(fade, gl.SliceLayout(1, ACC))[:, None]
    return acc, new_denoms, weights, new_best, folded


@gluon.jit
def _mix(state, value_ring, turn):
    values = value_ring[0].index(turn % DEPTH)
    return hopper.warpgroup_mma(state[2], values, state[0], is_async=True)


@gluon.jit
def _add_up(weights, ones, denoms):
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, DENOMS, 2))
    return hopper.warpgroup_mma(weights, ones.permute([1, 0]), denoms, is_async=True)


@gluon.jit
def _mask(scores, last_seen):
    key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))


@gluon.jit
def _result(acc, best, denoms):
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return acc, gl.convert_layout(best, BY_QUERY), gl.convert_layout(gl.max(denoms, 1), BY_QUERY)
