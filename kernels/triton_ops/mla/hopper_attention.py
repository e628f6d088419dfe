"""`latent_attention` for Hopper, in Gluon, for a rank of 512.

The results of 64 heads are too many for the registers of one group of warps, so two groups hold
half of the columns each. The first also scores the keys, and hands its softmax weights to the
second through shared memory. A third group only gathers keys, a tile ahead.

A key or a query is kept in three pieces: its rope part, and the left and right halves.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sluice.kernels.triton_ops.attention.inner_loop import NO_SCORE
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


@gluon.jit
def hopper_latent(
    out, masses, queries, keys, indices, paging, latent,
    HEADS: gl.constexpr, KEYS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gl.static_assert(HEADS == SIDE and KEYS == SIDE and latent.RANK == 2 * HALF)
    TYPE: gl.constexpr = queries.dtype.element_ty
    query_rings, key_rings = _pieces(TYPE, 1, latent), _pieces(TYPE, 2, latent)
    fades = gl.allocate_shared_memory(gl.float32, [SIDE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    handover = make_ring(TYPE, 1, SIDE, SIDE, 1, 1), fades
    await_inputs(OVERLAP)
    work = work_of(indices, paging, latent, SIDE, SIDE)
    STRIDE: gl.constexpr = latent.RANK + (latent.ROPE if masses is None else 0)
    result = out, gl.to_tensor(STRIDE)
    gl.warp_specialize(
        [
            (_score, (result, work, masses, query_rings, key_rings, handover, latent)),
            (_mix, (result, work, key_rings[2], handover, latent)),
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
    token, first_head, listed, start, end = work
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
def _score(result, work, masses, query_rings, key_rings, handover, latent):
    token, first_head, _listed, start, end = work
    best = gl.full([SIDE], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
    denom, acc = gl.zeros_like(best), gl.zeros([SIDE, HALF], gl.float32, ACC)
    lane = gl.arange(0, SIDE, gl.SliceLayout(0, SCORES))[None, :]
    turns = gl.maximum(gl.cdiv(end - start, SIDE), 0)
    for turn in range(turns):
        scores = gl.zeros([SIDE, SIDE], gl.float32, SCORES)
        for piece in gl.static_range(3):
            q, k = take(query_rings[piece], gl.to_tensor(0)), take(key_rings[piece], turn)
            scores = hopper.warpgroup_mma(
                q, k.permute([1, 0]), scores, use_acc=piece > 0, is_async=True
            )
        scores = hopper.warpgroup_mma_wait(0, [scores])
        give_back(key_rings[0], turn)
        scores = gl.where(lane < end - start - turn * SIDE, scores, -float("inf"))
        new_best = gl.maximum(best, gl.max(scores, 1) * latent.SCALE)
        weights = gl.exp2(scores * latent.SCALE - new_best[:, None])
        fade, narrow = gl.exp2(best - new_best), weights.to(key_rings[1][0].dtype)
        reserve(handover[0], turn).store(narrow)
        _hand_over(handover, fade)
        acc *= gl.convert_layout(fade, gl.SliceLayout(1, ACC))[:, None]
        operand = gl.convert_layout(narrow, gl.DotOperandLayout(0, ACC, 2))
        acc = hopper.warpgroup_mma(operand, key_rings[1][0].index(turn % 2), acc, is_async=True)
        denom, best = denom * fade + gl.sum(weights, 1), new_best
        acc, _ = hopper.warpgroup_mma_wait(0, [acc, operand])
        give_back(key_rings[1], turn)

    denom = gl.maximum(denom, 1e-30)
    reserve(handover[0], turns)
    _hand_over(handover, 1 / denom)
    acc *= gl.convert_layout(1 / denom, gl.SliceLayout(1, ACC))[:, None]
    _store(result, work, acc, 0, latent)
    if masses is not None:
        head = first_head + gl.arange(0, SIDE, gl.SliceLayout(1, SCORES))
        index = partial_index(token, head, latent)
        gl.store(masses + index, best + gl.log2(denom), head < latent.HEADS)


@gluon.jit
def _hand_over(handover, factors):
    handover[1].store(factors)
    hopper.fence_async_shared()
    gl.thread_barrier()
    mbarrier.arrive(handover[0][1].index(0))


@gluon.jit
def _mix(result, work, right, handover, latent):
    acc = gl.zeros([SIDE, HALF], gl.float32, ACC)
    turns = gl.maximum(gl.cdiv(work[4] - work[3], SIDE), 0)
    for turn in range(turns):
        weights = take(handover[0], turn)
        acc *= handover[1].load(gl.SliceLayout(1, ACC))[:, None]
        acc = hopper.warpgroup_mma(weights, take(right, turn), acc)
        gl.thread_barrier()
        give_back(right, turn)
        give_back(handover[0], turn)
    take(handover[0], turns)
    _store(result, work, acc * handover[1].load(gl.SliceLayout(1, ACC))[:, None], HALF, latent)


@gluon.jit
def _store(result, work, acc, FIRST: gl.constexpr, latent):
    head = work[1] + gl.arange(0, SIDE, gl.SliceLayout(1, ACC))[:, None]
    column = FIRST + gl.arange(0, HALF, gl.SliceLayout(0, ACC))[None, :]
    index = partial_index(work[0], head, latent) * result[1]
    target = result[0] + gl.multiple_of(index, [16, 16]) + column
    gl.store(target, acc.to(result[0].dtype.element_ty), head < latent.HEADS)
