"""`decode_attention` for Hopper, in Gluon. A program stays on its processor and takes many parts.

One group of warps only copies keys and values, and runs ahead into the next part. Those of earlier
steps need no wait, so in a step of few rows they are in shared memory before the query has been
computed. The other group multiplies with the keys as the left operand, as that has 64 rows and the
right one as few as 8 columns. So its scores are [keys, queries], and its sums [width, queries].
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.columns import COUNT_PARTS
from sluice.kernels.triton_ops.attention.decode import begin_part, end_part, leave, read_part
from sluice.kernels.triton_ops.attention.hopper_tiles import (
    OPERAND_LAYOUT,
    copy_range,
    in_round,
    make_rings,
    operand_buffers,
    publish,
    take_operand,
)
from sluice.kernels.triton_ops.attention.inner_loop import hide_unseen, score_scale, window_start
from sluice.kernels.triton_ops.attention.results import end_segment, load_queries
from sluice.kernels.triton_ops.attention.softmax import NO_SCORE, add_weights, weigh
from sluice.kernels.triton_ops.hopper_rings import give_back
from sluice.kernels.triton_ops.launch import await_inputs

LEFT = gl.constexpr(64)  # the fewest rows of a left operand


@gluon.jit
def hopper_decode(
    out, queries, keys, values, kv_scales, sinks, rows, blocks, token_offsets, counts, parts,
    partials, masses, arrivals, geometry, QUERIES: gl.constexpr, AT_ONCE: gl.constexpr,
    DEPTH: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    count = gl.load(counts + COUNT_PARTS)
    if gl.program_id(1) < count:
        rings, work = make_rings(keys, geometry, DEPTH), (count, parts, rows, blocks, token_offsets)
        inputs, results = (queries, kv_scales, sinks), (out, partials, masses, arrivals)
        gl.warp_specialize(
            [
                (_attend, (results, work, inputs, rings, geometry, QUERIES, AT_ONCE, OVERLAP)),
                (_copy_parts, (rings, work, keys, values, geometry, OVERLAP)),
            ],
            [4],
            [40],
        )
    leave(OVERLAP)


@gluon.jit
def _find_part(work, round, geometry):
    index = in_round(round, 1)
    return read_part(index, work[0], work[1], work[2], work[3], work[4], geometry)


@gluon.jit
def _copy_parts(rings, work, keys, values, geometry, OVERLAP: gl.constexpr):
    turn = 0
    for round in range(gl.cdiv(work[0], gl.num_programs(1))):
        part = _find_part(work, round, geometry)
        if part.live:
            span = window_start(part.position, geometry), part.start, part.end, part.settled
            turn = copy_range(rings, turn, keys, values, part.blocks, span, geometry, OVERLAP)


@gluon.jit
def _attend(
    results, work, inputs, rings, geometry,
    QUERIES: gl.constexpr, AT_ONCE: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    KEYS: gl.constexpr = geometry.KEYS
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, QUERIES, 16])
    PLAIN: gl.constexpr = gl.BlockedLayout([1, geometry.WIDTH // 32], [1, 32], [4, 1], [1, 0])
    q, wide = operand_buffers(inputs[0], rings, QUERIES, geometry)
    SCORED: gl.constexpr = max(KEYS, LEFT)
    NARROW: gl.constexpr = gl.NVMMASharedLayout(min(2 * KEYS, 128), 16)
    published = gl.allocate_shared_memory(q.dtype, [QUERIES, SCORED], NARROW)
    narrow = published if KEYS >= LEFT else published._reinterpret(q.dtype, [QUERIES, KEYS], NARROW)
    head = gl.arange(0, QUERIES, gl.SliceLayout(1, PLAIN))
    column = gl.arange(0, geometry.WIDTH, gl.SliceLayout(0, PLAIN))[None, :]
    lanes = head, head < geometry.GROUP, column
    key = gl.arange(0, SCORED, gl.SliceLayout(1, PRODUCT))[:, None]
    unset = gl.zeros([SCORED, QUERIES], gl.float32, PRODUCT)
    scale, turn = score_scale(inputs[1], geometry), 0
    # Addresses that were hoisted out of these loops would take more registers than there are.
    for round in tl.range(gl.cdiv(work[0], gl.num_programs(1)), disable_licm=True):
        part = _find_part(work, round, geometry)
        if part.live:
            await_inputs(OVERLAP)
            loaded = load_queries(inputs[0], part.token, lanes, geometry)
            scratch = results[1], results[2], part.lead_partial, lanes
            folded, begun = begin_part(part, scratch, geometry, (AT_ONCE + 1) // 2)
            publish(q, loaded.to(q.dtype))
            acc, best, denom = _empty(QUERIES, geometry.WIDTH, PRODUCT)
            if (part.group_partials > 0) & (part.start % geometry.SEGMENT > 0):
                acc, best, denom = _transposed(begun, PRODUCT, 0)
            for first in tl.range(part.start, part.end, KEYS, disable_licm=True):
                k = take_operand(rings[0], turn, wide)
                scores = _score(k, q, unset, key)
                give_back(rings[0], turn)
                scores = hide_unseen(scores, key, part.position - first, geometry)
                weights, best, fade = weigh(scores, best, scale, 0)
                publish(published, weights.to(q.dtype).permute(1, 0))
                v, acc = take_operand(rings[1], turn, wide).permute([1, 0]), acc * fade[None, :]
                mixing = hopper.warpgroup_mma(v, narrow.permute([1, 0]), acc, is_async=True)
                denom = add_weights(denom, fade, weights, 0)
                acc, _q, _narrow = hopper.warpgroup_mma_wait(0, [mixing, q, narrow])
                give_back(rings[1], turn)
                turn += 1
                if ((first + KEYS) % geometry.SEGMENT == 0) | (first + KEYS >= part.end):
                    result = _transposed((acc, best, denom), PLAIN, 1)
                    folded = end_segment(folded, result, first, part.lead_end, scratch, geometry)
                    acc, best, denom = _empty(QUERIES, geometry.WIDTH, PRODUCT)
            out, arrivals = results[0], results[3]
            end_part(out, part, folded, scratch, arrivals, inputs[2], inputs[1], geometry, AT_ONCE)


@gluon.jit
def _score(k, q, unset, key):
    """Multiply keys by queries. Under heads of 512, a tile has only half of the keys that it takes.

    It lies as a row of tiles of 64 columns. Each is multiplied together with whatever follows it in
    shared memory, and those scores are hidden.
    """
    if k.shape[0] >= LEFT:
        return hopper.warpgroup_mma(k, q.permute([1, 0]), unset, use_acc=False)
    else:
        TILES: gl.constexpr = k.shape[1] // 64
        keys = k._reinterpret(k.dtype, [TILES, k.shape[0], 64], OPERAND_LAYOUT)
        queries, scores = q._reinterpret(q.dtype, [TILES, q.shape[0], 64], OPERAND_LAYOUT), unset
        for tile in gl.static_range(TILES):
            left = keys.index(tile)._reinterpret(k.dtype, [LEFT, 64], OPERAND_LAYOUT)
            right = queries.index(tile).permute([1, 0])
            scores = hopper.warpgroup_mma(left, right, scores, use_acc=tile > 0, is_async=True)
        return gl.where(key < k.shape[0], hopper.warpgroup_mma_wait(0, [scores]), -float("inf"))


@gluon.jit
def _empty(QUERIES: gl.constexpr, WIDTH: gl.constexpr, PRODUCT: gl.constexpr):
    best = gl.full([QUERIES], NO_SCORE, gl.float32, gl.SliceLayout(0, PRODUCT))
    return gl.zeros([WIDTH, QUERIES], gl.float32, PRODUCT), best, gl.zeros_like(best)


@gluon.jit
def _transposed(result, LAYOUT: gl.constexpr, COLUMN_AXIS: gl.constexpr):
    BY_QUERY: gl.constexpr = gl.SliceLayout(COLUMN_AXIS, LAYOUT)
    acc = gl.convert_layout(result[0].permute(1, 0), LAYOUT)
    return acc, gl.convert_layout(result[1], BY_QUERY), gl.convert_layout(result[2], BY_QUERY)
