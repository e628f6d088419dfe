"""The experts of a lone token on Hopper, in Gluon, with the bits that `experts.py` gives.

Launches are most of such a step, so there are three and not five:

    router    the dense matmul, which also adds to the residual and norms it if that is pending
    gate_up   each program ranks the experts for itself, and norms the token as its weights arrive
    down      starts once the logits are final, so it fetches its weights while gate_up runs

A program has 64 weight rows of one of the token's choices. A turn is one tile of their columns.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sluice.kernels.layers import Experts, Linear
from sluice.kernels.ops import SplitKPartials
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.runtime.device import Device
from sluice.kernels.triton_ops.buffers import Buffers
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.epilogue import Epilogue, activate, epilogue_of
from sluice.kernels.triton_ops.linear.hopper_matmul import hopper_matmul
from sluice.kernels.triton_ops.linear.hopper_norm import (
    BY_COLUMN,
    PLAIN,
    PendingNorm,
    make_room,
    norm_into,
)
from sluice.kernels.triton_ops.linear.tuning import WeightShape, streaming_tile
from sluice.kernels.triton_ops.moe.hopper_weights import (
    SWIZZLED,
    can_describe,
    describe_weights,
    fetch_weights,
    find_group,
)
from sluice.kernels.triton_ops.moe.routing import (
    SPLITS,
    choose_experts,
    compute_logits,
    find_choice,
    router_arguments,
    weigh_shared,
)
from sluice.kernels.triton_ops.moe.tuning import MOST_LONE_INPUTS, tune_lone_expert

ROWS = gl.constexpr(64)
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])))
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))


class LoneSizes(NamedTuple):
    """The compile-time sizes of one of a lone token's expert matmuls."""

    epilogue: Epilogue
    GATED: gl.constexpr
    OUTPUTS: gl.constexpr
    INPUTS: gl.constexpr
    BLOCK: gl.constexpr  # columns of the token in shared memory
    STAGES: gl.constexpr


