"""Linear layers for few tokens, where the time is the reading of the weights.

    out [tokens, outputs] = x [tokens, inputs] times the transpose of weight [outputs, inputs]

These beat the runtime's matmul by starting to read weights while the kernel before them still runs,
and by taking in the gated activation. With GATED, the weight's second half is `up`.
"""

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.elementwise import silu_times
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.tuning import MatmulTile


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    out, x, weight, tokens, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds whole lines of the weight in registers before its input exists."""
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (line[:, None] < OUTPUTS) & (column < INPUTS)
    weight += line[:, None].to(tl.int64) * INPUTS + column
    first = tl.load(weight, inside, 0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(weight + OUTPUTS * INPUTS, inside, 0, eviction_policy="evict_first")
    await_inputs(OVERLAP)
    for token in tl.static_range(1):
        vector = tl.load(x + token * INPUTS + column, column < INPUTS, 0).to(tl.float32)
        result = tl.sum(first.to(tl.float32) * vector, 1)
        if GATED:
            result = silu_times(result, tl.sum(second.to(tl.float32) * vector, 1))
        tl.store(out + token * OUTPUTS + line, result, line < OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, weight, tokens, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program streams some lines of the weight past all tokens. Gate and up lines alternate."""
    lane = tl.program_id(0) * LINES + tl.arange(0, LINES)
    line = lane // 2 % OUTPUTS + lane % 2 * OUTPUTS if GATED else lane % OUTPUTS
    weight += line[:, None].to(tl.int64) * INPUTS
    if OVERLAP and AHEAD > 0:
        _prefetch(weight + tl.arange(0, AHEAD // 64)[None, :] * 64 % INPUTS)
    await_inputs(OVERLAP)
    token, column = tl.arange(0, TOKENS), tl.arange(0, COLUMNS)[None, :]
    x += token[:, None] * INPUTS
    total = tl.zeros([LINES, TOKENS], tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        inside = column < (INPUTS - first if INPUTS % COLUMNS else COLUMNS)
        lines = tl.load(weight + first + column, inside, 0, eviction_policy="evict_first")
        vectors = tl.load(x + first + column, inside & (token[:, None] < tokens), 0)
        total = tl.dot(lines, tl.trans(vectors), total, input_precision="ieee")
    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [TOKENS, LINES // 2, 2]))
        result = silu_times(gate, up)
    WIDTH: tl.constexpr = result.shape[1]
    output = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    token = token[:, None]
    tl.store(out + token * OUTPUTS + output, result, (token < tokens) & (output < OUTPUTS))


@triton.jit
def _prefetch(addresses):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
    )


def matmul(launch: Launcher, out: Tensor, x: Tensor, weight: Tensor, tile: MatmulTile) -> None:
    """The activation is gated if `out` is half as wide as the weight is long."""
    (tokens, outputs), (lines, inputs) = out.shape, weight.shape
    args = out, x, weight, tokens, outputs, inputs, lines != outputs, tile.lines, tile.columns
    if tile.tokens == 1:
        launch(_matvec, (triton.cdiv(outputs, tile.lines),), *args, num_warps=tile.warps)
    else:
        launch(
            _matmul, (triton.cdiv(lines, tile.lines),), *args, tile.tokens, tile.ahead,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
