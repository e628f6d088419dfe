"""The residual add and the RMS norm in one pass. One program holds one token of [tokens, width]."""

import triton
import triton.language as tl

from sluice.kernels.ops import Norm
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs


@triton.jit
def _add_norm(
    out, residual, x, weight,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    scale = tl.load(weight + column, inside, 0).to(tl.float32)
    await_inputs(OVERLAP)
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(residual + offset, inside, 0).to(tl.float32)
    if x is not None:
        total += tl.load(x + offset, inside, 0).to(tl.float32)
        tl.store(residual + offset, total, inside)
    tl.store(out + offset, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * scale, inside)


def add_norm(launch: Launcher, out: Tensor, residual: Tensor, x: Tensor | None, norm: Norm) -> None:
    tokens, width = residual.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    launch(
        _add_norm, (tokens,), out, residual, x, norm.weight, norm.eps, width, block, num_warps=warps
    )
