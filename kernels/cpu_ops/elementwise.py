"""The kernels that take one token at a time: norms, the gated activation, the rope and copies."""

from sluice.kernels.cpu_ops.jit.language import (
    Array,
    Floats,
    Ints,
    Kernel,
    Real,
    SizeArgument,
    VectorSlice,
    sigmoid,
)
from sluice.kernels.cpu_ops.jit.values import FLOAT, Number, Value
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
) -> None:
    residual += token * stride
    with k.when(x.given):
        for vec in k.slices(width):
            residual[vec] += (x + token * width)[vec]
    rms_norm(k, out + token * width, residual, weight, width, eps)


def gate(k: Kernel, token: Value, out: Floats, gate_up: Floats, width: SizeArgument) -> None:
    out, gates = out + token * width, gate_up + 2 * token * width
    for vec in k.slices(width):
        out[vec] = gates[vec] * sigmoid(gates[vec]) * (gates + width)[vec]


def last_tokens(
    k: Kernel, run: Value, out: Floats, x: Floats, runs: Ints, width: SizeArgument
) -> None:
    copy(k, out + run * width, x + runs[run * Run.WIDTH + Run.LAST_TOKEN] * width, width)


def copy(k: Kernel, out: Array, x: Array, width: Number) -> None:
    for vec in k.slices(width):
        out[vec] = x[vec]


def rms_norm(k: Kernel, out: Array, x: Array, weight: Array, width: Number, eps: Value) -> None:
    squares = k.vector()
    for vec in k.slices(width):
        squares.add_product(x[vec], x[vec])
    square = squares.sum() / k.number(width).to(FLOAT)
    scale = 1 / (square + eps).apply("sqrt") + (square - square)  # see `Norm`
    for vec in k.slices(width):
        out[vec] = x[vec] * scale * weight[vec]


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
