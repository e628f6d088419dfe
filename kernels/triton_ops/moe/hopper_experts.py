"""The experts' grouped matmuls for many tokens on Hopper, in Gluon, with the bits of `experts.py`.

A program stays on its processor and takes many tiles. One group of warps only fills a ring with a
tile's pairs and weights, and runs ahead into the next tile. Two more multiply half of the pairs
each. A half with no pairs multiplies nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, fill, give_back, make_ring, take
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.epilogue import Epilogue, activate, epilogue_of
from sluice.kernels.triton_ops.moe.hopper_weights import (
    SWIZZLED,
    describe_weights,
    fetch_weights,
    find_group,
)
from sluice.kernels.triton_ops.moe.routing import COUNT_STRIDE, ExpertPairs

HALF, ROWS, COLUMNS, DEPTH = map(gl.constexpr, (64, 256, 64, 4))
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS.value, 16]))


class ExpertSizes(NamedTuple):
    """The compile-time sizes of a grouped matmul."""

    epilogue: Epilogue
    GATED: gl.constexpr
    OUTPUTS: gl.constexpr
    INPUTS: gl.constexpr
    ROW_TILES: gl.constexpr
    EXPERTS: gl.constexpr
    PADDED: gl.constexpr  # EXPERTS, up to a power of two and to a warp
    MOST_TOKENS: gl.constexpr


@gluon.jit(do_not_specialize=["tokens"])
def hopper_experts(
    out, x, weight, shared, counts, members, weights, shared_weights, tokens, sizes,
    OVERLAP: gl.constexpr,
):  # fmt: skip
    ring = make_ring(weight.dtype, DEPTH, 2 * HALF, COLUMNS, READERS=2, WRITERS=128 + 1)
    rows = gl.allocate_shared_memory(weight.dtype, [DEPTH, ROWS, COLUMNS], SWIZZLED)
    hopper.fence_async_shared()
    work, terms = (counts, members, tokens), (weights, shared, shared_weights)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_multiply_half, (out, work, ring, rows, terms, sizes, 0)),
            (_multiply_half, (out, work, ring, rows, terms, sizes, 1)),
            (_copy_operands, (x, work, ring, rows, weight, sizes)),
        ],
        [4, 4],
        [224, 56],
    )


@gluon.jit
def _list_tiles(counts, sizes):
    """Load each expert's count of pairs, and find where its tiles of pairs end. Each warp does."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([sizes.PADDED // 32], [32], [4], [0])
    expert = gl.arange(0, sizes.PADDED, LAYOUT)
    count = gl.load(counts + expert * COUNT_STRIDE, expert < sizes.EXPERTS, 0)
    return count, tl.cumsum(gl.cdiv(count, 2 * HALF), 0)


@gluon.jit
def _find_pairs(listed, members, tile, sizes):
    """Find a tile's expert, where its pairs are listed, and how many there are from there on."""
    count, ends = listed
    before = ends <= tile
    expert, first = (
        gl.sum(before.to(gl.int32)),
        (tile - gl.max(gl.where(before, ends, 0))) * 2 * HALF,
    )
    own = gl.arange(0, sizes.PADDED, count.type.layout) == expert
    left = gl.max(gl.where(own, count, 0)) - first
    return expert, members + expert * sizes.MOST_TOKENS + first, left


