"""`latent_attention` for Hopper, in Gluon, for a rank of 512.

The results of 64 heads are too many for the registers of one group of warps, so two groups hold
half of the columns each. The first also scores the keys, and hands its softmax weights to the
second through shared memory. A third group only gathers keys, a tile ahead.

A key or a query is kept in three pieces: its rope part, and the left and right halves.
The folded values of earlier segments wait in the program's place among `partials`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sluice.kernels.triton_ops.attention.softmax import (
    NO_SCORE,
    add_weights,
    fold_masses,
    fold_values,
    weigh,
)
from sluice.kernels.triton_ops.hopper_rings import (
    COPY_LAYOUT,
    fill,
    give_back,
    make_ring,
    reserve,
    take,
)
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.mla.attention import key_places, partial_index, work_of

SIDE = gl.constexpr(64)  # heads, and keys, in a tile
HALF = gl.constexpr(256)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@gluon.jit(do_not_specialize=["first_token"])
def hopper_latent(
    out, partials, masses, queries, keys, indices, paging, first_token, latent,
    HEADS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gl.static_assert(HEADS == SIDE and latent.KEYS == SIDE and latent.RANK == 2 * HALF)
    TYPE: gl.constexpr = queries.dtype.element_ty
    query_rings, key_rings = _pieces(TYPE, 1, latent), _pieces(TYPE, 2, latent)
    factors = gl.allocate_shared_memory(
        gl.float32, [3, SIDE], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    handover, results = (make_ring(TYPE, 1, SIDE, SIDE, 1, 1), factors), (out, partials)
    await_inputs(OVERLAP)
    work = work_of(first_token, indices, paging, latent, SIDE)
    gl.warp_specialize(
        [
            (_score, (results, work, masses, query_rings, key_rings, handover, latent)),
            (_mix, (results, work, key_rings[2], handover, latent)),
            (_fetch, (queries, work, keys, query_rings, key_rings, paging, latent)),
        ],
        [4, 4],
        [192, 72],
    )


@gluon.jit
def _pieces(TYPE: gl.constexpr, DEPTH: gl.constexpr, latent):
    rope = make_ring(TYPE, DEPTH, SIDE, latent.ROPE)
    return rope, make_ring(TYPE, DEPTH, SIDE, HALF), make_ring(TYPE, DEPTH, SIDE, HALF)


@gluon.jit
def _fill_pieces(rings, turn, vectors, present):
    fill(rings[0], turn, vectors + 2 * HALF, present)
    fill(rings[1], turn, vectors, present)
    fill(rings[2], turn, vectors + HALF, present)


@gluon.jit
def _fetch(queries, work, keys, query_rings, key_rings, paging, latent):
    token, first_head, listed, start, end, _size = work
    lane = gl.arange(0, SIDE, gl.SliceLayout(1, COPY_LAYOUT))
    if start < end:
        head = first_head + lane
        vectors = queries + (token * latent.HEADS + head) * (latent.RANK + latent.ROPE)
        _fill_pieces(query_rings, gl.to_tensor(0), vectors, head < latent.HEADS)
    for turn in range(gl.cdiv(end - start, SIDE)):
        key = start + turn * SIDE + lane
        vectors = keys + key_places(listed, key, key < end, paging, latent)
        _fill_pieces(key_rings, turn, vectors, key < end)


@gluon.jit
def _score(results, work, masses, query_rings, key_rings, handover, latent):
    _token, first_head, _listed, start, end, size = work
    none = gl.full([SIDE], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
    folded_best, folded_denom = none, gl.zeros_like(none)
    lane = gl.arange(0, SIDE, gl.SliceLayout(0, SCORES))[None, :]
    turn, handed = 0, 0
    for segment in range(start, end, size):
        acc, best, denom = gl.zeros([SIDE, HALF], gl.float32, ACC), none, gl.zeros_like(none)
        for first in range(segment, gl.minimum(segment + size, end), SIDE):
            scores = gl.zeros([SIDE, SIDE], gl.float32, SCORES)
            for piece in gl.static_range(3):
                q, k = take(query_rings[piece], gl.to_tensor(0)), take(key_rings[piece], turn)
                scores = hopper.warpgroup_mma(
                    q, k.permute([1, 0]), scores, use_acc=piece > 0, is_async=True
                )
            scores = hopper.warpgroup_mma_wait(0, [scores])
            give_back(key_rings[0], turn)
            scores = gl.where(lane < end - first, scores, -float("inf"))
            weights, best, fade = weigh(scores, best, latent.SCALE)
            narrow = weights.to(key_rings[1][0].dtype)
            reserve(handover[0], handed).store(narrow)
            _hand_over(handover, (fade,))
            acc *= _for_acc(fade)[:, None]
            operand = gl.convert_layout(narrow, gl.DotOperandLayout(0, ACC, 2))
            acc = hopper.warpgroup_mma(operand, key_rings[1][0].index(turn % 2), acc, is_async=True)
            denom = add_weights(denom, fade, weights)
            acc, _ = hopper.warpgroup_mma_wait(0, [acc, operand])
            give_back(key_rings[1], turn)
            turn, handed = turn + 1, handed + 1

        folded_best, folded_denom, left, right = fold_masses(folded_best, folded_denom, best, denom)
        reserve(handover[0], handed)
        factors = _for_acc(left), _for_acc(right), _for_acc(1 / folded_denom)
        _hand_over(handover, factors)
        handed += 1
        _end_segment(results, work, segment, acc, factors, 0, latent)

    head = first_head + gl.arange(0, SIDE, gl.SliceLayout(1, SCORES))
    masses += 2 * partial_index(head, latent, SIDE)
    gl.store(masses, folded_best, head < latent.HEADS)
    gl.store(masses + 1, folded_denom, head < latent.HEADS)


@gluon.jit
def _for_acc(x):
    return gl.convert_layout(x, gl.SliceLayout(1, ACC))


@gluon.jit
def _hand_over(handover, factors):
    for index in gl.static_range(len(factors)):
        handover[1].index(index).store(factors[index])
    hopper.fence_async_shared()
    gl.thread_barrier()
    mbarrier.arrive(handover[0][1].index(0))


@gluon.jit
def _handed(handover, INDEX: gl.constexpr):
    return handover[1].index(INDEX).load(gl.SliceLayout(1, ACC))


@gluon.jit
def _mix(results, work, right, handover, latent):
    _token, _first_head, _listed, start, end, size = work
    turn, handed = 0, 0
    for segment in range(start, end, size):
        acc = gl.zeros([SIDE, HALF], gl.float32, ACC)
        for _first in range(segment, gl.minimum(segment + size, end), SIDE):
            weights = take(handover[0], handed)
            acc *= _handed(handover, 0)[:, None]
            acc = hopper.warpgroup_mma(weights, take(right, turn), acc)
            gl.thread_barrier()
            give_back(right, turn)
            give_back(handover[0], handed)
            turn, handed = turn + 1, handed + 1

        take(handover[0], handed)
        factors = _handed(handover, 0), _handed(handover, 1), _handed(handover, 2)
        gl.thread_barrier()
        give_back(handover[0], handed)
        handed += 1
        _end_segment(results, work, segment, acc, factors, HALF, latent)


@gluon.jit
def _end_segment(results, work, segment, acc, factors, FIRST: gl.constexpr, latent):
    """Fold half of a segment's values with those before, and store them or the output."""
    token, first_head, _listed, start, end, size = work
    head = first_head + gl.arange(0, SIDE, gl.SliceLayout(1, ACC))[:, None]
    column = FIRST + gl.arange(0, HALF, gl.SliceLayout(0, ACC))[None, :]
    exists = head < latent.HEADS
    kept = results[1] + partial_index(head, latent, SIDE) * latent.RANK + column
    if segment > start:
        acc = fold_values(gl.load(kept, exists), factors[0], acc, factors[1])
    if (gl.num_programs(1) == 1) & (segment + size >= end):
        target = results[0] + (token * latent.HEADS + head) * (latent.RANK + latent.ROPE) + column
        gl.store(target, (acc * factors[2][:, None]).to(target.dtype.element_ty), exists)
    else:
        gl.store(kept, acc, exists)
