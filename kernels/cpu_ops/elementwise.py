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
        for span in k.spans(width):
            residual[span] += (x + token * width)[span]
    rms_norm(k, out + token * width, residual, weight, width, eps)


def gate(k: Kernel, token: Value, out: Floats, gate_up: Floats, width: SizeArgument) -> None:
    out, gates = out + token * width, gate_up + 2 * token * width
    for span in k.spans(width):
        out[span] = gates[span] * sigmoid(gates[span]) * (gates + width)[span]


def last_tokens(
    k: Kernel, run: Value, out: Floats, x: Floats, runs: Ints, width: SizeArgument
) -> None:
    copy(k, out + run * width, x + runs[run * Run.WIDTH + Run.LAST_TOKEN] * width, width)


def copy(k: Kernel, out: Array, x: Array, width: Number) -> None:
    for span in k.spans(width):
        out[span] = x[span]


def rms_norm(k: Kernel, out: Array, x: Array, weight: Array, width: Number, eps: Value) -> None:
    squares = k.vector()
    for span in k.spans(width):
        squares.add_product(x[span], x[span])
    square = squares.sum() / k.number(width).to(FLOAT)
    scale = 1 / (square + eps).apply("sqrt") + (square - square)  # see `Norm`
    for span in k.spans(width):
        out[span] = x[span] * scale * weight[span]


def rotate(k: Kernel, x: Array, rope: Array, width: int, interleaved: bool) -> None:
    """In place, by one line of the rope's table."""
    half, lanes = width // 2, k.lanes
    for start in range(0, half, lanes):
        span = k.span(start, half)
        cos, sin = rope[span], (rope + half)[span]
        if interleaved:
            spans = k.span(2 * start, width), k.span(2 * start + lanes, width)
            a, b = (x[spans[0]].shuffle(range(n, 2 * lanes, 2), x[spans[1]]) for n in (0, 1))
        else:
            spans = span, VectorSlice(span.start + half, lanes, span.mask)
            a, b = x[spans[0]], x[spans[1]]
        a, b = a * cos - b * sin, b * cos + a * sin
        if interleaved:
            order = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
            a, b = a.shuffle(order[:lanes], b), a.shuffle(order[lanes:], b)
        x[spans[0]], x[spans[1]] = a, b
