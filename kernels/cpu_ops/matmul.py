"""The CPU's matmul: x [tokens, inputs] times a packed weight, accumulated in fp32.

Each lane of a vector is one output, and it adds its products in the order of the inputs. No sum is
ever split, so tiles and tasks can be cut to suit the batch without changing a bit.

A task is a group of tokens, whose inputs stay in the second-level cache, and a strip of the weight.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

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
from sluice.kernels.cpu_ops.jit.values import FLOAT, INT, Number, Value, Variable
from sluice.kernels.cpu_ops.packed import STRIP
from sluice.kernels.four_bit import E5M3_OFFSET, E5M3_SHIFT, FP4_UNIT
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.shared.model.weight_formats import BAND, FourBit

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
    factors: Floats,
    *,
    dtype: str,
    four_bit: FourBit | None = None,
) -> None:
    tall, wide = k.target.tile_tokens, STRIP * k.target.panel
    first, count, expert = _find_group(k, task // strips, groups, tokens)
    base = expert * rows
    row, end = (base // wide + task % strips) * wide, base + rows
    with k.when((count > 0) & (row < end)):
        kind = partial(FourBitStrip, four_bit, factors) if four_bit else Strip
        strip = kind(k, weight.of(dtype), row, inputs, x + first * inputs)
        if dtype == FP8 or four_bit:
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


def _find_group(k: Kernel, group: Value, groups: Array, tokens: Value) -> tuple[Value, ...]:
    """Return a group's first token, its number of tokens and its expert."""
    first, expert = k.variable(group * GROUP), k.variable(0)
    count = k.variable((tokens - first).min(GROUP))
    with k.when(groups.given):
        for column, value in enumerate((first, count, expert)):
            value.set(groups[3 * group + column])
    return first, count, expert


class Strip:
    """One task's product: a group of tokens times STRIP panels of the weight."""

    CODES = 1  # inputs in an element of the weight

    def __init__(self, k: Kernel, weight: Array, row: Value, inputs: Value, x: Array) -> None:
        self.k, self.inputs, self.x = k, inputs, x
        self.width = inputs // self.CODES
        self.weight = weight + row * self.width
        self.panel = k.target.panel
        self.sums = k.local(GROUP * STRIP * self.panel)

    def scale_by(self, scales: Array, block: Value, row: Value, end: Value) -> None:
        self.scales, self.block, self.row, self.end = scales, block, row, end

    def tile(self, token: Value, tokens: int, panel: Value, panels: int) -> None:
        """Multiply a tile of tokens by some panels, with every sum in a register."""
        k, inputs, size = self.k, self.inputs, self.panel
        xs = [self.x + (token + n) * inputs for n in range(tokens)]
        weights = [self.weight + (panel + n) * self.width * size for n in range(panels)]
        sums = [[k.vector() for _ in range(2 * panels)] for _ in range(tokens)]
        itemsize = NUMPY_TYPES[self.weight.dtype].itemsize
        unrolled = max(2, CACHE_LINE // (size * itemsize))
        # A short tile waits for its own weights. A tall one has time to fetch the next strip's.
        ahead = NEAR_BYTES // itemsize if panels > 1 else STRIP * self.width * size

        def step(at: Value, scales: Sequence[Value]) -> None:
            vectors = self._load(weights, at, scales)
            for x, row in zip(xs, sums, strict=True):
                value = x[at].repeat(k.lanes)
                for total, vector in zip(row, vectors, strict=True):
                    total.add_product(value, vector)

        for start, end, scales in self._stretches(panel, panels):
            whole = end - (end - start) % unrolled
            for at in k.range(start, whole, unrolled):
                for weight in weights:
                    (weight + at // self.CODES * size + ahead).prefetch(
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

    def _load(self, weights: list[Array], at: Value, scales: Sequence[Value]) -> list[Value]:
        """Load some panels' weights for one input, in fp32."""
        vectors = [half for weight in weights for half in self._halves(weight + at * self.panel)]
        if scales:
            vectors = [vector * scale for vector, scale in zip(vectors, scales, strict=True)]
        return vectors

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
    ) -> Iterator[tuple[Number, Value, Sequence[Value]]]:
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


class FourBitStrip(Strip):
    """The same, over the words of kernels/four_bit.py. A stretch is a group."""

    CODES = 8

    def __init__(self, format: FourBit, factors: Array, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.format, self.factors = format, factors

    def _load(self, weights: list[Array], at: Value, scales: Sequence[Value]) -> list[Value]:
        word, shift = at // 32 * 4 + at // 2 % 4, at // 8 % 4 * 4 + at % 2 * 16
        vectors = []
        for n, words in enumerate(super()._load(weights, word, [])):
            code, scale, zero = words >> shift & 15, scales[2 * n], scales[2 * n + 1]
            if self.format.kind == "fp4":  # 0 and 0.5 are apart, as subnormals are slow
                size = code & 7
                bits = (size * 0x3F000000).where(size < 2, size + 252 << 22) | (code & 8) << 28
                vectors.append(bits.bits_as(FLOAT) * scale)
            else:
                vectors.append((code.to(FLOAT) - zero) * scale)
        return vectors

    def _stretches(
        self, panel: Value, panels: int
    ) -> Iterator[tuple[Number, Value, Sequence[Value]]]:
        """Yield each group, with a scale and then a zero point for each vector of rows."""
        k, size = self.k, self.format.group
        rows = [self.row + panel * self.panel + n * k.lanes for n in range(2 * panels)]
        rows = [row.min(self.end - k.lanes) for row in rows]  # the last strip may reach further
        for start in k.range(0, self.inputs, size):
            yield start, start + size, [one for row in rows for one in self._scale_of(row, start)]

    def _scale_of(self, row: Value, start: Value) -> tuple[Value, Value]:
        k, kind = self.k, self.format.kind
        at = (row // BAND * self.inputs + start) // self.format.group * BAND + row % BAND
        if kind == "asymmetric":
            first, second = self.scales[k.slice(2 * at)], self.scales[k.slice(2 * at + k.lanes)]
            scale, zero = (first.shuffle(range(n, 2 * k.lanes, 2), second) for n in range(2))
            return scale, zero
        if kind == "symmetric":
            return self.scales[k.slice(at)], k.number(8.0)
        stored = self.scales.of(FP8).stored(k.slice(at)).to(INT, signed=False)  # as bytes
        scale = (stored + E5M3_OFFSET << E5M3_SHIFT).bits_as(FLOAT) * FP4_UNIT
        return scale * self.factors[k.slice(row)], k.number(0.0)


def reorder(
    k: Kernel,
    group: Value,
    out: Floats,
    x: Floats,  # [ranks, tokens, inputs]
    order: Ints,  # so many `parts` for each expert
    groups: Ints,
    tokens: SizeArgument,
    inputs: SizeArgument,
    parts: SizeArgument,
) -> None:
    """Copy a group's inputs in the order of its 4-bit weight's columns."""
    first, count, expert = _find_group(k, group, groups, tokens)
    for token in k.range(first, first + count):
        for column in k.range(0, inputs):
            source = order[expert * parts * inputs + column]
            value = x[(source // inputs * tokens + token) * inputs + source % inputs]
            out[token * inputs + column] = value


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
