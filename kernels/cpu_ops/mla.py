"""The kernels of latent attention, its indexer and its window. `attention.py` does the softmax.

The up-projection is absorbed: a query is taken into the compressed space, attends there to the
cached vectors as they are, and only its result is expanded. An input is some columns of a wider
tensor, so each comes with a stride.
"""

import math

from sluice.kernels.cpu_ops.attention import Paged, dots
from sluice.kernels.cpu_ops.elementwise import copy, rms_norm, rotate
from sluice.kernels.cpu_ops.jit.language import Floats, Ints, Kernel, Real, SizeArgument
from sluice.kernels.cpu_ops.jit.values import Value
from sluice.kernels.cpu_ops.sampler import LogitsRow
from sluice.kernels.mixers.latent import LatentHeads

COLUMNS = 8  # vectors of sums in registers


def store(
    k: Kernel,
    token: Value,
    positions: Ints,
    rows: Ints,
    blocks: Ints,
    block_elements: SizeArgument,
    region: Floats,
    compressed: Floats,
    compressed_stride: SizeArgument,
    key: Floats,
    key_stride: SizeArgument,
    rope: Floats,
    norm: Floats,
    eps: Real,
    *,
    heads: LatentHeads,
    interleaved: bool,
    block_size: int,
) -> None:
    paged = Paged(blocks + rows[token], block_elements, block_size, heads.rank + heads.rope)
    with k.when((position := positions[token]) >= 0):
        vector = region + paged.offset(position)
        rms_norm(k, vector, compressed + token * compressed_stride, norm, heads.rank, eps)
        copy(k, vector + heads.rank, key + token * key_stride, heads.rope)
        rotate(k, vector + heads.rank, rope + position * heads.rope, heads.rope, interleaved)


def absorb(
    k: Kernel,
    task: Value,
    out: Floats,  # [tokens, heads, rank + rope]
    queries: Floats,
    stride: SizeArgument,
    up: Floats,
    rope: Floats,
    positions: Ints,
    tokens: SizeArgument,
    *,
    heads: LatentHeads,
    interleaved: bool,
) -> None:
    head, token, rank = task // tokens, task % tokens, heads.rank
    query = queries + token * stride + head * (heads.plain + heads.rope)
    out += (token * heads.queries + head) * (rank + heads.rope)
    up += head * (heads.plain + heads.value) * rank
    for first in range(0, rank, COLUMNS * k.lanes):
        slices = [k.slice(n, rank) for n in range(first, rank, k.lanes)[:COLUMNS]]
        totals = [k.vector() for _ in slices]
        for feature in k.range(0, heads.plain):
            for total, vec in zip(totals, slices, strict=True):
                total.add_product(query[feature], (up + feature * rank)[vec])
        for total, vec in zip(totals, slices, strict=True):
            out[vec] = total
    copy(k, out + rank, query + heads.plain, heads.rope)
    rotate(k, out + rank, rope + positions[token].max(0) * heads.rope, heads.rope, interleaved)


def expand(
    k: Kernel,
    task: Value,
    out: Floats,
    mixed: Floats,  # [tokens, heads, rank]
    up: Floats,
    tokens: SizeArgument,
    *,
    heads: LatentHeads,
) -> None:
    head, rank = task // tokens, heads.rank
    index = task % tokens * heads.queries + head
    up += (head * (heads.plain + heads.value) + heads.plain) * rank
    for vec in k.slices(heads.value):
        vectors = [up + (vec.start + n).min(heads.value - 1) * rank for n in range(k.lanes)]
        (out + index * heads.value)[vec] = dots(k, mixed + index * rank, vectors, rank)


def store_index_key(
    k: Kernel,
    token: Value,
    positions: Ints,
    rows: Ints,
    blocks: Ints,
    block_elements: SizeArgument,
    region: Floats,
    key: Floats,
    stride: SizeArgument,
    rope: Floats,
    norm: Floats,
    bias: Floats,
    eps: Real,
    *,
    width: int,
    rotated: int,
    interleaved: bool,
    block_size: int,
) -> None:
    paged, key = (
        Paged(blocks + rows[token], block_elements, block_size, width),
        key + token * stride,
    )
    with k.when((position := positions[token]) >= 0):
        vector, total = region + paged.offset(position), k.vector()
        for vec in k.slices(width):
            total += key[vec]
        mean = total.sum() / width
        for vec in k.slices(width):
            vector[vec] = key[vec] - mean
        rms_norm(k, vector, vector, norm, width, eps)
        for vec in k.slices(width):
            vector[vec] += bias[vec]
        rotate(k, vector, rope + position * rotated, rotated, interleaved)


def index(
    k: Kernel,
    token: Value,
    positions: Ints,
    rows: Ints,
    blocks: Ints,
    block_elements: SizeArgument,
    region: Floats,
    out: Ints,  # [tokens, most], in rising order
    queries: Floats,
    query_stride: SizeArgument,
    weights: Floats,
    weight_stride: SizeArgument,
    rope: Floats,
    scratch: Floats,  # a context for each thread
    context: SizeArgument,
    most: SizeArgument,
    *,
    heads: int,
    width: int,
    rotated: int,
    interleaved: bool,
    block_size: int,
) -> None:
    position, out = positions[token], out + token * most
    paged = Paged(blocks + rows[token], block_elements, block_size, width)
    with k.when(position < most):
        for place in k.range(0, position + 1):
            out[place] = place
    with k.when(position >= most):
        own, scores = (
            k.local(heads * width),
            LogitsRow(k, scratch + k.thread * context, position + 1),
        )
        copy(k, own, queries + token * query_stride, heads * width)
        for head in k.range(0, heads):
            rotate(k, own + head * width, rope + position * rotated, rotated, interleaved)
        for vec in k.slices(scores.size):
            vectors = [region + paged.offset((vec.start + n).min(position)) for n in range(k.lanes)]
            total = k.vector()
            for head in k.range(0, heads):
                matches = dots(k, own + head * width, vectors, width).max(0)
                total.add_product(weights[token * weight_stride + head], matches)
            scores.values[vec] = total
        scores.clamp()
        scores.keep_best(most)
        count = k.variable(0)
        for place in k.range(0, scores.size):
            with k.when(scores.values[place] > -math.inf):
                out[count] = place
                count += 1


def window(k: Kernel, token: Value, out: Ints, positions: Ints, most: SizeArgument) -> None:
    first = (positions[token] + 1 - most).max(0)
    for place in k.range(0, positions[token] + 1 - first):
        out[token * most + place] = first + place
