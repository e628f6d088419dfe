"""The kernels that take one token at a time: norms, the gated activation, the rope and copies."""

from sluice.kernels.cpu_ops.jit.language import (
    Array,
    Floats,
    Ints,
    Kernel,
    Real,
    SizeArgument,
    VectorSlice,
    exp,
    sigmoid,
)
from sluice.kernels.cpu_ops.jit.values import FLOAT, Number, Value
from sluice.kernels.layers import SILU, Activation
from sluice.kernels.state.rows import Run


def add_norm(
    k: Kernel,
    token: Value,
    out: Floats,
    residual: Floats,
    x: Floats,
    weight: Floats,
    width: SizeArgument,
    stride: SizeArgument,  # of the residual
    eps: Real,
    *,
    offset: float = 0.0,
    gain: float = 1.0,
) -> None:
    residual += token * stride
    with k.when(x.given):
        for vec in k.slices(width):
            residual[vec] += (x + token * width)[vec]
    rms_norm(k, out + token * width, residual, weight, width, eps, offset, gain)


def add(
    k: Kernel, token: Value, total: Floats, x: Floats, scale: Floats, width: SizeArgument
) -> None:
    total, factor = total + token * width, k.variable(1.0)
    with k.when(scale.given):
        factor.set(scale[0])
    for vec in k.slices(width):
        total[vec] = (total[vec] + (x + token * width)[vec]) * factor


def gate(
    k: Kernel,
    token: Value,
    out: Floats,
    gate_up: Floats,
    width: SizeArgument,
    *,
    activation: Activation = SILU,
) -> None:
    out, gates = out + token * width, gate_up + 2 * token * width
    for vec in k.slices(width):
        out[vec] = _activate(gates[vec], (gates + width)[vec], activation)


def gate_by(
    k: Kernel,
    token: Value,
    x: Floats,
    up: Floats,
    width: SizeArgument,
    stride: SizeArgument,  # of `up`
    *,
    activation: Activation,
) -> None:
    x += token * width
    for vec in k.slices(width):
        x[vec] = _activate(x[vec], (up + token * stride)[vec], activation)


def _activate(gate: Value, up: Value, activation: Activation) -> Value:
    slope, cubic, limit, shift = activation
    if limit:  # in this order, a NaN stays
        gate, up = gate.like(limit).min(gate), up.like(-limit).max(up.like(limit).min(up))
    exponent = gate * (gate * gate * cubic + slope if cubic else slope)
    return gate * sigmoid(exponent) * (up + shift if shift else up)


def soft_cap(k: Kernel, token: Value, x: Floats, width: SizeArgument, cap: Real) -> None:
    x += token * width
    for vec in k.slices(width):
        x[vec] = (1 - 2 / (1 + exp(x[vec] * (2 / cap)))) * cap


def last_tokens(
    k: Kernel, run: Value, out: Floats, x: Floats, runs: Ints, width: SizeArgument
) -> None:
    copy(k, out + run * width, x + runs[run * Run.WIDTH + Run.LAST_TOKEN] * width, width)


def copy(k: Kernel, out: Array, x: Array, width: Number) -> None:
    for vec in k.slices(width):
        out[vec] = x[vec]


def rms_norm(
    k: Kernel,
    out: Array,
    x: Array,
    weight: Array | None,
    width: Number,
    eps: Value,
    offset: float = 0.0,
    gain: float = 1.0,
) -> None:
    squares = k.vector()
    for vec in k.slices(width):
        squares.add_product(x[vec], x[vec])
    square = squares.sum() / k.number(width).to(FLOAT)
    scale = 1 / (square + eps).apply("sqrt") + (square - square)  # see `Norm`
    for vec in k.slices(width):
        out[vec] = x[vec] * scale * (gain if weight is None else (weight[vec] + offset) * gain)


def rotate(k: Kernel, x: Array, rope: Array, width: int, interleaved: bool) -> None:
    """Apply the rope to a head in place, given its position's cosines and sines."""
    half, lanes = width // 2, k.lanes
    for start in range(0, half, lanes):
        vec = k.slice(start, half)
        cos, sin = rope[vec], (rope + half)[vec]
        if interleaved:
            slices = k.slice(2 * start, width), k.slice(2 * start + lanes, width)
            a, b = (x[slices[0]].shuffle(range(n, 2 * lanes, 2), x[slices[1]]) for n in (0, 1))
        else:
            slices = vec, VectorSlice(vec.start + half, lanes, vec.mask)
            a, b = x[slices[0]], x[slices[1]]
        a, b = a * cos - b * sin, b * cos + a * sin
        if interleaved:
            order = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
            a, b = a.shuffle(order[:lanes], b), a.shuffle(order[lanes:], b)
        x[slices[0]], x[slices[1]] = a, b
