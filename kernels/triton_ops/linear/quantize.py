"""A linear layer's input in FP8, with a scale for each token. One program holds one token."""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels import fp8
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs

LARGEST, SMALLEST_SCALE = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.SMALLEST_SCALE)


class Quantized(NamedTuple):
    """Activations in FP8, with a scale for each token."""

    values: Tensor  # [tokens, width]
    scales: Tensor  # [tokens, 1]

    @property
    def shape(self) -> tuple[int, int]:
        return tuple(self.values.shape)


@triton.jit
def store_token(out, scales, token, x, inside):
    """Store a token's values: in FP8 with its scale, or with no `scales` as they are."""
    if scales is not None:
        scale = tl.maximum(tl.div_rn(tl.max(tl.abs(x)), LARGEST), SMALLEST_SCALE)
        tl.store(scales + token, scale)
        x *= tl.div_rn(1.0, scale)
    tl.store(out, x, inside)


@triton.jit
def _quantize(out, scales, x, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    token, column = tl.program_id(0), tl.arange(0, BLOCK)
    offset, inside = token.to(tl.int64) * WIDTH + column, column < WIDTH
    store_token(out + offset, scales, token, tl.load(x + offset, inside, 0).to(tl.float32), inside)


def quantize(launch: Launcher, out: Quantized, x: Tensor) -> None:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    launch(_quantize, (tokens,), *out, x, width, block, num_warps=warps_for(block))


def with_scales(x: Tensor | Quantized) -> tuple[Tensor, Tensor | None]:
    return x if isinstance(x, Quantized) else (x, None)


def warps_for(block: int) -> int:
    return min(max(block // 512, 4), 16)
