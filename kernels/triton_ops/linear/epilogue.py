"""What a matmul does to its sums before it stores them: the gated activation, or the soft cap.

The kernels in Gluon call these too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.layers import Linear


class Epilogue(NamedTuple):
    """A `Linear`'s activation and its cap, as compile-time constants."""

    SLOPE: tl.constexpr
    CUBIC: tl.constexpr
    LIMIT: tl.constexpr
    SHIFT: tl.constexpr
    CAP: tl.constexpr


def epilogue_of(linear: Linear) -> Epilogue:
    return Epilogue(*(tl.constexpr(float(value)) for value in (*linear.activation, linear.cap)))


@triton.jit
def activate(gate, up, epilogue):
    """Compute the gated activation that `Activation` defines."""
    if epilogue.LIMIT != 0:  # not with minimum and maximum, which would hide a NaN
        gate = tl.where(gate > epilogue.LIMIT, epilogue.LIMIT, gate)
        up = tl.where(up > epilogue.LIMIT, epilogue.LIMIT, up)
        up = tl.where(up < -epilogue.LIMIT, -epilogue.LIMIT, up)
    if epilogue.SHIFT != 0:
        up += epilogue.SHIFT
    if epilogue.CUBIC != 0:
        exponent = gate * (gate * gate * epilogue.CUBIC + epilogue.SLOPE)
    else:
        exponent = gate * epilogue.SLOPE
    return tl.fdiv(gate * up, 1 + tl.exp(-exponent))


@triton.jit
def soft_cap(x, epilogue):
    """Compute cap * tanh(x / cap), if there is a cap."""
    if epilogue.CAP != 0:
        x = (1 - 2 / (1 + tl.exp(x * (2 / epilogue.CAP)))) * epilogue.CAP
    return x
