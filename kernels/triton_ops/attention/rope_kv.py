"""What attention does to qkv: the norms, the rope and the write to the pool, and the output's gate.

    qkv      [tokens, columns] as `AttentionLayer` lays them out, or split-K partials of that
    queries  [tokens, query heads * width]

A program takes some heads of one token, each as the two halves that the rope pairs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.mixers.attention import AttentionLayer
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.tables import Tables
from sluice.kernels.triton_ops.attention.softmax import EXACT
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of
from sluice.kernels.triton_ops.rms import inverse_rms

MOST_HEADS, MOST_COLUMNS = 16, 2048  # in a program


class QkvLayout(NamedTuple):
    """Where the heads lie in qkv, and how many of them a program takes."""

    QUERY_HEADS: tl.constexpr
    KV_HEADS: tl.constexpr  # 0 if the layer stores none
    WIDTH: tl.constexpr
    QUERY_STRIDE: tl.constexpr
    KEY_COLUMN: tl.constexpr
    VALUE_COLUMN: tl.constexpr
    COLUMNS: tl.constexpr
    SPLITS: tl.constexpr
    HEADS: tl.constexpr
    PAIRS: tl.constexpr  # half the width, padded


@triton.jit
def _rope_kv(
    queries, keys, values, kv_scales, qkv, positions, slots, rope, query_scales, squares,
    query_weight, key_weight, value_weight, layout,
    QUERY_NORM: tl.constexpr, KEY_NORM: tl.constexpr, VALUE_NORM: tl.constexpr,
    ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = layout.WIDTH
    token = _token()
    head = tl.program_id(1) * layout.HEADS + tl.arange(0, layout.HEADS)[:, None]
    key, value = head - layout.QUERY_HEADS, head - layout.QUERY_HEADS - layout.KV_HEADS
    # For every head, so that the rope and the weights are loaded in the layout of the heads.
    pair = tl.arange(0, layout.PAIRS)[None, :].broadcast_to(layout.HEADS, layout.PAIRS)
    turns, is_pair = pair < ROTATED // 2, pair < WIDTH // 2
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    elif ROTATED == WIDTH:
        first, second = pair, pair + WIDTH // 2
    else:  # the columns that do not turn are paired too
        first = pair + tl.where(turns, 0, ROTATED // 2)
        second = pair + tl.where(turns, ROTATED // 2, WIDTH // 2)
    is_query, is_key = key < 0, (key >= 0) & (value < 0)
    is_value = (value >= 0) & (value < layout.KV_HEADS)
    start = tl.zeros([1, 1], tl.int32)  # of a head's weights
    if squares is not None:
        start = tl.where(is_query, head, tl.where(is_key, key, 0)) * WIDTH
    columns = start + first, start + second, is_pair
    query_gains = _gains(query_weight, columns, is_query, QUERY_NORM, squares)
    key_gains = _gains(key_weight, columns, is_key, KEY_NORM, squares)
    value_gains = _gains(value_weight, columns, is_value, VALUE_NORM, squares)
    await_inputs(OVERLAP)  # only now, as the weights are not in the cache and take longest

    position, slot = tl.load(positions + token), tl.load(slots + token)
    column = tl.where(is_key, layout.KEY_COLUMN + key * WIDTH, layout.VALUE_COLUMN + value * WIDTH)
    column = tl.where(is_query, head * layout.QUERY_STRIDE, column)
    inside = is_pair & (value < layout.KV_HEADS)
    a, b = _load(qkv, column + first, inside, layout), _load(qkv, column + second, inside, layout)
    if rope is not None:
        rope += position * ROTATED + pair
        cos, sin = tl.load(rope, turns, 1), tl.load(rope + ROTATED // 2, turns, 0)

    square = tl.sum(a * a + b * b, 1, keep_dims=True) / WIDTH
    if squares is not None:
        square = tl.where(is_value, square, tl.load(squares + 2 * token + is_key.to(tl.int32)))
    a, b = _normed(a, b, is_query, square, query_gains, QUERY_NORM)
    a, b = _normed(a, b, is_key, square, key_gains, KEY_NORM)
    value_a, value_b = _normed(a, b, is_value, square, value_gains, VALUE_NORM)
    if rope is not None:
        a, b = a * cos - b * sin, b * cos + a * sin

    scale = 1.0 if query_scales is None else tl.load(query_scales + position)
    queries += (token * layout.QUERY_HEADS + head) * WIDTH
    tl.store(queries + first, a * scale, is_pair & is_query)
    tl.store(queries + second, b * scale, is_pair & is_query)
    if layout.KV_HEADS > 0:
        place = (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * WIDTH
        keys += place + key * (BLOCK_SIZE * WIDTH)
        _store(keys + first, a, is_pair & is_key, kv_scales, 0)
        _store(keys + second, b, is_pair & is_key, kv_scales, 0)
        values += place + value * (BLOCK_SIZE * WIDTH)
        _store(values + first, value_a, is_pair & is_value, kv_scales, 1)
        _store(values + second, value_b, is_pair & is_value, kv_scales, 1)


@triton.jit
def _mean_squares(out, qkv, layout, SHARE: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    out += 2 * _token()
    queries = _mean_square(qkv, layout.QUERY_HEADS, layout.QUERY_STRIDE, layout)
    keys = _mean_square(qkv + layout.KEY_COLUMN, layout.KV_HEADS, layout.WIDTH, layout)
    tl.store(out, queries * SHARE)
    tl.store(out + 1, keys * SHARE)


@triton.jit
def _gate_heads(out, qkv, layout, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    head = tl.program_id(1) * layout.HEADS + tl.arange(0, layout.HEADS)[:, None]
    column = tl.arange(0, 2 * layout.PAIRS)[None, :]
    inside = (head < layout.QUERY_HEADS) & (column < layout.WIDTH)
    gates = _load(qkv, head * layout.QUERY_STRIDE + layout.WIDTH + column, inside, layout)
    out += (_token() * layout.QUERY_HEADS + head) * layout.WIDTH + column
    tl.store(out, tl.load(out, inside, 0) * tl.sigmoid(gates), inside)


@triton.jit
def _token():
    """Find this program's token. The last go first, while the L2 cache still has them."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)


