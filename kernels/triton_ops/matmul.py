"""Linear layers for few tokens, where the time is the reading of the weights.

    out [tokens, outputs] = x [tokens, inputs] times the transpose of weight [outputs, inputs]

These beat the runtime's matmul by starting while the kernel before them still runs, and by taking
in the gated activation. With GATED, the weight's second half is `up`.
"""

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Runtime, Tensor, numpy_type
from sluice.kernels.triton_ops.elementwise import silu_times
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.tuning import FEW_TILES, MOST_PARTIAL_SUMS, MatmulTile, tune_matmul


@triton.jit
def _matvec(
    out, x, weight, outputs, inputs, GATED: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds whole lines of the weight in registers before its input exists."""
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (line[:, None] < outputs) & (column < inputs)
    weight += line[:, None].to(tl.int64) * inputs + column
    first = tl.load(weight, inside, 0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(weight + outputs * inputs, inside, 0, eviction_policy="evict_first")
    await_inputs(OVERLAP)
    vector = tl.load(x + column, column < inputs, 0).to(tl.float32)
    result = tl.sum(first.to(tl.float32) * vector, 1)
    if GATED:
        result = silu_times(result, tl.sum(second.to(tl.float32) * vector, 1))
    tl.store(out + line, result, line < outputs)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, weight, partials, arrivals, tokens, outputs, inputs, GATED: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program streams some lines of the weight past all tokens. Gate and up lines alternate."""
    split, tile = tl.program_id(0), tl.program_id(1)
    lane = tile * LINES + tl.arange(0, LINES)
    line = lane // 2 % outputs + lane % 2 * outputs if GATED else lane % outputs
    weight += line[:, None].to(tl.int64) * inputs
    share = tl.cdiv(inputs, SPLITS * COLUMNS) * COLUMNS
    start = split * share
    await_inputs(OVERLAP)
    token, column = tl.arange(0, TOKENS), tl.arange(0, COLUMNS)[None, :]
    x += token[:, None] * inputs
    total = tl.zeros([LINES, TOKENS], tl.float32)
    for first in range(start, tl.minimum(start + share, inputs), COLUMNS):
        inside = first + column < inputs
        lines = tl.load(weight + first + column, inside, 0, eviction_policy="evict_first")
        vectors = tl.load(x + first + column, inside & (token[:, None] < tokens), 0)
        total = tl.dot(lines, tl.trans(vectors), total, input_precision="ieee")

    last = True
    if SPLITS > 1:  # the last program to arrive adds the partial sums, always in the same order
        partials += tile * (SPLITS * LINES * TOKENS)
        partials += tl.arange(0, LINES)[:, None] * TOKENS + token[None, :]
        tl.store(partials + split * (LINES * TOKENS), total)
        tl.debug_barrier()
        last = tl.atomic_add(arrivals + tile, 1) == SPLITS - 1
    if last:
        if SPLITS > 1:
            tl.store(arrivals + tile, 0)
            total = tl.load(partials, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                total += tl.load(partials + other * (LINES * TOKENS), cache_modifier=".cg")
        result = tl.trans(total)
        if GATED:
            gate, up = tl.split(tl.reshape(result, [TOKENS, LINES // 2, 2]))
            result = silu_times(gate, up)
        output = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        wanted = (token[:, None] < tokens) & (output < outputs)
        tl.store(out + token[:, None] * outputs + output, result, wanted)


class Matmul:
    def __init__(self, runtime: Runtime, launch: Launcher) -> None:
        self.device = runtime.device
        self.launch = launch
        self.partials = runtime.zeros([MOST_PARTIAL_SUMS], "float32")
        self.arrivals = runtime.zeros([FEW_TILES], "int32")

    def tile(self, x: Tensor, weight: Tensor) -> MatmulTile | None:
        """None where the runtime's matmul is as fast."""
        lines, inputs = weight.shape
        return tune_matmul(self.device, x.shape[0], lines, inputs, numpy_type(x).itemsize)

    def __call__(self, out: Tensor, x: Tensor, weight: Tensor, tile: MatmulTile) -> None:
        """The activation is gated if `out` is half as wide as the weight is long."""
        (tokens, outputs), (lines, inputs) = out.shape, weight.shape
        sizes = outputs, inputs, lines != outputs, tile.lines, tile.columns
        if tile.tokens == 1:
            grid = (triton.cdiv(outputs, tile.lines),)
            self.launch(_matvec, grid, out, x, weight, *sizes, num_warps=tile.warps)
        else:
            self.launch(
                _matmul, (tile.splits, triton.cdiv(lines, tile.lines)), out, x, weight,
                self.partials, self.arrivals, tokens, *sizes, tile.tokens, tile.splits,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
