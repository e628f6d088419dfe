"""The CPU's matmul: x [tokens, inputs] times a packed weight, accumulated in fp32.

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
    Real,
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
    out: Floats,  # [tokens, rows]
    x: Floats,
    weight: Floats,
    bias: Floats,
    scales: Floats,
    groups: Ints,  # with experts, for each: its first token, its tokens, its expert
    tokens: SizeArgument,
    rows: SizeArgument,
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
        base.set(groups[3 * group + 2] * rows)
    row, end = (base // wide + task % strips) * wide, base + rows
    with k.when((count > 0) & (row < end)):
        strip = Strip(k, weight.of(dtype) + row * inputs, inputs, x + first * inputs)
        if dtype == FP8:
            strip.scale_by(scales, scale_block, row, end)
        whole = count - count % tall
        for index in k.range(0, STRIP):
            for token in k.range(0, whole, tall):
                strip.tile(token, tall, index, 1)
        for left in range(1, tall):
            panels = STRIP if left * STRIP <= tall else 1
            with k.when(count - whole == left):
                for index in k.range(0, STRIP, panels):
                    strip.tile(whole, left, index, panels)
        strip.finish(out + first * rows + (row - base), count, rows, bias, row, base)


class Strip:
    """One task's product: a group of tokens times STRIP panels of the weight."""

    def __init__(self, k: Kernel, weight: Array, inputs: Value, x: Array) -> None:
        self.k, self.weight, self.inputs, self.x = k, weight, inputs, x
        self.panel = k.target.panel
        self.sums = k.local(GROUP * STRIP * self.panel)

    def scale_by(self, scales: Array, block: Value, row: Value, end: Value) -> None:
        self.scales, self.block, self.row, self.end = scales, block, row, end

    def tile(self, token: Value, tokens: int, panel: Value, panels: int) -> None:
        """Multiply a tile of tokens by some panels, with every sum in a register."""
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
            for x, row in zip(xs, sums, strict=True):
                value = x[at].repeat(k.lanes)
                for total, vector in zip(row, vectors, strict=True):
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
        for n, row in enumerate(sums):
            for m, total in enumerate(row):
                self.sums[k.slice(((token + n) * STRIP + panel) * size + m * k.lanes)] = total

    def finish(
        self, out: Array, tokens: Value, rows: Value, bias: Array, row: Value, base: Value
    ) -> None:
        """Add the bias, and store the rows of the strip that lie from `base` on."""
        k, size = self.k, self.panel
        is_inside = (row >= base) & (row + STRIP * size <= base + rows)
        for masked in (False, True):
            with k.when(is_inside != masked):
                for token in k.range(0, tokens):
                    for n, total in enumerate(self._in_order(self.sums + token * STRIP * size)):
                        at = k.indices(row + n * k.lanes - base)
                        mask = (at >= 0) & (at < rows) if masked else None
                        vec, result = (
                            VectorSlice(k.number(n * k.lanes), k.lanes, mask),
                            Variable(total),
                        )
                        with k.when(bias.given):
                            result += (bias + row)[vec]
                        (out + token * rows)[vec] = result

    def _halves(self, weights: Array) -> list[Value]:
        """Load a panel's weights for one input. In bf16 the even rows come first, then the odd."""
        k = self.k
        if weights.dtype != "bfloat16":
            return [weights[k.slice(0)], weights[k.slice(k.lanes)]]
        pairs = weights.of("int32")[k.slice(0)]
        return [(pairs << 16).bits_as(FLOAT), (pairs & -0x10000).bits_as(FLOAT)]

    def _in_order(self, sums: Array) -> Iterator[Value]:
        k = self.k
        for start in range(0, STRIP * self.panel, self.panel):
            a, b = sums[k.slice(start)], sums[k.slice(start + k.lanes)]
            if self.weight.dtype == "bfloat16":
                order = [n // 2 + n % 2 * k.lanes for n in range(self.panel)]
                a, b = a.shuffle(order[: k.lanes], b), a.shuffle(order[k.lanes :], b)
            yield from (a, b)

    def _stretches(
        self, panel: Value, panels: int
    ) -> Iterator[tuple[Number, Value, list[Variable]]]:
        """Yield ranges of the inputs over which each weight row has one scale, with the scales."""
        k, inputs = self.k, self.inputs
        if self.weight.dtype != FP8:
            yield 0, inputs, []
            return
        block, row = self.block, self.row + panel * self.panel
        length = block.where(block > 0, inputs)
        for start in k.range(0, inputs, length):
            scales = [k.vector() for _ in range(2 * panels)]
            for n, scale in enumerate(scales):
                with k.when(block == 0):
                    scale.set(self.scales[k.slice(row + n * k.lanes, self.end)])
                with k.when(block > 0):
                    scale.set(self.scales[(row // block * inputs + start) // block])
            yield start, start + length, scales


def embed(
    k: Kernel,
    token: Value,
    out: Floats,
    table: Floats,
    ids: Ints,
    width: SizeArgument,
    scale: Real,
    *,
    dtype: str,
) -> None:
    row, panel = ids[token], k.target.panel
    values = table.of(dtype) + row // panel * panel * width + row % panel
    for column in k.range(0, width):
        out[token * width + column] = values[column * panel] * scale


def round_to_fp8(k: Kernel, token: Value, out: Floats, x: Floats, width: SizeArgument) -> None:
    """Round a token's input as `fp8.round_tokens` does."""
    out, x, largest = out + token * width, x + token * width, k.vector()
    for vec in k.slices(width):
        largest.set(largest.max(x[vec].apply("fabs")))
    scale = (largest.fold(Value.max) / fp8.LARGEST).max(fp8.SMALLEST_SCALE)
    for vec in k.slices(width):
        rounded = formats.to_fp8(x[vec] * (1 / scale))
        out[vec] = formats.widen(rounded, FP8, k.target.has_half) * scale
