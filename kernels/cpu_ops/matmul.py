"""x [tokens, inputs] times a packed weight, with fp32 sums.

Each lane of a vector is one output, and it adds its products in the order of the inputs. No sum is
ever split, so tiles and tasks can be cut to suit the batch without changing a bit.

A task is a group of tokens, whose inputs stay in the second-level cache, and a strip of the weight.
"""

from collections.abc import Iterator

from sluice.kernels import fp8
from sluice.kernels.cpu_ops.jit import formats
from sluice.kernels.cpu_ops.jit.language import (
    CACHE_LINE,
    Array,
    Floats,
    Ints,
    Kernel,
    SizeArgument,
    VectorSlice,
)
from sluice.kernels.cpu_ops.jit.values import FLOAT, Number, Value, Variable
from sluice.kernels.cpu_ops.packed import STRIP
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES

GROUP = 48  # tokens; a multiple of every target's tile
NEAR_BYTES = 1024


def matmul(
    k: Kernel,
    task: Value,
    out: Floats,  # [tokens, lines]
    x: Floats,
    weight: Floats,
    bias: Floats,
    scales: Floats,
    groups: Ints,  # with experts, for each: its first token, its tokens, its expert
    tokens: SizeArgument,
    lines: SizeArgument,
    inputs: SizeArgument,
    strips: SizeArgument,
    scale_block: SizeArgument,
    *,
    dtype: str,
) -> None:
    panel, tall = k.target.panel, k.target.tile_tokens
    group, wide = task // strips, STRIP * panel
    first, base = k.variable(group * GROUP), k.variable(0)
    count = k.variable((tokens - first).min(GROUP))
    with k.when(groups.given):
        first.set(groups[3 * group])
        count.set(groups[3 * group + 1])
        base.set(groups[3 * group + 2] * lines)
    line, end = (base // wide + task % strips) * wide, base + lines
    with k.when((count > 0) & (line < end)):
        strip = Strip(k, weight.of(dtype) + line * inputs, inputs, x + first * inputs)
        if dtype == FP8:
            strip.scale_by(scales, scale_block, line, end)
        whole = count - count % tall
        for index in k.range(0, STRIP):
            for token in k.range(0, whole, tall):
                strip.tile(token, tall, index, 1)
        for left in range(1, tall):
            panels = STRIP if left * STRIP <= tall else 1
            with k.when(count - whole == left):
                for index in k.range(0, STRIP, panels):
                    strip.tile(whole, left, index, panels)
        strip.finish(out + first * lines + (line - base), count, lines, bias, line, base)


class Strip:
    def __init__(self, k: Kernel, weight: Array, inputs: Value, x: Array) -> None:
        self.k, self.weight, self.inputs, self.x = k, weight, inputs, x
        self.panel = k.target.panel
        self.sums = k.local(GROUP * STRIP * self.panel)

    def scale_by(self, scales: Array, block: Value, line: Value, end: Value) -> None:
        self.scales, self.block, self.line, self.end = scales, block, line, end

    def tile(self, token: Value, tokens: int, panel: Value, panels: int) -> None:
        """So many tokens by so many panels, with every sum in a register."""
        k, inputs, size = self.k, self.inputs, self.panel
        xs = [self.x + (token + n) * inputs for n in range(tokens)]
        weights = [self.weight + (panel + n) * inputs * size for n in range(panels)]
        sums = [[k.vector() for _ in range(2 * panels)] for _ in range(tokens)]
        itemsize = NUMPY_TYPES[self.weight.dtype].itemsize
        unrolled = max(2, CACHE_LINE // (size * itemsize))
        # A short tile waits for its own weights. A tall one has time to fetch the next strip's.
        ahead = NEAR_BYTES // itemsize if panels > 1 else STRIP * inputs * size

        def step(at: Value, scales: list[Variable]) -> None:
            vectors = [half for weight in weights for half in self._halves(weight + at * size)]
            if scales:
                vectors = [vector * scale for vector, scale in zip(vectors, scales, strict=True)]
            for x, line in zip(xs, sums, strict=True):
                value = x[at].repeat(k.lanes)
                for total, vector in zip(line, vectors, strict=True):
                    total.add_product(value, vector)

        for start, end, scales in self._stretches(panel, panels):
            whole = end - (end - start) % unrolled
            for at in k.range(start, whole, unrolled):
                for weight in weights:
                    (weight + at * size + ahead).prefetch(
                        unrolled * size, level=1 if panels > 1 else 2
                    )
                for n in range(unrolled):
                    step(at + n, scales)
            for at in k.range(whole, end):
                step(at, scales)
        for n, line in enumerate(sums):
            for m, total in enumerate(line):
                self.sums[k.span(((token + n) * STRIP + panel) * size + m * k.lanes)] = total

    def finish(
        self, out: Array, tokens: Value, lines: Value, bias: Array, line: Value, base: Value
    ) -> None:
        """Add the bias, and store the lines of the strip that lie from `base` on."""
        k, size = self.k, self.panel
        is_inside = (line >= base) & (line + STRIP * size <= base + lines)
        for masked in (False, True):
            with k.when(is_inside != masked):
                for token in k.range(0, tokens):
                    for n, total in enumerate(self._in_order(self.sums + token * STRIP * size)):
                        at = k.indices(line + n * k.lanes - base)
                        mask = (at >= 0) & (at < lines) if masked else None
                        span, result = (
                            VectorSlice(k.number(n * k.lanes), k.lanes, mask),
                            Variable(total),
                        )
                        with k.when(bias.given):
                            result += (bias + line)[span]
                        (out + token * lines)[span] = result

    def _halves(self, weights: Array) -> list[Value]:
        """A panel's weights for one input. In bf16 the even lines come first, then the odd."""
        k = self.k
        if weights.dtype != "bfloat16":
            return [weights[k.span(0)], weights[k.span(k.lanes)]]
        pairs = weights.of("int32")[k.span(0)]
        return [(pairs << 16).bits_as(FLOAT), (pairs & -0x10000).bits_as(FLOAT)]

    def _in_order(self, sums: Array) -> Iterator[Value]:
        k = self.k
        for start in range(0, STRIP * self.panel, self.panel):
            a, b = sums[k.span(start)], sums[k.span(start + k.lanes)]
            if self.weight.dtype == "bfloat16":
                order = [n // 2 + n % 2 * k.lanes for n in range(self.panel)]
                a, b = a.shuffle(order[: k.lanes], b), a.shuffle(order[k.lanes :], b)
            yield from (a, b)

    def _stretches(
        self, panel: Value, panels: int
    ) -> Iterator[tuple[Number, Value, list[Variable]]]:
        """The inputs, in stretches over which each line has one scale."""
        k, inputs = self.k, self.inputs
        if self.weight.dtype != FP8:
            yield 0, inputs, []
            return
        block, line = self.block, self.line + panel * self.panel
        length = block.where(block > 0, inputs)
        for start in k.range(0, inputs, length):
            scales = [k.vector() for _ in range(2 * panels)]
            for n, scale in enumerate(scales):
                with k.when(block == 0):
                    scale.set(self.scales[k.span(line + n * k.lanes, self.end)])
                with k.when(block > 0):
                    scale.set(self.scales[(line // block * inputs + start) // block])
            yield start, start + length, scales


def embed(
    k: Kernel,
    token: Value,
    out: Floats,
    table: Floats,
    ids: Ints,
    width: SizeArgument,
    *,
    dtype: str,
) -> None:
    line, panel = ids[token], k.target.panel
    values = table.of(dtype) + line // panel * panel * width + line % panel
    for column in k.range(0, width):
        out[token * width + column] = values[column * panel]


def round_to_fp8(k: Kernel, token: Value, out: Floats, x: Floats, width: SizeArgument) -> None:
    """As `fp8.round_tokens`."""
    out, x, largest = out + token * width, x + token * width, k.vector()
    for span in k.spans(width):
        largest.set(largest.max(x[span].apply("fabs")))
    scale = (largest.fold(Value.max) / fp8.LARGEST).max(fp8.SMALLEST_SCALE)
    for span in k.spans(width):
        rounded = formats.to_fp8(x[span] * (1 / scale))
        out[span] = formats.widen(rounded, FP8, k.target.has_half) * scale
