"""The small memory-bound kernels over [tokens, width]: a gather, a gate, and a sum of partials."""

import triton
import triton.language as tl

from sluice.kernels.layers import Columns, Linear
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.tables import Table
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.epilogue import activate, epilogue_of
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of

BLOCK = tl.constexpr(1024)


@triton.jit
def _gather(
    out, source, indices, STRIDE: tl.constexpr, COLUMN: tl.constexpr, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + token * STRIDE + COLUMN).to(tl.int64)
    values = tl.load(source + index * WIDTH + column, column < WIDTH)
    if SCALE != 1:
        values = values.to(tl.float32) * SCALE
    tl.store(out + token * WIDTH + column, values, column < WIDTH)


def gather(
    launch: Launcher, out: Tensor, source: Tensor, table: Table, column: int = 0, scale: float = 1.0
) -> None:
    """Gather out[i] = source[table[i, column]] * scale."""
    indices = table.pointer, table.shape[1], column
    launch(_gather, _grid(out), out, source, *indices, scale, out.shape[1])


@triton.jit
def _gate(
    x, up, epilogue,
    START: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    x += token * WIDTH + column
    ups = tl.load(up + token * STRIDE + START + column, inside).to(tl.float32)
    tl.store(x, activate(tl.load(x, inside).to(tl.float32), ups, epilogue), inside)


def gate(launch: Launcher, x: Tensor, up: Columns, linear: Linear) -> None:
    """Apply a layer's gated activation in place to its result x, with `up` from elsewhere."""
    launch(_gate, _grid(x), x, up.of, epilogue_of(linear), up.start, up.of.shape[1], up.width)


@triton.jit
def _add_partials(out, partials, WIDTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    acc = load_partials(partials + offset, inside, tl.num_programs(0) * WIDTH, SPLITS)
    tl.store(out + offset, acc, inside)


def add_partials(launch: Launcher, out: Tensor, partials: Tensor) -> None:
    """Add partials [parts, tokens, width] in order, in fp32, into out [tokens, width]."""
    launch(_add_partials, _grid(out), out, partials, out.shape[1], splits_of(partials))


def _grid(x: Tensor) -> tuple[int, int]:
    return x.shape[0], triton.cdiv(x.shape[1], BLOCK.value)
