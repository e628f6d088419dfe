"""The residual add and the RMS norm in one pass. One program holds one token of [tokens, width]."""

import triton
import triton.language as tl

from sluice.kernels.layers import Norm
from sluice.kernels.ops import Input, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.quantize import store_token, warps_for, with_scales
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of


@triton.jit
def inverse_rms(mean_square, EPS: tl.constexpr):
    """Compute one over the RMS, or NaN if the squares overflowed, as `Norm` asks."""
    return tl.where(mean_square < float("inf"), tl.rsqrt(mean_square + EPS), float("nan"))


@triton.jit
def _add_norm(
    out, scales, residual, x, weight, EPS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    scale = tl.load(weight + column, inside, 0).to(tl.float32)
    await_inputs(OVERLAP)
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(residual + offset, inside, 0).to(tl.float32)
    if x is not None:
        total += load_partials(x + offset, inside, tl.num_programs(0) * WIDTH, SPLITS)
        tl.store(residual + offset, total, inside)
    normed = total * inverse_rms(tl.sum(total * total) / WIDTH, EPS) * scale
    store_token(out + offset, scales, normed, inside)


def add_norm(
    launch: Launcher, out: Input, residual: Tensor, x: SplitKPartials | None, norm: Norm
) -> None:
    tokens, width = residual.shape
    block = triton.next_power_of_2(width)
    launch(
        _add_norm, (tokens,), *with_scales(out), residual, x, norm.weight, norm.eps,
        width, block, splits_of(x), num_warps=warps_for(block),
    )  # fmt: skip
