"""`prefill_attention` for Hopper, in Gluon, after FlashAttention 3's schedule.

A program stays on its processor and takes many tiles. One group of warps only copies queries, keys
and values into shared memory. Two more take half of a tile's queries each, and work out the softmax
of one tile of keys while the tensor cores still multiply the values of the one before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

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

DEPTH = gl.constexpr(2)  # buffers in a ring


@gluon.jit
def hopper_attention(
    out, queries, keys, values, rows, blocks, counts, tiles, geometry,
    QUERIES: gl.constexpr, KEYS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gl.static_assert(QUERIES == 2 * HALF)
    TYPE: gl.constexpr = queries.dtype.element_ty
    low = make_ring(TYPE, DEPTH, HALF, geometry.WIDTH)
    high = make_ring(TYPE, DEPTH, HALF, geometry.WIDTH)
    key_ring = make_ring(TYPE, DEPTH, KEYS, geometry.WIDTH, READERS=2)
    value_ring = make_ring(TYPE, DEPTH, KEYS, geometry.WIDTH, READERS=2)
    work, sources = (rows, counts, tiles), (queries, keys, values, blocks)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_compute, (out, work, low, key_ring, value_ring, geometry, gl.to_tensor(0))),
            (_compute, (out, work, high, key_ring, value_ring, geometry, gl.to_tensor(HALF))),
            (copy_tiles, (sources, work, low, high, key_ring, value_ring, geometry)),
        ],
        [4, 4],
        [224, 56],
    )


@gluon.jit
def _compute(out, work, query_ring, key_ring, value_ring, geometry, first_lane):
    KEYS: gl.constexpr = key_ring[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, geometry.WIDTH, 16])
    rings = key_ring, value_ring
    tile_turn, turn = 0, 0
    for round in range(count_rounds(work, geometry)):
        head, _row, first_token, first, count = find_tile(work, round, geometry)
        if count > 0:
            lane = first_lane + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
            last_seen = first + lane // geometry.GROUP
            q = take(query_ring, tile_turn)
            scores = hopper.warpgroup_mma_wait(0, [score_keys(q, key_ring, turn, SCORES)])
            give_back(key_ring, turn)
            best = gl.full([HALF], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
            weights, best, denom, _ = _weigh(
                scores, best, gl.zeros_like(best), last_seen, geometry, True
            )
            take(value_ring, turn)
            acc = gl.zeros([HALF, geometry.WIDTH], gl.float32, ACC)
            state = acc, as_operand(weights, q.dtype, ACC), best, denom
            seen_by_all = gl.maximum(first // KEYS, 1) * KEYS
            for _start in range(KEYS, seen_by_all, KEYS):
                turn += 1
                state = _attend(state, q, rings, turn, last_seen, geometry, False)
            for start in range(seen_by_all, first + count, KEYS):
                turn += 1
                state = _attend(state, q, rings, turn, last_seen - start, geometry, True)
            give_back(query_ring, tile_turn)
            acc = hopper.warpgroup_mma(state[1], take(value_ring, turn), state[0])
            give_back(value_ring, turn)
            tile_turn, turn = tile_turn + 1, turn + 1

            acc *= gl.convert_layout(1 / state[3], gl.SliceLayout(1, ACC))[:, None]
            offset, present = query_offsets(head, first_token, count, first_lane, geometry)
            column = gl.arange(0, geometry.WIDTH, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
            result = gl.convert_layout(acc.to(q.dtype), COPY_LAYOUT)
            gl.store(out + offset[:, None] + column, result, present[:, None])


@gluon.jit
def _attend(state, q, rings, turn, last_seen, geometry, MASKED: gl.constexpr):
    """Score this turn's keys, and accumulate the values of the turn before."""
    acc, earlier, best, denom = state
    ACC: gl.constexpr = acc.type.layout
    SCORES: gl.constexpr = best.type.layout.parent
    scores = score_keys(q, rings[0], turn, SCORES)
    v = rings[1][0].index((turn - 1) % DEPTH)
    mixing = hopper.warpgroup_mma(earlier, v, acc, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, [scores])
    give_back(rings[0], turn)
    weights, best, denom, fade = _weigh(scores, best, denom, last_seen, geometry, MASKED)
    # These two waits keep the assembler from moving the third above the softmax.
    weights, denom = hopper.warpgroup_mma_wait(1, [weights, denom])
    take(rings[1], turn)
    acc, _ = hopper.warpgroup_mma_wait(0, [mixing, earlier])
    give_back(rings[1], turn - 1)
    acc *= gl.convert_layout(fade, gl.SliceLayout(1, ACC))[:, None]
    return acc, as_operand(weights, q.dtype, ACC), best, denom


@gluon.jit
def _weigh(scores, best, denom, last_seen, geometry, MASKED: gl.constexpr):
    if MASKED:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * geometry.SCALE)
    weights = gl.exp2(scores * geometry.SCALE - new_best[:, None])
    fade = gl.exp2(best - new_best)
    return weights, new_best, denom * fade + gl.sum(weights, 1), fade
