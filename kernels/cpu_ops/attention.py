"""The rope with the write to the pool, and paged attention.

Prompts, decodes and drafts all take one path: a task is one token and the query heads that share a
KV head. It goes through its window in chunks from the window's start, with a running softmax.
So nothing about the step, or about where the blocks lie, reaches the order of a sum.
"""

import math

from sluice.kernels.cpu_ops.elementwise import copy, rotate
from sluice.kernels.cpu_ops.jit.language import (
    Array,
    Floats,
    Ints,
    Kernel,
    Real,
    SizeArgument,
    exp,
    sigmoid,
    sums,
)
from sluice.kernels.cpu_ops.jit.values import Value
from sluice.kernels.runtime.base import FP8

CHUNK = 64  # positions
SUMS_IN_REGISTERS = 12


class Paged:
    """A row's block table, which maps its positions to offsets in a region of the pool."""

    def __init__(self, blocks: Array, block_elements: Value, block_size: int, width: int) -> None:
        self.blocks, self.block_elements = blocks, block_elements
        self.block_size, self.width = block_size, width

    def offset(self, position: Value) -> Value:
        block = self.blocks[position // self.block_size]
        return block * self.block_elements + position % self.block_size * self.width


def place_heads(
    k: Kernel,
    token: Value,
    out: Floats,  # [tokens, heads * width], or else...
    region: Floats,  # ...where in the pool they go
    kv_scale: Floats,
    x: Floats,  # the first head of the first token
    token_stride: SizeArgument,
    head_stride: SizeArgument,
    heads: SizeArgument,
    positions: Ints,  # -1 in a row that is done
    rows: Ints,  # where each token's row begins in `blocks`
    blocks: Ints,
    block_elements: SizeArgument,
    rope_positions: Ints,
    rope: Floats,
    position_scales: Floats,
    is_normed: SizeArgument,
    weight: Floats,
    eps: Real,
    weight_offset: Real,
    squares: Floats,  # a column of [tokens, 2]
    *,
    width: int,
    rotated: int,
    interleaved: bool,
    block_size: int,
    dtype: str,
) -> None:
    """Norm, rotate and store a token's queries, its keys or its values."""
    position, head = positions[token], k.local(width)
    paged = Paged(blocks + rows[token], block_elements, block_size, width)
    scale = _load_scale(k, kv_scale, 0, dtype)
    for index in k.range(0, heads):
        copy(k, head, x + token * token_stride + index * head_stride, width)
        with k.when(is_normed != 0):
            square, first = k.variable(_sum_squares(k, head, width) / width), k.variable(0)
            with k.when(squares.given):
                square.set(squares[2 * token])
                first.set(index * width)
            _scale(k, head, 1 / (square + eps).apply("sqrt") + (square - square), width)  # `Norm`
            with k.when(weight.given):
                for vec in k.slices(width):
                    head[vec] *= (weight + first)[vec] + weight_offset
        with k.when(rope.given):
            rotate(k, head, rope + rope_positions[token] * rotated, rotated, interleaved)
        with k.when(position_scales.given):
            _scale(k, head, position_scales[position.max(0)], width)
        with k.when(out.given):
            copy(k, out + (token * heads + index) * width, head, width)
        with k.when(region.given & (position >= 0)):
            offset = paged.offset(position) + index * block_size * width
            _store(k, region.of(dtype) + offset, head, width, scale)


def mean_square(
    k: Kernel,
    token: Value,
    out: Floats,  # a column of [tokens, 2]
    x: Floats,
    token_stride: SizeArgument,
    head_stride: SizeArgument,
    heads: SizeArgument,
    factor: Real,  # of the sum
    *,
    width: int,
) -> None:
    total = k.variable(0.0)
    for index in k.range(0, heads):
        total += _sum_squares(k, x + token * token_stride + index * head_stride, width)
    out[2 * token] = total * factor


def gate_heads(
    k: Kernel,
    token: Value,
    out: Floats,  # [tokens, heads * width]
    gates: Floats,
    token_stride: SizeArgument,
    head_stride: SizeArgument,
    heads: SizeArgument,
    *,
    width: int,
) -> None:
    for index in k.range(0, heads):
        head = out + (token * heads + index) * width
        for vec in k.slices(width):
            head[vec] *= sigmoid((gates + token * token_stride + index * head_stride)[vec])


def _sum_squares(k: Kernel, x: Array, width: int) -> Value:
    squares = k.vector()
    for vec in k.slices(width):
        squares.add_product(x[vec], x[vec])
    return squares.sum()


def _scale(k: Kernel, x: Array, factor: Value, width: int) -> None:
    for vec in k.slices(width):
        x[vec] *= factor


def _load_scale(k: Kernel, kv_scales: Array, index: int, dtype: str) -> Value:
    """Load the scale of keys or of values. Outside FP8 it is a constant, and costs nothing."""
    if dtype != FP8:
        return k.number(1.0)
    scale = k.variable(1.0)
    with k.when(kv_scales.given):
        scale.set(kv_scales[index])
    return scale.get()


def _store(k: Kernel, vector: Array, x: Array, width: int, scale: Value) -> None:
    """Store a head's keys or values. In FP8 it rounds as `fp8.narrow_kv` does."""
    for vec in k.slices(width):
        value = x[vec]
        vector[vec] = value * (1 / scale) - (value - value) if vector.dtype == FP8 else value


def paged_attention(
    k: Kernel,
    task: Value,
    out: Floats,  # [tokens, parts * group, value_width]
    queries: Floats,  # [tokens, parts * group, width]
    positions: Ints,
    rows: Ints,
    blocks: Ints,
    block_elements: SizeArgument,
    keys: Floats,
    values: Floats,  # their vectors are as far apart as the keys'
    kv_scales: Floats,
    tokens: SizeArgument,
    parts: SizeArgument,
    part_stride: SizeArgument,  # from one KV head to the next
    scale: Real,
    chosen: Ints,  # [tokens, most]: the positions to attend to, if not all
    most: SizeArgument,
    window: SizeArgument,
    sinks: Floats,  # [parts * group]
    *,
    group: int,
    width: int,
    value_width: int,
    block_size: int,
    dtype: str,
) -> None:
    part, token = task // tokens, task % tokens
    first_head = (token * parts + part) * group
    keys, values = (region.of(dtype) + part * part_stride for region in (keys, values))
    paged = Paged(blocks + rows[token], block_elements, block_size, width)
    length = (positions[token] + 1).min(most)
    key_scale, value_scale = (_load_scale(k, kv_scales, index, dtype) for index in (0, 1))
    scale *= key_scale
    heads = Softmax(k, group, value_width)
    with k.when(sinks.given):
        for head in k.range(0, group):
            heads.tops[head], heads.totals[head] = sinks[part * group + head], 1.0
    offsets = k.local(CHUNK, "int64")
    # Within a prompt, the token before has just brought the context into the cache.
    is_cold = (token == 0) | (rows[(token - 1).max(0)] != rows[token])
    for start in k.range((length - window).max(0), length, CHUNK):
        count = (length - start).min(CHUNK)
        # The last vector repeats the last key, as memory past that may hold anything.
        for index in k.range(0, (count + k.lanes - 1) // k.lanes * k.lanes):
            position = k.variable(start + index.min(count - 1))
            with k.when(chosen.given):
                position.set(chosen[token * most + position])
            offsets[index] = offset = paged.offset(position)
            with k.when(is_cold):
                (keys + offset).prefetch(width)
        for index in k.range(0, count, k.lanes):
            vectors = [keys + offsets[index + n] for n in range(k.lanes)]
            with k.when(is_cold):
                for n in k.range(index, index + k.lanes):
                    (values + offsets[n]).prefetch(value_width)
            for head in k.range(0, group):
                scores = dots(k, queries + (first_head + head) * width, vectors, width) * scale
                scores = scores.where(k.indices(index) < count, -math.inf)
                heads.weights[k.slice(head * CHUNK + index)] = scores
        heads.weigh(count)
        heads.mix(values, offsets, count)
    heads.finish(out + first_head * value_width, value_scale)


def dots(k: Kernel, query: Array, vectors: list[Array], width: int) -> Value:
    """Compute a query's dot products with as many vectors as there are lanes."""
    totals = [k.vector() for _ in vectors]
    unrolled = (k.slice(start, width) for start in range(0, width, k.lanes))
    for vec in unrolled if width <= 8 * k.lanes else k.slices(width):
        part = query[vec]
        for total, vector in zip(totals, vectors, strict=True):
            total.add_product(part, vector[vec])
    return sums([total.get() for total in totals])


class Softmax:
    """The online softmax of some heads: the best score, and the sums relative to it."""

    def __init__(self, k: Kernel, group: int, width: int) -> None:
        self.k, self.group, self.width = k, group, width
        self.stride = -(-width // k.lanes) * k.lanes
        self.weights, self.mixed = k.local(group * CHUNK), k.local(group * self.stride)
        self.tops, self.totals, self.shrink = k.local(group), k.local(group), k.local(group)
        for head in k.range(0, group):
            self.tops[head], self.totals[head] = -math.inf, 0.0
        for start in k.range(0, group * self.stride, k.lanes):
            self.mixed[k.slice(start)] = 0.0

    def weigh(self, count: Value) -> None:
        """Turn a chunk's scores into softmax weights, in place."""
        k = self.k
        for head in k.range(0, self.group):
            weights, tops, total = (
                self.weights + head * CHUNK,
                k.vector(self.tops[head]),
                k.vector(),
            )
            for start in k.range(0, count, k.lanes):
                tops.set(weights[k.slice(start)].max(tops))
            top = tops.fold(Value.max)
            for start in k.range(0, count, k.lanes):
                weights[k.slice(start)] = weight = exp(weights[k.slice(start)] - top)
                total += weight
            self.shrink[head] = shrink = exp(self.tops[head] - top)
            self.tops[head], self.totals[head] = top, self.totals[head] * shrink + total.sum()

    def mix(self, values: Array, offsets: Array, count: Value) -> None:
        k = self.k
        heads = max(n for n in (1, 2, 3, 4) if self.group % n == 0)
        columns = min(8, SUMS_IN_REGISTERS // heads if heads < 4 else 2) * k.lanes
        whole = self.width - self.width % columns
        for head in k.range(0, self.group, heads):
            for column in k.range(0, whole, columns):
                self._mix_tile(values, offsets, count, head, heads, column, columns)
            if whole < self.width:
                rest = k.number(whole), self.width - whole
                self._mix_tile(values, offsets, count, head, heads, *rest)

    def finish(self, out: Array, value_scale: Value) -> None:
        k = self.k
        for head in k.range(0, self.group):
            total = self.totals[head]
            total = total.like(1).where(total == 0, total)  # a row that is done attends to nothing
            for vec in k.slices(self.width):
                mixed = (self.mixed + head * self.stride)[vec]
                (out + head * self.width)[vec] = mixed / total * value_scale

    def _mix_tile(
        self,
        values: Array,
        offsets: Array,
        count: Value,
        head: Value,
        heads: int,
        column: Value,
        columns: int,
    ) -> None:
        k, starts = self.k, range(0, columns, self.k.lanes)
        vectors = [self.mixed + (head + n) * self.stride + column for n in range(heads)]
        totals = [
            [k.variable(vector[k.slice(start)] * self.shrink[head + n]) for start in starts]
            for n, vector in enumerate(vectors)
        ]
        for index in k.range(0, count):
            vector = values + offsets[index] + column
            weights = [
                self.weights[(head + n) * CHUNK + index].repeat(k.lanes) for n in range(heads)
            ]
            for m, start in enumerate(starts):
                value = vector[k.slice(start, columns)]
                for n, weight in enumerate(weights):
                    totals[n][m].add_product(weight, value)
        for vector, vector_totals in zip(vectors, totals, strict=True):
            for start, total in zip(starts, vector_totals, strict=True):
                vector[k.slice(start)] = total
