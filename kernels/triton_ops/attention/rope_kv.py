"""The norm of queries and keys, the rope, and the write to the pool, in one pass over qkv.

    qkv      [tokens, (query heads + 2 * kv heads) * width], or split-K partials of that
    queries  [tokens, query heads * width]

A program takes some heads of one token, each as the two halves that the rope pairs.
"""

import triton
import triton.language as tl

from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.tables import Tables
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of
from sluice.kernels.triton_ops.step.norm import inverse_rms

HEADS = 16  # in a program


@triton.jit
def _rope_kv(
    queries, keys, values, kv_scales, qkv, positions, slots, rope, query_norm, key_norm,
    EPS: tl.constexpr, INTERLEAVED: tl.constexpr, QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + WIDTH // 2
    is_pair = pair < WIDTH // 2
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    inside = is_pair & (head < QUERY_HEADS + 2 * KV_HEADS)

    qkv += (token * (QUERY_HEADS + 2 * KV_HEADS) + head) * WIDTH
    split_size = tl.num_programs(0) * ((QUERY_HEADS + 2 * KV_HEADS) * WIDTH)
    raw_a = load_partials(qkv + first, inside, split_size, SPLITS)
    raw_b = load_partials(qkv + second, inside, split_size, SPLITS)
    slot = tl.load(slots + token)
    rope += tl.load(positions + token) * WIDTH + pair
    cos, sin = tl.load(rope, is_pair, 0), tl.load(rope + WIDTH // 2, is_pair, 0)

    a, b = raw_a, raw_b
    if query_norm is not None:
        scale = inverse_rms(tl.sum(a * a + b * b, 1, keep_dims=True) / WIDTH, EPS)
        a *= scale * _either(is_query, query_norm + first, key_norm + first, is_pair)
        b *= scale * _either(is_query, query_norm + second, key_norm + second, is_pair)
    a, b = a * cos - b * sin, b * cos + a * sin

    queries += (token * QUERY_HEADS + head) * WIDTH
    tl.store(queries + first, a, inside & is_query)
    tl.store(queries + second, b, inside & is_query)
    if keys.dtype.element_ty.is_fp8():
        a, b = _before_fp8(a, kv_scales, 0), _before_fp8(b, kv_scales, 0)
        raw_a, raw_b = _before_fp8(raw_a, kv_scales, 1), _before_fp8(raw_b, kv_scales, 1)
    place = (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * WIDTH
    keys += place + (head - QUERY_HEADS) * (BLOCK_SIZE * WIDTH)
    tl.store(keys + first, a, inside & ~is_query & ~is_value)
    tl.store(keys + second, b, inside & ~is_query & ~is_value)
    values += place + (head - QUERY_HEADS - KV_HEADS) * (BLOCK_SIZE * WIDTH)
    tl.store(values + first, raw_a, inside & is_value)
    tl.store(values + second, raw_b, inside & is_value)


@triton.jit
def _before_fp8(x, kv_scales, WHICH: tl.constexpr):
    """Scale keys or values for an FP8 pool. With the store's rounding, this is `fp8.narrow_kv`."""
    scaled = x if kv_scales is None else x * tl.div_rn(1.0, tl.load(kv_scales + WHICH))
    return tl.where(tl.abs(x) < float("inf"), scaled, float("nan"))


@triton.jit
def _either(condition, this, that, mask):
    return tl.where(condition, tl.load(this, mask, 0), tl.load(that, mask, 0)).to(tl.float32)


def rope_kv(
    launch: Launcher,
    queries: Tensor,
    qkv: Tensor,
    tables: Tables,
    pool: KvPool,
    layer: AttentionLayer,
    heads: Heads,
) -> None:
    query_norm, key_norm = layer.query_norm, layer.key_norm
    launch(
        _rope_kv,
        (qkv.shape[-2], triton.cdiv(heads.queries + 2 * heads.kv, HEADS)),
        queries,
        pool.pointer(layer.keys),
        pool.pointer(layer.values),
        layer.kv_scales,
        qkv,
        tables["positions"].pointer,
        tables["slots"].pointer,
        layer.rope,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        EPS=query_norm.eps if query_norm else 0.0,
        INTERLEAVED=layer.interleaved,
        QUERY_HEADS=heads.queries,
        KV_HEADS=heads.kv,
        WIDTH=heads.width,
        BLOCK_SIZE=pool.layout.block_size,
        BLOCK_STRIDE=pool.layout.block_elements,
        HEADS=HEADS,
        PAIRS=triton.next_power_of_2(heads.width // 2),
        SPLITS=splits_of(qkv),
    )