@triton.jit
def _load(qkv, columns, inside, layout):
    """Load some columns of this program's token, in fp32."""
    qkv += _token() * layout.COLUMNS
    return load_partials(qkv + columns, inside, tl.num_programs(0) * layout.COLUMNS, layout.SPLITS)


@triton.jit
def _mean_square(x, HEADS: tl.constexpr, STRIDE: tl.constexpr, layout):
    column = tl.arange(0, 2 * layout.PAIRS)[None, :]
    total = tl.zeros([layout.HEADS, 2 * layout.PAIRS], tl.float32)
    for first in tl.static_range(0, HEADS, layout.HEADS):
        head = first + tl.arange(0, layout.HEADS)[:, None]
        heads = _load(x, head * STRIDE + column, (head < HEADS) & (column < layout.WIDTH), layout)
        total += heads * heads
    return tl.sum(total) / (HEADS * layout.WIDTH)


@triton.jit
def _gains(weight, columns, chosen, NORM: tl.constexpr, squares):
    """Load a norm's factors for both halves of a head."""
    if weight is None:
        return 1.0, 1.0
    else:
        inside = columns[2] if squares is None else columns[2] & chosen
        a, b = tl.load(weight + columns[0], inside, 0), tl.load(weight + columns[1], inside, 0)
        return a.to(tl.float32) + NORM[1], b.to(tl.float32) + NORM[1]


@triton.jit
def _normed(a, b, chosen, square, gains, NORM: tl.constexpr):
    """Norm the chosen heads. NORM is (eps, offset), or None for no norm."""
    if NORM is not None:
        factor = inverse_rms(square, NORM[0])
        a = tl.where(chosen, a * (factor * gains[0]), a)
        b = tl.where(chosen, b * (factor * gains[1]), b)
    return a, b


@triton.jit
def _store(address, x, inside, kv_scales, WHICH: tl.constexpr):
    """Store keys or values in the pool. In FP8, this is `fp8.narrow_kv`."""
    if address.dtype.element_ty.is_fp8():
        scaled = x if kv_scales is None else x * tl.div_rn(1.0, tl.load(kv_scales + WHICH))
        x = tl.where(tl.abs(x) < float("inf"), scaled, float("nan"))
    tl.store(address, x, inside)


def rope_kv(
    launch: Launcher,
    queries: Tensor,
    qkv: Tensor,
    tables: Tables,
    pool: KvPool,
    layer: AttentionLayer,
    squares: Tensor | None,
) -> None:
    layout, norms = _layout(qkv, layer), (layer.query_norm, layer.key_norm, layer.value_norm)
    heads = layout.QUERY_HEADS.value + 2 * layout.KV_HEADS.value
    launch(
        _rope_kv,
        (qkv.shape[-2], triton.cdiv(heads, layout.HEADS.value)),
        queries,
        pool.pointer(layer.keys),
        pool.pointer(layer.values),
        layer.kv_scales,
        qkv,
        tables["positions"].pointer,
        tables[layer.keys.slots].pointer,
        layer.rope,
        layer.query_scales,
        squares,
        *(norm.weight if norm else None for norm in norms),
        layout,
        *((norm.eps, norm.offset) if norm else None for norm in norms),
        ROTATED=layer.heads.width if layer.rope is None else layer.rope.shape[1],
        INTERLEAVED=layer.interleaved,
        BLOCK_SIZE=pool.layout.block_size,
        BLOCK_STRIDE=layer.keys.stride,
        **EXACT,  # qkv is in partials in some steps, which makes this another kernel
    )


def mean_squares(
    launch: Launcher, out: Tensor, qkv: Tensor, layer: AttentionLayer, share: float
) -> None:
    launch(_mean_squares, (qkv.shape[-2],), out, qkv, _layout(qkv, layer), float(share), **EXACT)


def gate_heads(launch: Launcher, out: Tensor, qkv: Tensor, layer: AttentionLayer) -> None:
    """Scale attention's result, in place, by the sigmoid of the gates in qkv."""
    layout = _layout(qkv, layer)
    grid = qkv.shape[-2], triton.cdiv(layer.heads.queries, layout.HEADS.value)
    launch(_gate_heads, grid, out, qkv, layout, **EXACT)


def _layout(qkv: Tensor, layer: AttentionLayer) -> QkvLayout:
    heads, pairs = layer.heads, triton.next_power_of_2(layer.heads.width // 2)
    sizes = (
        *(heads.queries, 0 if layer.projects == "q" else heads.kv, heads.width),
        *(layer.query_stride, layer.key_column, layer.value_column, qkv.shape[-1]),
        *(splits_of(qkv), min(MOST_COLUMNS // (2 * pairs), MOST_HEADS), pairs),
    )
    return QkvLayout(*map(tl.constexpr, sizes))
