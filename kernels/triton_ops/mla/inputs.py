"""The inputs of latent attention and the indexer: norms, ropes and the writes to the KV pool.

One program takes one token. Inputs are `Columns`, so each comes with its stride and its start.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.layers import Columns, Norm
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.mla.paging import Paging, place_of
from sluice.kernels.triton_ops.rms import inverse_rms


class InputSlice(NamedTuple):
    """`Columns` as a kernel's argument, with compile-time sizes."""

    of: Tensor
    STRIDE: tl.constexpr
    START: tl.constexpr
    WIDTH: tl.constexpr


def input_slice(x: Columns) -> InputSlice:
    return InputSlice(x.of, *map(tl.constexpr, (x.of.shape[1], x.start, x.width)))


class RopeTable(NamedTuple):
    """The rope's table as a kernel's argument, with compile-time sizes."""

    table: Tensor
    WIDTH: tl.constexpr
    INTERLEAVED: tl.constexpr


def _rope(layer: LatentLayer | Indexer) -> RopeTable:
    return RopeTable(layer.rope, tl.constexpr(layer.rope.shape[1]), tl.constexpr(layer.interleaved))


@triton.jit
def token_start(x, token):
    return x.of + token.to(tl.int64) * x.STRIDE + x.START


@triton.jit
def _turn(rope, position, column):
    """Find each column's cosine, signed sine and partner column in the rope."""
    HALF: tl.constexpr = rope.WIDTH // 2
    if rope.INTERLEAVED:
        pair, partner, sign = column // 2, column ^ 1, column % 2 * 2 - 1
    else:
        pair, partner, sign = column % HALF, (column + HALF) % rope.WIDTH, column // HALF * 2 - 1
    angle, turns = rope.table + position * rope.WIDTH + pair, column < rope.WIDTH
    return tl.load(angle, turns, 1), tl.load(angle + HALF, turns, 0) * sign, partner


@triton.jit
def _rotated(first, column, inside, turn):
    cos, sin, partner = turn
    return tl.load(first + column, inside, 0) * cos + tl.load(first + partner, inside, 0) * sin


@triton.jit
def _store_normed(out, x, token, weight, EPS: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(x.WIDTH))
    inside = column < x.WIDTH
    values = tl.load(token_start(x, token) + column, inside, 0).to(tl.float32)
    values *= inverse_rms(tl.sum(values * values) / x.WIDTH, EPS)
    tl.store(out + column, values * tl.load(weight + column, inside, 0), inside)


@triton.jit
def _norm(out, x, weight, EPS: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    token = tl.program_id(0)
    _store_normed(out + token.to(tl.int64) * x.WIDTH, x, token, weight, EPS)


def norm(launch: Launcher, out: Tensor, x: Columns, norm: Norm) -> None:
    launch(_norm, (out.shape[0],), out, input_slice(x), norm.weight, norm.eps)


@triton.jit
def _latent_inputs(
    absorbed, latent, queries, compressed, rope_key, weight, rope, paging,
    EPS: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    RANK: tl.constexpr = compressed.WIDTH
    HEAD_DIM: tl.constexpr = RANK + rope.WIDTH
    await_inputs(OVERLAP)
    token = tl.program_id(0)
    latent += place_of(paging, tl.load(paging.slots + token), HEAD_DIM)
    _store_normed(latent, compressed, token, weight, EPS)
    column = tl.arange(0, triton.next_power_of_2(rope.WIDTH))[None, :]
    inside = column < rope.WIDTH
    turn = _turn(rope, tl.load(paging.positions + token), column)
    key = _rotated(token_start(rope_key, token), column, inside, turn)
    tl.store(latent + RANK + column, key, inside)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    first = token_start(queries, token) + (head + 1) * (queries.WIDTH // HEADS) - rope.WIDTH
    absorbed += (token.to(tl.int64) * HEADS + head) * HEAD_DIM + RANK + column
    tl.store(
        absorbed, _rotated(first, column, inside & (head < HEADS), turn), inside & (head < HEADS)
    )


def latent_inputs(
    launch: Launcher,
    absorbed: Tensor,
    latent: Pointer,
    inputs: tuple[Columns, Columns, Columns],
    layer: LatentLayer,
    heads: LatentHeads,
    paging: Paging,
) -> None:
    """Write the KV pool, and the rotated part of `absorbed` [tokens, heads * (rank + rope)].

    `inputs` are the queries, the compressed KV and the rope key.
    """
    launch(
        _latent_inputs, (absorbed.shape[0],), absorbed, latent, *map(input_slice, inputs),
        layer.norm.weight, _rope(layer), paging, layer.norm.eps, heads.queries, num_warps=8,
    )  # fmt: skip


@triton.jit
def _index_inputs(
    rotated, keys, queries, key, weight, bias, rope, paging,
    EPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = key.WIDTH
    await_inputs(OVERLAP)
    token = tl.program_id(0)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inside = column < WIDTH
    cos, sin, partner = _turn(rope, tl.load(paging.positions + token), column)

    own = tl.load(token_start(key, token) + column, inside, 0).to(tl.float32)
    other = tl.load(token_start(key, token) + partner, inside, 0).to(tl.float32)
    mean = tl.sum(own) / WIDTH
    own, other = tl.where(inside, own - mean, 0), other - mean
    scale = inverse_rms(tl.sum(own * own) / WIDTH, EPS)
    own = own * scale * tl.load(weight + column, inside, 0) + tl.load(bias + column, inside, 0)
    other *= scale * tl.load(weight + partner, inside, 0)
    other += tl.load(bias + partner, inside, 0)
    keys += place_of(paging, tl.load(paging.slots + token), WIDTH)
    tl.store(keys + column, own * cos + other * sin, inside)

    first = tl.arange(0, triton.next_power_of_2(queries.WIDTH // WIDTH))[:, None] * WIDTH
    present = inside & (first < queries.WIDTH)
    result = _rotated(token_start(queries, token) + first, column, present, (cos, sin, partner))
    tl.store(rotated + token.to(tl.int64) * queries.WIDTH + first + column, result, present)


def index_inputs(
    launch: Launcher,
    rotated: Tensor,
    keys: Pointer,
    queries: Columns,
    key: Columns,
    indexer: Indexer,
    paging: Paging,
) -> None:
    """Write the key to the pool, and the queries to `rotated` [tokens, heads * width]."""
    launch(
        _index_inputs, (rotated.shape[0],), rotated, keys, input_slice(queries), input_slice(key),
        indexer.key_norm.weight, indexer.key_bias, _rope(indexer), paging, indexer.key_norm.eps,
        num_warps=8,
    )  # fmt: skip
