"""`prefill_attention` for Hopper, in Gluon, after FlashAttention 3's schedule.

A program stays on its processor and takes many tiles. One group of warps only copies queries, keys
and values into shared memory. Two more take half of a tile's queries each, and work out the softmax
of one tile of keys while the tensor cores still multiply the values of the one before. Under
heads of 512 they take the same queries, and half of the values' columns each.

The folded values of earlier segments are needed only as a segment ends, so they wait in a stash and
take no registers: in shared memory, or for wide heads in `stashes` [programs * queries, width].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.hopper_tiles import (
    HALF,
    OPERAND_LAYOUT,
    WIDEST,
    copy_tiles,
    count_rounds,
    find_tile,
    query_offsets,
)
from sluice.kernels.triton_ops.attention.inner_loop import hide_unseen, window_start
from sluice.kernels.triton_ops.attention.softmax import (
    NO_SCORE,
    add_weights,
    fold_masses,
    fold_values,
    normalizer,
    weigh,
    weigh_against,
)
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, give_back, make_ring, take
from sluice.kernels.triton_ops.launch import await_inputs

STASH_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # has no bank conflicts
TURN_BARRIER = gl.constexpr(14)  # and the next. Triton takes its own from the lowest


@gluon.jit
def hopper_attention(
    out, queries, keys, values, kv_scales, sinks, rows, blocks, counts, tiles, stashes, geometry,
    QUERIES: gl.constexpr, DEPTH: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    TYPE: gl.constexpr = queries.dtype.element_ty
    WIDTH: gl.constexpr = geometry.WIDTH
    COLUMNS: gl.constexpr = min(WIDTH, WIDEST)
    gl.static_assert(QUERIES * WIDTH == 2 * HALF * COLUMNS and kv_scales is None)
    query_rings = _for_both(TYPE, 1, HALF, WIDTH, COLUMNS < WIDTH)
    key_ring = make_ring(TYPE, DEPTH, geometry.KEYS, WIDTH, READERS=2)
    value_rings = _for_both(TYPE, DEPTH, geometry.KEYS, COLUMNS, COLUMNS == WIDTH)
    if stashes is None:
        first_stash = gl.allocate_shared_memory(gl.float32, [HALF, COLUMNS], STASH_LAYOUT)
        second_stash = gl.allocate_shared_memory(gl.float32, [HALF, COLUMNS], STASH_LAYOUT)
    else:
        first_stash = stashes + gl.program_id(0) * (QUERIES * WIDTH)
        second_stash = first_stash + HALF * COLUMNS
    first = query_rings[0], (key_ring, value_rings[0]), first_stash
    second = query_rings[-1], (key_ring, value_rings[-1]), second_stash
    work, sources = (rows, counts, tiles), (queries, keys, values, blocks)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_compute, (out, work, first, sinks, geometry, 0)),
            (_compute, (out, work, second, sinks, geometry, 1)),
            (copy_tiles, (sources, work, query_rings, key_ring, value_rings, geometry)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit
def _for_both(
    TYPE: gl.constexpr, DEPTH: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    COMMON: gl.constexpr,
):  # fmt: skip
    """Make a ring that both computing groups read, or one for each."""
    if COMMON:
        return (make_ring(TYPE, DEPTH, HEIGHT, WIDTH, READERS=2),)
    else:
        return make_ring(TYPE, DEPTH, HEIGHT, WIDTH), make_ring(TYPE, DEPTH, HEIGHT, WIDTH)


@gluon.jit
def _compute(out, work, buffers, sinks, geometry, SIDE: gl.constexpr):
    query_ring, rings, stash = buffers
    KEYS: gl.constexpr = geometry.KEYS
    COLUMNS: gl.constexpr = rings[1][0].shape[2]
    FIRST_LANE: gl.constexpr = SIDE * HALF if COLUMNS == geometry.WIDTH else 0
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    HOLD: gl.constexpr = COLUMNS < WIDEST  # if there are registers for the queries
    if SIDE == 1:
        _end_turn(SIDE)
    tile_turn, turn = 0, 0
    for round in range(count_rounds(work, geometry)):
        head, _row, first_token, first, count = find_tile(work, round, geometry)
        if count > 0:
            lane = FIRST_LANE + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
            position = first + lane // geometry.GROUP
            begin = window_start(first, geometry) // KEYS * KEYS
            q = take(query_ring, tile_turn)
            if HOLD:  # which spares a seventh of the reads of shared memory
                q = q.load(gl.DotOperandLayout(0, SCORES, 2))
                give_back(query_ring, tile_turn)
            scores = hopper.warpgroup_mma_wait(0, [_score(q, rings[0], turn, SCORES)])
            give_back(rings[0], turn)
            none = gl.full([HALF], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
            scores, zero = _mask(scores, position - begin, geometry), gl.zeros_like(none)
            weights, best, fade = weigh(scores, none, geometry.SCALE)
            denom = add_weights(zero, fade, weights)
            take(rings[1], turn)
            acc = gl.zeros([HALF, COLUMNS], gl.float32, ACC)
            state = acc, _packed(weights, q.dtype), best, denom, none, zero
            seen_by_all = begin + KEYS
            if not geometry.WINDOW:
                seen_by_all = gl.maximum(first // KEYS, 1) * KEYS
                for start in range(KEYS, seen_by_all, KEYS):
                    turn += 1
                    at = turn, start, begin
                    state = _attend(state, q, rings, stash, at, None, geometry, SIDE)
            for start in range(seen_by_all, first + count, KEYS):
                turn += 1
                at = turn, start, begin
                state = _attend(state, q, rings, stash, at, position - start, geometry, SIDE)
            if not HOLD:
                give_back(query_ring, tile_turn)
            acc = hopper.warpgroup_mma(
                _as_operand(state[1], q.dtype, ACC), take(rings[1], turn), state[0]
            )
            give_back(rings[1], turn)
            tile_turn, turn = tile_turn + 1, turn + 1

            is_stashed = (first + count - 1) // geometry.SEGMENT > begin // geometry.SEGMENT
            acc, best, denom = _fold(acc, state, stash, is_stashed)
            query_head = head * geometry.GROUP + lane % geometry.GROUP
            acc *= _by_query(normalizer(best, denom, sinks, query_head, None), acc)[:, None]
            offset, present = query_offsets(head, first_token, count, FIRST_LANE, geometry)
            offset += SIDE * COLUMNS % geometry.WIDTH
            column = gl.arange(0, COLUMNS, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
            result = _for_copying(acc.to(q.dtype), stash)
            gl.store(out + offset[:, None] + column, result, present[:, None])
    if SIDE == 0:
        _await_turn(SIDE)


@gluon.jit
def _attend(state, q, rings, stash, at, position, geometry, SIDE: gl.constexpr):
    """Score this turn's keys, which may begin a segment, and accumulate the last turn's values.

    The state is (acc, the last turn's weights, best, denom, and the stash's best and denom).
    """
    acc, earlier, best, denom, stashed_best, stashed_denom = state
    turn, start, begin = at
    begins = start % geometry.SEGMENT == 0
    ACC: gl.constexpr = acc.type.layout
    SCORES: gl.constexpr = best.type.layout.parent
    earlier = _as_operand(earlier, q.dtype, ACC)
    _await_turn(SIDE)
    scores = _score(q, rings[0], turn, SCORES)
    mixing = hopper.warpgroup_mma(
        earlier, rings[1][0].index((turn - 1) % rings[1][0].shape[0]), acc, is_async=True
    )
    _end_turn(SIDE)
    scores = hopper.warpgroup_mma_wait(1, [scores])
    give_back(rings[0], turn)
    if position is not None:
        scores = _mask(scores, position, geometry)
    best, denom = gl.where(begins, NO_SCORE, best), gl.where(begins, 0.0, denom)
    new_best = _in_step(gl.maximum(best, _highest(scores) * geometry.SCALE))
    weights, best, fade = weigh_against(scores, best, new_best, geometry.SCALE)
    denom = add_weights(denom, fade, weights)
    # These two waits keep the assembler from moving the third above the softmax.
    weights, denom = hopper.warpgroup_mma_wait(1, [weights, denom])
    take(rings[1], turn)
    acc, _ = hopper.warpgroup_mma_wait(0, [mixing, earlier])
    give_back(rings[1], turn - 1)
    weights = _packed(weights, q.dtype)
    if begins:
        is_stashed = start - begin > geometry.SEGMENT
        acc, stashed_best, stashed_denom = _fold(acc, state, stash, is_stashed)
        if _is_shared(stash):
            stash.store(acc)
        else:
            gl.store(_places(stash, acc), acc)
    acc *= _by_query(gl.where(begins, 0.0, fade), acc)[:, None]
    return acc, weights, best, denom, stashed_best, stashed_denom


@gluon.jit
def _highest(scores):
    """Find each query's highest score, in several short chains of comparisons, not one long one."""
    fewer = gl.max(scores.reshape([HALF, scores.shape[1] // 16, 16]), 1)
    return gl.convert_layout(gl.max(fewer, 1), gl.SliceLayout(1, scores.type.layout), True)


@gluon.jit
def _in_step(best):
    """Pass a thread's two bests through, so that the assembler works them out side by side."""
    return gl.inline_asm_elementwise(
        "{ .reg .f32 t; max.f32 t, $2, $3; min.f32 $0, $2, t; min.f32 $1, $3, t; }",
        "=&r,=&r,r,r", [best], gl.float32, True, 2,
    )  # fmt: skip


@gluon.jit
def _fold(acc, state, stash, is_stashed):
    """Fold the stash with a segment's result."""
    best, denom, left, right = fold_masses(state[4], state[5], state[2], state[3])
    if is_stashed:
        stashed = stash.load(acc.type.layout) if _is_shared(stash) else gl.load(_places(stash, acc))
        acc = fold_values(stashed, _by_query(left, acc), acc, _by_query(right, acc))
    return acc, best, denom


@gluon.constexpr_function
def _is_shared(stash):
    return isinstance(stash, gl.shared_memory_descriptor)


@gluon.jit
def _places(stash, acc):
    """Give each value a place that its thread alone uses, with a warp's places side by side."""
    query = gl.arange(0, HALF, gl.SliceLayout(1, acc.type.layout))[:, None]
    column = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    return (
        stash
        + query * 8
        + gl.max_contiguous(gl.multiple_of(column // 8 * (8 * HALF) + column % 8, [1, 8]), [1, 8])
    )


@gluon.jit
def _for_copying(result, stash):
    """Lay a result out for wide stores, through the stash if that has taken all shared memory."""
    if _is_shared(stash):
        buffer = stash._reinterpret(result.dtype, result.shape, OPERAND_LAYOUT)
        gl.thread_barrier()
        buffer.store(result)
        gl.thread_barrier()
        return buffer.load(COPY_LAYOUT)
    else:
        return gl.convert_layout(result, COPY_LAYOUT)


@gluon.jit
def _score(q, key_ring, turn, SCORES: gl.constexpr):
    k = take(key_ring, turn).permute([1, 0])
    unset = gl.full([HALF, k.shape[1]], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, k, unset, use_acc=False, is_async=True)


@gluon.jit
def _mask(scores, position, geometry):
    """Hide the keys that queries cannot see. Their positions count from the tile's first key."""
    key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    own = key & 6  # all that differs between threads. Without it, each register's key is a constant
    return hide_unseen(scores, key ^ own, position[:, None] - own, geometry)


@gluon.jit
def _packed(weights, TYPE: gl.constexpr):
    """Narrow weights into pairs. A loop would carry them one to a register, and repack them."""
    CVT: gl.constexpr = "cvt.rn.bf16x2.f32" if TYPE.is_bf16() else "cvt.rn.f16x2.f32"
    pairs = weights.reshape([HALF, weights.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise(CVT + " $0, $2, $1;", "=r,r,r", pairs, gl.int32, False, 1)


@gluon.jit
def _as_operand(packed, TYPE: gl.constexpr, ACC: gl.constexpr):
    twice = gl.join(packed, packed).reshape([HALF, 2 * packed.shape[1]])
    bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], gl.int16, True, 2)
    weights = bits.to(TYPE, bitcast=True)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, ACC, 2), assert_trivial=True)


@gluon.jit
def _by_query(x, acc):
    return gl.convert_layout(x, gl.SliceLayout(1, acc.type.layout))


@gluon.jit
def _await_turn(SIDE: gl.constexpr):
    """Wait until the other group has started its products, so that its softmax overlaps ours."""
    barrier = gl.to_tensor(TURN_BARRIER + SIDE)
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [barrier], gl.int32, False, 1)


@gluon.jit
def _end_turn(SIDE: gl.constexpr):
    barrier = gl.to_tensor(TURN_BARRIER + 1 - SIDE)
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [barrier], gl.int32, False, 1)
