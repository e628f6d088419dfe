"""Matmuls for few tokens, which are bound by reading the weights, and for any number in FP8.

    out [tokens, outputs] = x [tokens, inputs] times the transpose of weight [outputs, inputs]

These beat the runtime's matmul by starting while the kernel before them still runs, and by taking
in the gated activation. With GATED, the weight's second half is `up`. With splits, `out` is split-K
partials. SCALE_BLOCK is that of `Linear`.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Linear
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Runtime, Tensor, numpy_type
from sluice.kernels.triton_ops.deterministic_tuning import tune_deterministic_matmul
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.activation import silu_times
from sluice.kernels.triton_ops.linear.hopper_matmul import hopper_matmul
from sluice.kernels.triton_ops.tuning import Epilogue, MatmulTile, tune_matmul


@triton.jit
def _matvec(
    out, x, weight, scales, outputs, inputs, GATED: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply one token. A program loads whole rows of the weight before its input exists."""
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(output, outputs - 1)
    first = _load_rows(weight, scales, row, inputs, SCALE_BLOCK, COLUMNS)
    if GATED:
        second = _load_rows(weight, scales, row + outputs, inputs, SCALE_BLOCK, COLUMNS)
    await_inputs(OVERLAP)
    column = tl.arange(0, COLUMNS)[None, :]
    vector = tl.load(x + column, column < inputs, 0).to(tl.float32)
    result = _times(first, vector)
    if GATED:
        result = silu_times(result, _times(second, vector))
    tl.store(out + output, result, output < outputs)


@triton.jit
def _load_rows(weight, scales, row, inputs, SCALE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    weight += row[:, None].to(tl.int64) * inputs + column
    values = tl.load(weight, column < inputs, 0.0, eviction_policy="evict_first")
    if SCALE_BLOCK:
        block, blocks = tl.arange(0, COLUMNS // SCALE_BLOCK)[None, :], inputs // SCALE_BLOCK
        factors = tl.load(scales + row[:, None] // SCALE_BLOCK * blocks + block, block < blocks, 0)
    elif scales is not None:
        factors = tl.load(scales + row[:, None])
    else:
        factors = tl.full([row.shape[0], 1], 1, tl.float32)
    return values, factors


@triton.jit
def _times(rows, vector):
    values, factors = rows
    products = values.to(tl.float32) * vector
    if factors.shape[1] == 1:
        sums = tl.sum(products, 1, keep_dims=True)
    else:
        BLOCKS: tl.constexpr = factors.shape[1]
        sums = tl.sum(products.reshape([values.shape[0], BLOCKS, values.shape[1] // BLOCKS]), 2)
    return tl.sum(sums * factors, 1)


@triton.jit
def dot(left, right, acc, IN_FP32: tl.constexpr):
    """Multiply two tiles and add `acc`, in full precision if IN_FP32.

    Hopper adds FP8 products in about 14 bits, which is finer than bf16 but not than fp32.
    """
    if IN_FP32 and left.dtype.is_fp8():
        left, right = left.to(tl.float16), right.to(tl.float16)  # exact, and then added in fp32
    return tl.dot(left, right, acc, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, token_scales, weight, scales, tokens, outputs, inputs, GATED: tl.constexpr,
    SCALE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
    SPLITS: tl.constexpr, IN_FP32: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply a tile of tokens by a tile of the weight's rows. Gate and up rows alternate."""
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(1)
    lane = tile * ROWS + tl.arange(0, ROWS)
    row = lane // 2 % outputs + lane % 2 * outputs if GATED else lane % outputs
    weight += row[:, None].to(tl.int64) * inputs
    share = tl.cdiv(inputs, SPLITS * COLUMNS) * COLUMNS
    start = split * share
    await_inputs(OVERLAP)
    token = (tl.program_id(0) // SPLITS * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    x += token * inputs
    acc = tl.zeros([ROWS, TOKENS], tl.float32)
    for first in range(start, tl.minimum(start + share, inputs), COLUMNS):
        inside = first + column < inputs
        rows = tl.load(weight + first + column, inside, 0.0, eviction_policy="evict_first")
        vectors = tl.trans(tl.load(x + first + column, inside & (token < tokens), 0.0))
        if SCALE_BLOCK:  # which is COLUMNS
            factors = tl.load(scales + row // COLUMNS * (inputs // COLUMNS) + first // COLUMNS)
            acc += dot(rows, vectors, None, IN_FP32) * factors[:, None]
        else:
            acc = dot(rows, vectors, acc, IN_FP32)

    result = tl.trans(acc)
    if scales is not None:
        result *= tl.load(token_scales + token, token < tokens, 0)
        if not SCALE_BLOCK:
            result *= tl.load(scales + row)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, [TOKENS, ROWS // 2, 2]))
        result = silu_times(gate, up)
    output = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    out += (split * tokens + token) * outputs + output
    tl.store(out, result, (token < tokens) & (output < outputs))


class Matmul:
    """Chooses a linear layer's tile, and launches its kernel. The caller adds the bias."""

    def __init__(
        self, runtime: Runtime, launch: Launcher, in_fp32: bool = False, deterministic: bool = False
    ) -> None:
        self.device = runtime.device
        self.launch = launch
        self.in_fp32 = in_fp32
        self._tune = tune_deterministic_matmul if deterministic else tune_matmul

    def tile(self, x: Input, linear: Linear, epilogue: Epilogue = "plain") -> MatmulTile | None:
        """Choose a tile, or None where the runtime's matmul is as fast: never if deterministic."""
        (rows, inputs), itemsize = linear.weight.shape, numpy_type(linear.weight).itemsize
        sizes = x.shape[0], rows, inputs, itemsize
        return self._tune(self.device, *sizes, epilogue, linear.scale_block, self.in_fp32)

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        linear: Linear,
        tile: MatmulTile,
        token_scales: Tensor | None = None,
    ) -> None:
        """Multiply x by the weight into `out`, gated if `out` has half as many outputs as that.

        `x` may have more rows than `out`, and those can hold anything.
        """
        launch = self.launch
        (tokens, outputs), (rows, inputs) = out.shape[-2:], linear.weight.shape
        stored = linear.weight, linear.scales
        sizes = outputs, inputs, rows != outputs, linear.scale_block, tile.rows, tile.columns
        if tile.programs:
            hopper_matmul(launch, out, x, token_scales, linear, tile)
        elif tile.tokens == 1:
            grid = (triton.cdiv(outputs, tile.rows),)
            launch(_matvec, grid, out, x, *stored, *sizes, num_warps=tile.warps)
        else:
            across = tile.splits * triton.cdiv(tokens, tile.tokens)
            launch(
                _matmul, (across, triton.cdiv(rows, tile.rows)), out, x, token_scales, *stored,
                tokens, *sizes, tile.tokens, tile.splits, self.in_fp32,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
