"""Linear layers for few tokens, where the time is the reading of the weights, and all in FP8.

    out [tokens, outputs] = x [tokens, inputs] times the transpose of weight [outputs, inputs]

These beat the runtime's matmul by starting while the kernel before them still runs, and by taking
in the gated activation. With GATED, the weight's second half is `up`. With splits, `out` is partial
sums. SCALE_BLOCK is that of `Linear`.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Linear
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Runtime, Tensor, numpy_type
from sluice.kernels.triton_ops.deterministic_tuning import tune_exact_matmul
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.hopper_matmul import hopper_matmul
from sluice.kernels.triton_ops.step.elementwise import silu_times
from sluice.kernels.triton_ops.tuning import Epilogue, MatmulTile, tune_matmul


@triton.jit
def _matvec(
    out, x, weight, scales, outputs, inputs, GATED: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds whole lines of the weight in registers before its input exists."""
    output = tl.program_id(0) * LINES + tl.arange(0, LINES)
    line = tl.minimum(output, outputs - 1)
    first = _load_lines(weight, scales, line, inputs, SCALE_BLOCK, COLUMNS)
    if GATED:
        second = _load_lines(weight, scales, line + outputs, inputs, SCALE_BLOCK, COLUMNS)
    await_inputs(OVERLAP)
    column = tl.arange(0, COLUMNS)[None, :]
    vector = tl.load(x + column, column < inputs, 0).to(tl.float32)
    result = _times(first, vector)
    if GATED:
        result = silu_times(result, _times(second, vector))
    tl.store(out + output, result, output < outputs)


@triton.jit
def _load_lines(weight, scales, line, inputs, SCALE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    weight += line[:, None].to(tl.int64) * inputs + column
    values = tl.load(weight, column < inputs, 0.0, eviction_policy="evict_first")
    if SCALE_BLOCK:
        block, blocks = tl.arange(0, COLUMNS // SCALE_BLOCK)[None, :], inputs // SCALE_BLOCK
        factors = tl.load(scales + line[:, None] // SCALE_BLOCK * blocks + block, block < blocks, 0)
    elif scales is not None:
        factors = tl.load(scales + line[:, None])
    else:
        factors = tl.full([line.shape[0], 1], 1, tl.float32)
    return values, factors


@triton.jit
def _times(lines, vector):
    values, factors = lines
    products = values.to(tl.float32) * vector
    if factors.shape[1] == 1:
        sums = tl.sum(products, 1, keep_dims=True)
    else:
        BLOCKS: tl.constexpr = factors.shape[1]
        sums = tl.sum(products.reshape([values.shape[0], BLOCKS, values.shape[1] // BLOCKS]), 2)
    return tl.sum(sums * factors, 1)


@triton.jit
def dot(left, right, total, IN_FP32: tl.constexpr):
    """Hopper adds FP8 products in about 14 bits, which is finer than bf16 but not than fp32."""
    if IN_FP32 and left.dtype.is_fp8():
        left, right = left.to(tl.float16), right.to(tl.float16)  # exact, and then added in fp32
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, token_scales, weight, scales, tokens, outputs, inputs, GATED: tl.constexpr,
    SCALE_BLOCK: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
    SPLITS: tl.constexpr, IN_FP32: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program streams some lines of the weight past some tokens. Gate and up lines alternate."""
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(1)
    lane = tile * LINES + tl.arange(0, LINES)
    line = lane // 2 % outputs + lane % 2 * outputs if GATED else lane % outputs
    weight += line[:, None].to(tl.int64) * inputs
    share = tl.cdiv(inputs, SPLITS * COLUMNS) * COLUMNS
    start = split * share
    await_inputs(OVERLAP)
    token = (tl.program_id(0) // SPLITS * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    x += token * inputs
    total = tl.zeros([LINES, TOKENS], tl.float32)
    for first in range(start, tl.minimum(start + share, inputs), COLUMNS):
        inside = first + column < inputs
        lines = tl.load(weight + first + column, inside, 0.0, eviction_policy="evict_first")
        vectors = tl.trans(tl.load(x + first + column, inside & (token < tokens), 0.0))
        if SCALE_BLOCK:  # which is COLUMNS
            factors = tl.load(scales + line // COLUMNS * (inputs // COLUMNS) + first // COLUMNS)
            total += dot(lines, vectors, None, IN_FP32) * factors[:, None]
        else:
            total = dot(lines, vectors, total, IN_FP32)

    result = tl.trans(total)
    if scales is not None:
        result *= tl.load(token_scales + token, token < tokens, 0)
        if not SCALE_BLOCK:
            result *= tl.load(scales + line)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, [TOKENS, LINES // 2, 2]))
        result = silu_times(gate, up)
    output = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    out += (split * tokens + token) * outputs + output
    tl.store(out, result, (token < tokens) & (output < outputs))


class Matmul:
    """Each method takes a `Linear`, whose bias is the caller's to add, or a bare weight."""

    def __init__(
        self, runtime: Runtime, launch: Launcher, in_fp32: bool = False, deterministic: bool = False
    ) -> None:
        self.device = runtime.device
        self.launch = launch
        self.in_fp32 = in_fp32
        self._tune = tune_exact_matmul if deterministic else tune_matmul

    def tile(
        self, x: Input, weight: Linear | Tensor, form: Epilogue = "plain"
    ) -> MatmulTile | None:
        """None where the runtime's matmul is as fast, which is never if deterministic."""
        linear = _as_linear(weight)
        (lines, inputs), itemsize = linear.weight.shape, numpy_type(linear.weight).itemsize
        sizes = x.shape[0], lines, inputs, itemsize
        return self._tune(self.device, *sizes, form, linear.scale_block, self.in_fp32)

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        weight: Linear | Tensor,
        tile: MatmulTile,
        token_scales: Tensor | None = None,
    ) -> None:
        """The activation is gated if `out` is half as wide as the weight is long.

        `x` may have more lines than `out`, which can hold anything.
        """
        linear, launch = _as_linear(weight), self.launch
        (tokens, outputs), (lines, inputs) = out.shape[-2:], linear.weight.shape
        stored = linear.weight, linear.scales
        sizes = outputs, inputs, lines != outputs, linear.scale_block, tile.lines, tile.columns
        if tile.programs:
            hopper_matmul(launch, out, x, token_scales, linear, tile)
        elif tile.tokens == 1:
            grid = (triton.cdiv(outputs, tile.lines),)
            launch(_matvec, grid, out, x, *stored, *sizes, num_warps=tile.warps)
        else:
            across = tile.splits * triton.cdiv(tokens, tile.tokens)
            launch(
                _matmul, (across, triton.cdiv(lines, tile.lines)), out, x, token_scales, *stored,
                tokens, *sizes, tile.tokens, tile.splits, self.in_fp32,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip


def _as_linear(weight: Linear | Tensor) -> Linear:
    return weight if isinstance(weight, Linear) else Linear(weight)
