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
    ROUNDS_TO: tl.constexpr  # see `epilogue_of`


def epilogue_of(linear: Linear) -> Epilogue:
    """Where an adapter could come between a dense matmul and its activation, gate and up are
    always rounded to the model's type, so that a token's bits do not follow its neighbours'."""
    numbers = (tl.constexpr(float(value)) for value in (*linear.activation, linear.cap))
    rounds_to = linear.lora.dtype if linear.lora and linear.lora.experts == 1 else "float32"
    return Epilogue._make([*numbers, tl.constexpr(rounds_to)])


@triton.jit
def activate(gate, up, epilogue):
    """Compute the gated activation that `Activation` defines."""
    if epilogue.ROUNDS_TO == "bfloat16":
        gate, up = gate.to(tl.bfloat16).to(tl.float32), up.to(tl.bfloat16).to(tl.float32)
    if epilogue.ROUNDS_TO == "float16":
        gate, up = gate.to(tl.float16).to(tl.float32), up.to(tl.float16).to(tl.float32)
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