@gluon.jit
def _copy_operands(x, work, ring, rows, weight, sizes):
    counts, members, tokens = work
    listed, turn = _list_tiles(counts, sizes), 0
    lane = gl.arange(0, 2 * HALF, gl.SliceLayout(1, COPY_LAYOUT))
    for item in range(gl.program_id(0), gl.max(listed[1]) * sizes.ROW_TILES, gl.num_programs(0)):
        expert, pairs, left = _find_pairs(listed, members, item // sizes.ROW_TILES, sizes)
        pair = gl.load(pairs + lane, lane < left, 0)
        vectors = x + (pair % tokens if sizes.GATED else pair).to(gl.int64) * sizes.INPUTS
        group = find_group(weight, expert, item % sizes.ROW_TILES, sizes)
        for step in range(sizes.INPUTS // COLUMNS):
            fill(ring, turn, vectors + step * COLUMNS, lane < left)
            fetch_weights(
                weight, rows.index(turn % DEPTH), ring[1].index(turn % DEPTH), group, step
            )
            turn += 1


@gluon.jit
def _multiply_half(out, work, ring, rows, terms, sizes, SIDE: gl.constexpr):
    counts, members, tokens = work
    STEPS: gl.constexpr = sizes.INPUTS // COLUMNS
    halves = ring[0]._reinterpret(rows.dtype, [2 * DEPTH, HALF, COLUMNS], SWIZZLED)
    listed, begun = _list_tiles(counts, sizes), 0
    lane = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(1, PRODUCT))
    line = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(1, COPY_LAYOUT))
    for item in range(gl.program_id(0), gl.max(listed[1]) * sizes.ROW_TILES, gl.num_programs(0)):
        _expert, pairs, left = _find_pairs(listed, members, item // sizes.ROW_TILES, sizes)
        if left > SIDE * HALF:
            stored = gl.load(pairs + line, line < left, 0)
            if not sizes.GATED:
                pair = gl.load(pairs + lane, lane < left, 0)
                share = gl.load(terms[0] + pair)
            acc = gl.zeros([HALF, ROWS], gl.float32, PRODUCT)
            for turn in range(begun, begun + STEPS):
                take(ring, turn)
                operands = halves.index(turn % DEPTH * 2 + SIDE), rows.index(turn % DEPTH)
                acc = hopper.warpgroup_mma(
                    operands[0], operands[1].permute([1, 0]), acc, is_async=True
                )
                acc = hopper.warpgroup_mma_wait(1, [acc])
                mbarrier.arrive(ring[2].index((turn + DEPTH - 1) % DEPTH), pred=turn > begun)
            acc = hopper.warpgroup_mma_wait(0, [acc])
            give_back(ring, begun + STEPS - 1)
            if sizes.GATED:
                gate, up = gl.split(acc.reshape([HALF, ROWS // 16, 2, 8]).permute([0, 1, 3, 2]))
                result = activate(gate, up, sizes.epilogue).reshape([HALF, ROWS // 2])
            else:
                is_first = (lane < left) & (pair < tokens)
                result = _weigh_pairs(
                    acc, share, terms, pair, is_first, item % sizes.ROW_TILES, sizes
                )
            _store(out, result, stored, line < left, item % sizes.ROW_TILES, sizes)
        else:
            for idle in range(begun, begun + STEPS):
                take(ring, idle)
                give_back(ring, idle)
        begun += STEPS


@gluon.jit
def _weigh_pairs(acc, share, terms, pair, is_first, tile, sizes):
    """Multiply by the routing weights. The shared experts go with each token's first choice."""
    if terms[1] is None:
        return acc * share[:, None]
    else:
        output = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, PRODUCT))[None, :]
        inside = is_first[:, None] & (output < sizes.OUTPUTS)
        plus = gl.load(terms[1] + pair[:, None] * sizes.OUTPUTS + output, inside, 0).to(gl.float32)
        if terms[2] is not None:
            plus *= gl.load(terms[2] + pair, is_first, 0)[:, None]
        return gl.fma(acc, gl.broadcast(share[:, None], acc)[0], plus)


@gluon.jit
def _store(out, result, pair, present, tile, sizes):
    WIDTH: gl.constexpr = result.shape[1]
    output = tile * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
    values = gl.convert_layout(result.to(out.dtype.element_ty), COPY_LAYOUT)
    inside = present[:, None] & (output < sizes.OUTPUTS)
    gl.store(out + pair[:, None].to(gl.int64) * sizes.OUTPUTS + output, values, inside)


def multiply_many(
    launch: Launcher,
    programs: int,
    out: Tensor,
    x: Tensor,
    linear: Linear,
    shared: Tensor | None,
    groups: ExpertPairs,
    tokens: int,
) -> None:
    """Multiply by 16-bit weights with no bias, whose inputs are a multiple of COLUMNS."""
    assert groups.members is not None
    (count, most), outputs = groups.members.shape, out.shape[1]
    rows, inputs = linear.weight.shape[0] // count, x.shape[1]
    padded, gated = max(triton.next_power_of_2(count), 32), rows != outputs
    sizes = gated, outputs, inputs, triton.cdiv(rows, ROWS.value), count, padded, most
    weight = describe_weights(linear, outputs, gated, ROWS.value, COLUMNS.value)
    launch(
        hopper_experts, (programs,), out, x, weight, shared, *groups, tokens,
        ExpertSizes(epilogue_of(linear), *map(gl.constexpr, sizes)), num_warps=4,
    )  # fmt: skip
