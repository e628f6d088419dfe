"""The arithmetic of an RMS norm, which several kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.layers import Norm
from sluice.kernels.runtime.base import Tensor


class NormArguments(NamedTuple):
    """A `Norm` as a kernel takes it."""

    weight: Tensor
    EPS: tl.constexpr
    OFFSET: tl.constexpr
    GAIN: tl.constexpr


def norm_arguments(norm: Norm | None) -> NormArguments | None:
    if norm is None:
        return None
    return NormArguments(norm.weight, *(tl.constexpr(float(value)) for value in norm[1:]))


@triton.jit
def inverse_rms(mean_square, EPS: tl.constexpr):
    """Compute one over the RMS, or NaN if the squares overflowed, as `Norm` asks."""
    return tl.where(mean_square < float("inf"), tl.rsqrt(mean_square + EPS), float("nan"))


@triton.jit
def load_factors(norm, column, inside):
    """Load what a norm multiplies each column by."""
    return (tl.load(norm.weight + column, inside, 0).to(tl.float32) + norm.OFFSET) * norm.GAIN


@triton.jit
def normed(x, factors, norm, WIDTH: tl.constexpr):
    """Norm a token. Its squares are added in fixed point, so that every kernel finds one sum."""
    # The largest power of two, from 2 ** -60 on. A warp finds an integer's in one instruction.
    exponent = tl.maximum(tl.max(x.to(tl.int32, bitcast=True) & (255 << 23)), (127 - 60) << 23)
    peak = exponent.to(tl.float32, bitcast=True)
    scaled = x * ((254 << 23) - exponent + (20 << 23)).to(tl.float32, bitcast=True)  # 2**20 / peak
    squares = tl.sum((scaled * scaled).to(tl.int64)).to(tl.float32) * (2.0**-40 / WIDTH)
    return x * inverse_rms(squares * (peak * peak), norm.EPS) * factors
