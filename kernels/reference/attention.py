"""Grouped-query attention in Paddle, for the CPU, in fp32. The pool is read through NumPy."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import paddle

from sluice.kernels import fp8
from sluice.kernels.layers import Norm
from sluice.kernels.mixers.attention import AttentionLayer, Heads, Queries
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.reference.arrays import to_paddle
from sluice.kernels.reference.op_set import PaddleBatch
from sluice.kernels.reference.places import Places, region_view
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import NULL_BLOCK, Region
from sluice.kernels.state.tables import Tables

GATHER_TOKENS = 16384  # runs attend together until their gathered contexts reach this many tokens


@dataclass
class AttentionBatch:
    """Runs with the same count and similar contexts, which attend in one batched matmul."""

    tokens: Tensor  # [runs * count], among the step's
    rows: np.ndarray  # [runs, 1]
    positions: np.ndarray  # [runs, context], of the keys
    mask: Tensor  # [runs, 1, 1, count, context], added to the scores


class PaddleAttention(Mixer[Heads]):
    """The reference form of grouped-query attention."""

    def mean_squares(self, qkv: Tensor, layer: AttentionLayer, share: float = 1) -> Tensor:
        queries, keys = self._queries(qkv, layer), self._kv_heads(qkv, layer.key_column)
        return paddle.stack([(x * x).mean(axis=[1, 2]) for x in (queries, keys)], axis=1) * share

    def rope_kv(
        self, batch: PaddleBatch, qkv: Tensor, layer: AttentionLayer, squares: Tensor | None = None
    ) -> Queries:
        positions, (key_scale, value_scale) = batch.at.rope_positions, _kv_scales(layer)
        squares = (None, None) if squares is None else paddle.unbind(squares, axis=1)
        if layer.projects != "q":
            keys = _normed(self._kv_heads(qkv, layer.key_column), layer.key_norm, squares[1])
            keys = rotate(keys, layer.rope, positions, layer.interleaved)
            write(self.ops.tables, batch, layer.keys, keys, key_scale)
            values = _normed(self._kv_heads(qkv, layer.value_column), layer.value_norm)
            write(self.ops.tables, batch, layer.values, values, value_scale)
        queries = _normed(self._queries(qkv, layer), layer.query_norm, squares[0])
        queries = rotate(queries, layer.rope, positions, layer.interleaved)
        if layer.query_scales is not None:
            scales = paddle.gather(layer.query_scales, to_paddle(positions))
            queries = queries * scales.reshape([-1, 1, 1])
        return (queries, qkv) if layer.gated else queries

    def attention(self, batch: PaddleBatch, queries: Queries, layer: AttentionLayer) -> Tensor:
        if not layer.gated:
            return self._attend(batch, queries, layer)
        out, gates = self._attend(batch, queries[0], layer), self._queries(queries[1], layer, 1)
        return out * paddle.nn.functional.sigmoid(gates).reshape(out.shape)

    def _queries(self, qkv: Tensor, layer: AttentionLayer, part: int = 0) -> Tensor:
        """Cut the queries out of qkv, or as part 1 their gates."""
        shape = [qkv.shape[0], self.spec.queries, -1, self.spec.width]
        return qkv[:, : layer.key_column].contiguous().reshape(shape)[:, :, part].contiguous()

    def _kv_heads(self, qkv: Tensor, column: int) -> Tensor:
        kv, width = self.spec.kv, self.spec.width
        return qkv[:, column : column + kv * width].contiguous().reshape([-1, kv, width])

    def _attend(self, batch: PaddleBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        kv, size, width = self.spec.kv, self.spec.group, self.spec.width
        if self.spec not in batch.plans:
            batch.plans[self.spec] = self._plan(batch.at)
        out = paddle.zeros([queries.shape[0], kv * size * width])
        for group in batch.plans[self.spec]:
            runs, _, _, count, context = group.mask.shape
            keys, values = (
                read(self.ops.tables, batch, region, group.rows, group.positions, scale)
                for region, scale in zip((layer.keys, layer.values), _kv_scales(layer), strict=True)
            )
            q = paddle.gather(queries, group.tokens).reshape([runs, count, kv, size, width])
            q = q.transpose([0, 2, 3, 1, 4]).reshape([runs, kv, -1, width]) * layer.score_scale
            scores = paddle.matmul(q, keys, transpose_y=True).reshape([runs, kv, size, count, -1])
            weights = _softmax(scores + group.mask, layer.sinks)
            mixed = paddle.matmul(weights.reshape([runs, kv, -1, context]), values)
            mixed = mixed.reshape([runs, kv, size, count, width]).transpose([0, 3, 1, 2, 4])
            out.scatter_(group.tokens, mixed.reshape([runs * count, -1]))
        return out

    def _plan(self, at: Places) -> list[AttentionBatch]:
        alike = defaultdict(list)
        for run in np.flatnonzero(at.live).tolist():
            alike[at.counts[run], int(at.computed[run] + at.counts[run]).bit_length()].append(run)
        groups = []
        for (count, context_bits), runs in alike.items():
            size = max(1, GATHER_TOKENS >> context_bits)
            for first in range(0, len(runs), size):
                groups.append(self._group(at, runs[first : first + size], count))
        return groups

    def _group(self, at: Places, runs: list[int], count: int) -> AttentionBatch:
        queries = at.computed[runs, None] + np.arange(count)
        window = self.spec.window or self.ops.bounds.context
        first = np.maximum(queries[:, :1] - window + 1, 0)
        keys = first + np.arange((queries[:, -1:] - first).max() + 1)
        behind = queries[..., None] - keys[:, None]
        mask = np.where((behind >= 0) & (behind < window), np.float32(0), -np.inf)
        return AttentionBatch(
            to_paddle((at.starts[runs, None] + np.arange(count)).ravel()),
            at.rows[runs, None],
            # A shorter row repeats its last key: a mask could not hide a NaN in unwritten memory.
            np.minimum(keys, queries[:, -1:]),
            to_paddle(mask[:, None, None]),
        )


def read(
    tables: Tables,
    batch: PaddleBatch,
    region: Region,
    rows: np.ndarray,
    positions: np.ndarray,
    scale: float = 1,
) -> Tensor:
    """Gather some rows' positions [..., count] from a region, as [..., heads, count, width]."""
    block, offset = np.divmod(positions, batch.pool.layout.block_size)
    blocks = tables.host_view(region.blocks)[rows, block]
    values = region_view(batch.pool, region)[blocks, :, offset].swapaxes(-2, -3)
    return to_paddle(fp8.widen(values) * scale if values.itemsize == 1 else values)


