"""Linear layers on any card. `hopper_matmul.py` and `hopper_large.py` are faster where they run.

    out [tokens, outputs] = x [tokens, inputs] times the transpose of weight [outputs, inputs]

With GATED, the weight's second half is `up`. With SPLITS, `out` is split-K partials. With FOLDS, a
program adds them up itself, as `split_k.py` says. The bias goes with the first. SCALE_BLOCK is that
of `Linear`.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Linear
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Runtime, Tensor, numpy_type
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.epilogue import activate, epilogue_of, soft_cap
from sluice.kernels.triton_ops.linear.hopper_large import large_matmul
from sluice.kernels.triton_ops.linear.hopper_matmul import hopper_matmul
from sluice.kernels.triton_ops.linear.hopper_norm import PendingNorm
from sluice.kernels.triton_ops.linear.tuning import MatmulTile, WeightShape, tune_matmul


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
    out, x, token_scales, weight, bias, scales, epilogue, tokens, outputs, inputs,
    GATED: tl.constexpr, SCALE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr, SPLITS: tl.constexpr, FOLDS: tl.constexpr, IN_FP32: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply a tile of tokens by a tile of the weight's rows. Gate and up rows alternate."""
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(1)
    lane = tile * ROWS + tl.arange(0, ROWS)
    row = lane // 2 % outputs + lane % 2 * outputs if GATED else lane % outputs
    weight += row[:, None].to(tl.int64) * inputs
    share = tl.cdiv(inputs, SPLITS * FOLDS * COLUMNS) * COLUMNS
    await_inputs(OVERLAP)
    token = (tl.program_id(0) // SPLITS * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    x += token * inputs
    result = tl.zeros([TOKENS, ROWS], tl.float32)
    for fold in range(FOLDS):
        start = (split + fold) * share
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
        part = tl.trans(acc)
        if scales is not None:
            part *= tl.load(token_scales + token, token < tokens, 0)
            if not SCALE_BLOCK:
                part *= tl.load(scales + row)[None, :]
        if bias is not None:
            part += tl.load(bias + row, start == 0, 0).to(tl.float32)[None, :]
        result = part if FOLDS == 1 else result + part.to(out.dtype.element_ty)

    if GATED:
        gate, up = tl.split(tl.reshape(result, [TOKENS, ROWS // 2, 2]))
        result = activate(gate, up, epilogue)
    output = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    out += (split * tokens + token) * outputs + output
    tl.store(out, soft_cap(result, epilogue), (token < tokens) & (output < outputs))


class Matmul:
    """Chooses a linear layer's tile, and launches its kernel."""

    def __init__(self, runtime: Runtime, launch: Launcher, in_fp32: bool = False) -> None:
        self.device = runtime.device
        self.launch = launch
        self.in_fp32 = in_fp32

    def tile(self, x: Input, linear: Linear, may_split: bool = False) -> MatmulTile:
        (rows, inputs), itemsize = linear.weight.shape, numpy_type(linear.weight).itemsize
        weight = WeightShape(rows, inputs, itemsize, linear.scale_block)
        splits, norms = weight.splits if may_split else 1, isinstance(x, PendingNorm)
        return tune_matmul(self.device, x.shape[0], weight, splits, self.in_fp32, norms)

    def __call__(
        self,
        out: Tensor,
        x: Tensor | PendingNorm,
        linear: Linear,
        tile: MatmulTile,
        token_scales: Tensor | None = None,
    ) -> None:
        """Multiply x by the weight into `out`, gated if `out` has half as many outputs as that.

        `x` may have more rows than `out`, and those can hold anything. A pending norm takes a tile
        that `norms`.
        """
        if tile.programs:
            kernel = large_matmul if tile.warps > 4 else hopper_matmul
            kernel(self.launch, out, x, token_scales, linear, tile)
            return
        (tokens, outputs), (rows, inputs) = out.shape[-2:], linear.weight.shape
        grid = tile.splits * triton.cdiv(tokens, tile.tokens), triton.cdiv(rows, tile.rows)
        self.launch(
            _matmul, grid, out, x, token_scales, linear.weight, linear.bias, linear.scales,
            epilogue_of(linear), tokens, outputs, inputs, rows != outputs, linear.scale_block,
            tile.rows, tile.columns, tile.tokens, tile.splits, tile.folds, self.in_fp32,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
