"""`cascade_attention` for Hopper, in Gluon. One group of warps copies, and the other multiplies.

Under wide heads, a leading part's folded segments wait in its partial, and take no registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.columns import COUNT_GROUPS, GROUP_WIDTH
from sluice.kernels.triton_ops.attention.decode import leave, read_group, read_members
from sluice.kernels.triton_ops.attention.hopper_tiles import (
    copy_range,
    make_rings,
    operand_buffers,
    publish,
    take_operand,
)
from sluice.kernels.triton_ops.attention.inner_loop import score_scale
from sluice.kernels.triton_ops.attention.results import load_partial, load_queries, store_partial
from sluice.kernels.triton_ops.attention.softmax import NO_SCORE, add_weights, fold, weigh
from sluice.kernels.triton_ops.hopper_rings import give_back
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_WIDTH

WIDEST_HELD = gl.constexpr(128)


@gluon.jit
def hopper_cascade(
    queries, keys, values, kv_scales, rows, blocks, counts, groups, members, partials, masses,
    geometry, QUERIES: gl.constexpr, DEPTH: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    count = gl.load(counts + COUNT_GROUPS)
    if gl.program_id(1) < count:
        rings, work = make_rings(keys, geometry, DEPTH), (count, groups)
        inputs, results = (queries, kv_scales, members), (partials, masses)
        gl.warp_specialize(
            [
                (_attend, (results, work, inputs, rings, geometry, QUERIES, OVERLAP)),
                (_copy_groups, (rings, work, keys, values, rows, blocks, geometry, OVERLAP)),
            ],
            [4],
            [40],
        )
    leave(OVERLAP)


@gluon.jit
def _copy_groups(rings, work, keys, values, rows, blocks, geometry, OVERLAP: gl.constexpr):
    turn = 0
    for index in range(gl.program_id(1), work[0], gl.num_programs(1)):
        row, start, end, _lead_end = read_group(work[1] + index * GROUP_WIDTH)
        table = blocks + row * geometry.row_blocks
        span = start, start, end, gl.load(rows + row * ROW_WIDTH + ROW_COMPUTED)
        turn = copy_range(rings, turn, keys, values, table, span, geometry, OVERLAP)


@gluon.jit
def _attend(results, work, inputs, rings, geometry, QUERIES: gl.constexpr, OVERLAP: gl.constexpr):
    KEYS: gl.constexpr = geometry.KEYS
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, geometry.WIDTH, 16])
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, ACC)
    q, wide = operand_buffers(inputs[0], rings, QUERIES, geometry)
    lane = gl.arange(0, QUERIES, BY_QUERY)
    column = gl.arange(0, geometry.WIDTH, gl.SliceLayout(0, ACC))[None, :]
    unset = gl.zeros([QUERIES, KEYS], gl.float32, SCORES)
    scale, turn = score_scale(inputs[1], geometry), 0
    for index in range(gl.program_id(1), work[0], gl.num_programs(1)):
        group = work[1] + index * GROUP_WIDTH
        _row, start, end, lead_end = read_group(group)
        token, partial, present = read_members(group, inputs[2], lane, geometry)
        lanes = lane % geometry.GROUP, present, column
        scratch = results[0], results[1], partial, lanes
        await_inputs(OVERLAP)
        publish(q, load_queries(inputs[0], token, lanes, geometry).to(q.dtype))
        folded = load_partial(scratch, 0, False, geometry)
        if lead_end == 0:  # no whole segment, so the leading partial is empty
            store_partial(scratch, 0, folded, geometry)
        for segment in range(start, end, geometry.SEGMENT):
            acc = gl.zeros([QUERIES, geometry.WIDTH], gl.float32, ACC)
            best = gl.full([QUERIES], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
            denom = gl.zeros_like(best)
            for _first in range(segment, gl.minimum(segment + geometry.SEGMENT, end), KEYS):
                k = take_operand(rings[0], turn, wide).permute([1, 0])
                scores = hopper.warpgroup_mma(q, k, unset, use_acc=False)
                give_back(rings[0], turn)
                weights, best, fade = weigh(scores, best, scale)
                denom = add_weights(denom, fade, weights)
                narrow = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(0, ACC, 2))
                acc *= gl.convert_layout(fade, BY_QUERY)[:, None]
                v = take_operand(rings[1], turn, wide)
                acc = hopper.warpgroup_mma(narrow, v, acc)
                give_back(rings[1], turn)
                turn += 1
            result = acc, gl.convert_layout(best, BY_QUERY), gl.convert_layout(denom, BY_QUERY)
            if segment < lead_end:
                if geometry.WIDTH <= WIDEST_HELD:
                    folded = fold(folded, result)
                    result = folded
                else:
                    result = fold(load_partial(scratch, 0, segment > 0, geometry), result)
            if (segment + geometry.SEGMENT >= lead_end) | (geometry.WIDTH > WIDEST_HELD):
                trailing = (segment - lead_end) // geometry.SEGMENT + 1
                store_partial(scratch, gl.maximum(trailing, 0), result, geometry)