def write(
    tables: Tables, batch: PaddleBatch, region: Region, values: Tensor, scale: float = 1
) -> None:
    """Store the step's vectors [tokens, heads, width] in a region."""
    at, view = batch.at, region_view(batch.pool, region)
    block, offset = np.divmod(at.positions, batch.pool.layout.block_size)
    blocks = np.where(
        at.token_live, tables.host_view(region.blocks)[at.token_rows, block], NULL_BLOCK
    )
    stored = values.numpy()
    if view.itemsize == 1:
        stored = fp8.narrow_kv(stored, np.float32(scale))
    view[blocks, :, offset] = stored


def rotate(x: Tensor, rope: Tensor | None, positions: np.ndarray, interleaved: bool) -> Tensor:
    """Rotate the first columns of x [tokens, heads, width], as many as the rope's table has."""
    if rope is None:
        return x
    if (width := rope.shape[1]) < x.shape[2]:
        first, rest = paddle.split(x, [width, x.shape[2] - width], axis=2)
        return paddle.concat([rotate(first, rope, positions, interleaved), rest], axis=2)
    cos, sin = paddle.split(paddle.gather(rope, to_paddle(positions)).unsqueeze(1), 2, axis=2)
    if interleaved:
        a, b = paddle.unbind(x.reshape([*x.shape[:2], -1, 2]), axis=3)
        return paddle.stack([a * cos - b * sin, b * cos + a * sin], axis=3).reshape(x.shape)
    a, b = paddle.split(x, 2, axis=2)
    return paddle.concat([a * cos - b * sin, b * cos + a * sin], axis=2)


def _normed(x: Tensor, norm: Norm | None, square: Tensor | None = None) -> Tensor:
    """Norm each head of x [tokens, heads, width], by its own mean square unless one is given."""
    if norm is None:
        return x
    square = (x * x).mean(axis=2, keepdim=True) if square is None else square.reshape([-1, 1, 1])
    x = x * (paddle.rsqrt(square + norm.eps) + (square - square))  # see `Norm`
    return x if norm.weight is None else x * (norm.weight.reshape([-1, x.shape[2]]) + norm.offset)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Weigh scores [runs, kv heads, group, count, context]. A sink's weight is dropped."""
    if sinks is None:
        return paddle.nn.functional.softmax(scores)
    sinks = sinks.reshape([1, *scores.shape[1:3], 1, 1]).expand([*scores.shape[:4], 1])
    weights = paddle.nn.functional.softmax(paddle.concat([scores, sinks], axis=4))
    return weights[..., :-1].contiguous()


def _kv_scales(layer: AttentionLayer) -> np.ndarray:
    return np.ones(2, np.float32) if layer.kv_scales is None else layer.kv_scales.numpy()