@gluon.jit
def lone_expert(
    out, x, pending, weight, bias, shared, choices, router, sizes, OVERLAP: gl.constexpr
):
    COLUMNS: gl.constexpr = weight.block_type.shape[3]
    TURNS: gl.constexpr = (sizes.INPUTS + COLUMNS - 1) // COLUMNS
    ring = gl.allocate_shared_memory(weight.dtype, [sizes.STAGES, ROWS, COLUMNS], SWIZZLED)
    filled = gl.allocate_shared_memory(gl.int64, [sizes.STAGES + 1, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(sizes.STAGES + 1):
        mbarrier.init(filled.index(stage), 1)
    hopper.fence_async_shared()
    gl.thread_barrier()
    if pending is None:
        token = gl.allocate_shared_memory(
            weight.dtype, [sizes.BLOCK // COLUMNS, 8, COLUMNS], SWIZZLED
        )
    else:
        token, factors = make_room(pending, weight.dtype, COLUMNS)
    if sizes.GATED:  # fetch anything, so that TMA has the descriptor when it counts
        fetch_weights(weight, ring.index(0), filled.index(sizes.STAGES), 0, 0)
        mbarrier.wait(filled.index(sizes.STAGES), 0)
        gdc_wait()
    gdc_launch_dependents()

    choice, index = gl.program_id(1), gl.arange(0, router.PADDED, IN_EACH_WARP)
    expert = find_choice(router, 0, gl.num_programs(2), index, choice)
    group = find_group(weight, expert, gl.program_id(0), sizes)
    for ahead in gl.static_range(sizes.STAGES):
        fetch_weights(weight, ring.index(ahead), filled.index(ahead), group, ahead)

    lane = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCT))[:, None]
    output = lane // 16 * 8 + lane % 8 if sizes.GATED else lane
    if bias is not None:
        row = (2 * expert + lane // 8 % 2 if sizes.GATED else expert) * sizes.OUTPUTS + output
        shift = gl.load(bias + row, output < sizes.OUTPUTS, 0).to(gl.float32)
    if not sizes.GATED:
        _, shares = choose_experts(router, 0, gl.num_programs(2), index)
        share = gl.sum(gl.where(index == expert, shares, 0.0))
        if router.WIDTH > router.EXPERTS:
            shared_weight = weigh_shared(router, 0, gl.num_programs(2))
        gdc_wait()
        x += choice * sizes.INPUTS
    if shared is not None:  # goes with the first choice
        plus = gl.load(shared + output, (output < sizes.OUTPUTS) & (choice == 0), 0).to(gl.float32)
        if router.WIDTH > router.EXPERTS:
            plus *= gl.where(choice == 0, shared_weight, 0.0)
    if pending is None:
        _copy_token(token, x, sizes)
    else:
        norm_into(token, factors, pending)

    acc = gl.zeros([ROWS, 8], gl.float32, PRODUCT)
    for turn in range(TURNS):
        slot = turn % sizes.STAGES
        mbarrier.wait(filled.index(slot), turn // sizes.STAGES % 2)
        acc = hopper.warpgroup_mma(ring.index(slot), token.index(turn).permute([1, 0]), acc)
        if TURNS > sizes.STAGES:
            refill = turn + sizes.STAGES
            gl.thread_barrier()
            fetch_weights(
                weight, ring.index(slot), filled.index(slot), group, refill, refill < TURNS
            )

    if bias is not None:
        acc += shift
    if sizes.GATED:
        gate, up = gl.split(acc.reshape([ROWS // 16, 2, 8, 8]).permute([0, 2, 3, 1]))
        result = activate(gate, up, sizes.epilogue).reshape([ROWS // 2, 8])
    elif shared is not None:
        result = gl.fma(acc, gl.zeros_like(acc) + share, gl.zeros_like(acc) + plus)
    else:
        result = acc * share
    _store_first_column(out + choice * sizes.OUTPUTS, result, sizes.OUTPUTS)
    if choices is not None:
        gl.store(choices + choice, expert, gl.program_id(0) == 0)


@gluon.jit
def _copy_token(tiles, x, sizes):
    """Fill the tiles as `norm_into` does, with a token that needs no norm."""
    column = gl.arange(0, sizes.BLOCK, BY_COLUMN)
    values = gl.load(x + column, column < sizes.INPUTS, 0).reshape([sizes.BLOCK // 64, 64])
    narrow = tiles._reinterpret(tiles.dtype, [sizes.BLOCK // 64, 8 * 64], PLAIN)
    narrow.slice(0, 64, dim=1).store(values)
    hopper.fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _store_first_column(out, result, OUTPUTS: gl.constexpr):
    LAYOUT: gl.constexpr = result.type.layout
    lane = gl.arange(0, result.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    output = gl.program_id(0) * result.shape[0] + lane
    column = gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :]
    values = result.to(out.dtype.element_ty)
    gl.store(out + output + column, values, (output < OUTPUTS) & (column == 0))


def suits_lone_kernels(device: Device, x: Tensor | PendingNorm, experts: Experts) -> bool:
    (tokens, hidden), routing = x.shape, experts.routing
    if tokens > 1 or routing.chosen_groups < routing.groups:
        return False
    if isinstance(x, PendingNorm) and hidden % (128 * SPLITS.value):  # the splits would differ
        return False
    return all(
        can_describe(device, linear, routing.experts) and linear.weight.shape[1] <= MOST_LONE_INPUTS
        for linear in (experts.gate_up, experts.down)
    )


def mix_lone_token(
    launch: Launcher,
    buffer: Buffers,
    x: Tensor | PendingNorm,
    routed: Tensor | PendingNorm,
    experts: Experts,
    shared: Tensor | None,
    choices: Pointer | None,
) -> SplitKPartials:
    """Do what `route` and `mix_experts` do. The router reads `routed`."""
    hidden, count, chosen = x.shape[1], experts.routing.experts, experts.routing.chosen
    router, processors = router_arguments(buffer, 1, experts), buffer.runtime.device.processors
    if isinstance(x, PendingNorm):
        tile = streaming_tile(processors, 8, WeightShape(count, hidden, 2, 0), SPLITS.value, True)
        logits = router.logits.view([SPLITS.value, 1, count])
        hopper_matmul(launch, logits, x, None, Linear(experts.router), tile)
        x = replace(x, x=None)
    else:
        compute_logits(launch, router, routed, experts, None)

    def multiply(
        out: Tensor, x: Tensor | PendingNorm, linear: Linear, *rest: Tensor | Pointer | None
    ) -> None:
        outputs, (all_rows, inputs) = out.shape[1], linear.weight.shape
        rows, block = all_rows // count, max(triton.next_power_of_2(inputs), 1024)
        grid, gated = (triton.cdiv(rows, ROWS.value), chosen), rows != outputs
        columns, stages = tune_lone_expert(inputs, block, gated)
        weight = describe_weights(linear, outputs, gated, ROWS.value, columns)
        token = (None, x.arguments()) if isinstance(x, PendingNorm) else (x, None)
        sizes = map(gl.constexpr, (gated, outputs, inputs, block, stages))
        launch(
            lone_expert, grid, out, *token, weight, linear.bias, *rest, router,
            LoneSizes(epilogue_of(linear), *sizes), num_warps=4,
        )  # fmt: skip

    most = chosen * buffer.most_tokens
    gated = buffer("experts gated", chosen, experts.down.weight.shape[1], most)
    multiply(gated, x, experts.gate_up, None, None)
    partials = buffer("experts down", chosen, hidden, most)
    multiply(partials, gated, experts.down, shared, choices)
    return partials.view([chosen, 1, hidden])
