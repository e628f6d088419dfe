"""`decode_attention` for Hopper, in Gluon.

One group of warps only copies keys and values. Those of earlier steps need no wait, so in a step of
few rows they are in shared memory before the query has been computed. The other group multiplies
with the keys as the left operand, as that has 64 rows and the right one as few as 8 columns. So its
scores are [keys, queries], and its sums of values [width, queries].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.decode import (
    begin_part,
    end_part,
    leave,
    prefetch,
    read_part,
)
from sluice.kernels.triton_ops.attention.inner_loop import (
    hide_unseen,
    is_between,
    pool_offsets,
    window_start,
)
from sluice.kernels.triton_ops.attention.results import end_segment, load_queries
from sluice.kernels.triton_ops.attention.softmax import NO_SCORE, add_weights, weigh
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, fill, give_back, make_ring, take
from sluice.kernels.triton_ops.launch import await_inputs

OPERAND_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))
THREAD_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def hopper_decode(
    out, queries, keys, values, kv_scales, sinks, rows, blocks, token_offsets, parts,
    partials, masses, arrivals, geometry, QUERIES: gl.constexpr, AT_ONCE: gl.constexpr,
    PREFETCH: gl.constexpr, DEPTH: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gl.static_assert(kv_scales is None)
    TYPE: gl.constexpr = queries.dtype.element_ty
    part = read_part(parts, rows, blocks, token_offsets, geometry)
    if part.live:
        key_ring = make_ring(TYPE, DEPTH, geometry.KEYS, geometry.WIDTH)
        value_ring = make_ring(TYPE, DEPTH, geometry.KEYS, geometry.WIDTH)
        rings, results = (key_ring, value_ring), (out, partials, masses, arrivals)
        gl.warp_specialize(
            [
                (
                    _attend,
                    (results, part, queries, sinks, rings, geometry, QUERIES, AT_ONCE, OVERLAP),
                ),
                (_copy, (rings, part, keys, values, geometry, PREFETCH, OVERLAP)),
            ],
            [4],
            [56],
        )
    else:
        leave(OVERLAP)


@gluon.jit
def _copy(rings, part, keys, values, geometry, PREFETCH: gl.constexpr, OVERLAP: gl.constexpr):
    KEYS: gl.constexpr = geometry.KEYS
    lane = gl.arange(0, KEYS, gl.SliceLayout(1, COPY_LAYOUT))
    earliest = window_start(part.position, geometry)
    if OVERLAP and PREFETCH > 0:  # what the rings cannot take early
        early = gl.minimum(part.start + rings[0][0].shape[0] * KEYS, part.settled // KEYS * KEYS)
        low = gl.maximum(gl.maximum(early, part.start), earliest)
        thread = gl.arange(0, 128, THREAD_LAYOUT)
        prefetch(keys, values, part.blocks, low, part.end, thread, geometry, PREFETCH)
    for turn in range(gl.cdiv(part.end - part.start, KEYS)):
        first = part.start + turn * KEYS
        known = is_between(lane, earliest - first, part.end - first, geometry)
        place = pool_offsets(part.blocks, gl.program_id(0), first, lane, known, geometry)
        if first + KEYS > part.settled:
            await_inputs(OVERLAP)
        fill(rings[0], turn, keys + place, known)
        fill(rings[1], turn, values + place, known)


@gluon.jit
def _attend(
    results, part, queries, sinks, rings, geometry,
    QUERIES: gl.constexpr, AT_ONCE: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    KEYS: gl.constexpr = geometry.KEYS
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, QUERIES, 16])
    PLAIN: gl.constexpr = gl.BlockedLayout([1, geometry.WIDTH // 32], [1, 32], [4, 1], [1, 0])
    TYPE: gl.constexpr = queries.dtype.element_ty
    q = gl.allocate_shared_memory(TYPE, [QUERIES, geometry.WIDTH], OPERAND_LAYOUT)
    narrow = gl.allocate_shared_memory(TYPE, [QUERIES, KEYS], OPERAND_LAYOUT)
    head = gl.arange(0, QUERIES, gl.SliceLayout(1, PLAIN))
    column = gl.arange(0, geometry.WIDTH, gl.SliceLayout(0, PLAIN))[None, :]
    lanes = head, head < geometry.GROUP, column
    scratch = results[1], results[2], part.lead_partial, lanes
    key = gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCT))[:, None]
    unset = gl.zeros([KEYS, QUERIES], gl.float32, PRODUCT)
    await_inputs(OVERLAP)
    loaded = load_queries(queries, part.token, lanes, geometry)
    folded, begun = begin_part(part, scratch, geometry, (AT_ONCE + 1) // 2)
    _publish(q, loaded)
    acc, best, denom = _empty(QUERIES, geometry.WIDTH, PRODUCT)
    if part.group_partials > 0:
        acc, best, denom = _transposed(begun, PRODUCT, 0)

    for turn in range(gl.cdiv(part.end - part.start, KEYS)):
        first = part.start + turn * KEYS
        scores = hopper.warpgroup_mma(take(rings[0], turn), q.permute([1, 0]), unset, use_acc=False)
        give_back(rings[0], turn)
        scores = hide_unseen(scores, key, part.position - first, geometry)
        weights, best, fade = weigh(scores, best, geometry.SCALE, 0)
        _publish(narrow, weights.to(TYPE).permute(1, 0))
        v, acc = take(rings[1], turn).permute([1, 0]), acc * fade[None, :]
        mixing = hopper.warpgroup_mma(v, narrow.permute([1, 0]), acc, is_async=True)
        denom = add_weights(denom, fade, weights, 0)
        acc, _q, _narrow = hopper.warpgroup_mma_wait(0, [mixing, q, narrow])
        give_back(rings[1], turn)
        if ((first + KEYS) % geometry.SEGMENT == 0) | (first + KEYS >= part.end):
            result = _transposed((acc, best, denom), PLAIN, 1)
            folded = end_segment(folded, result, first, part.lead_end, scratch, geometry)
            acc, best, denom = _empty(QUERIES, geometry.WIDTH, PRODUCT)
    end_part(results[0], part, folded, scratch, results[3], sinks, None, geometry, AT_ONCE)


@gluon.jit
def _publish(buffer, operand):
    """Put an operand where the tensor cores read it."""
    buffer.store(operand)
    hopper.fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _empty(QUERIES: gl.constexpr, WIDTH: gl.constexpr, PRODUCT: gl.constexpr):
    best = gl.full([QUERIES], NO_SCORE, gl.float32, gl.SliceLayout(0, PRODUCT))
    return gl.zeros([WIDTH, QUERIES], gl.float32, PRODUCT), best, gl.zeros_like(best)


@gluon.jit
def _transposed(result, LAYOUT: gl.constexpr, COLUMN_AXIS: gl.constexpr):
    BY_QUERY: gl.constexpr = gl.SliceLayout(COLUMN_AXIS, LAYOUT)
    acc = gl.convert_layout(result[0].permute(1, 0), LAYOUT)
    return acc, gl.convert_layout(result[1], BY_QUERY), gl.convert_layout(result[2], BY_QUERY)
