"""The small memory-bound kernels over [tokens, width]: gather, bias and the gated activation."""

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.tables import Table
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.activation import silu_times

BLOCK = tl.constexpr(1024)


@triton.jit
def _gather(
    out, source, indices,
    STRIDE: tl.constexpr, COLUMN: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + token * STRIDE + COLUMN).to(tl.int64)
    values = tl.load(source + index * WIDTH + column, column < WIDTH)
    tl.store(out + token * WIDTH + column, values, column < WIDTH)


def gather(launch: Launcher, out: Tensor, source: Tensor, table: Table, column: int = 0) -> None:
    """Gather out[i] = source[table[i, column]]."""
    launch(_gather, _grid(out), out, source, table.pointer, table.shape[1], column, out.shape[1])


@triton.jit
def _add_bias(x, bias, WIDTH: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0).to(tl.int64) * WIDTH + column
    inside = column < WIDTH
    tl.store(x, tl.load(x, inside).to(tl.float32) + tl.load(bias + column, inside), inside)


def add_bias(launch: Launcher, x: Tensor, bias: Tensor) -> None:
    launch(_add_bias, _grid(x), x, bias, x.shape[1])


@triton.jit
def _gate(out, x, WIDTH: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    x += token * 2 * WIDTH + column
    gated = silu_times(tl.load(x, inside).to(tl.float32), tl.load(x + WIDTH, inside).to(tl.float32))
    tl.store(out + token * WIDTH + column, gated, inside)


def gate(launch: Launcher, out: Tensor, x: Tensor) -> None:
    """Compute out [tokens, width] = silu(gate) * up, from x [tokens, gate | up]."""
    launch(_gate, _grid(out), out, x, out.shape[1])


def _grid(x: Tensor) -> tuple[int, int]:
    return x.shape[0], triton.cdiv(x.shape[1], BLOCK.value)
