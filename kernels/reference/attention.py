"""Grouped-query attention in Paddle, for the CPU, in fp32. The pool is read through NumPy."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import paddle

from sluice.kernels import fp8
from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.reference.arrays import to_paddle
from sluice.kernels.reference.op_set import PaddleBatch, rms_norm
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

    def rope_kv(self, batch: PaddleBatch, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        heads = self.spec
        by_head = qkv.reshape([qkv.shape[0], -1, heads.width])
        queries, keys, values = paddle.split(by_head, [heads.queries, heads.kv, heads.kv], axis=1)
        if layer.query_norm and layer.key_norm:
            queries, keys = rms_norm(queries, layer.query_norm), rms_norm(keys, layer.key_norm)
        keys = rotate(keys, layer.rope, batch.at.positions, layer.interleaved)
        key_scale, value_scale = _kv_scales(layer)
        write(self.ops.tables, batch, layer.keys, keys, key_scale)
        write(self.ops.tables, batch, layer.values, values, value_scale)
        return rotate(queries, layer.rope, batch.at.positions, layer.interleaved)

    def attention(self, batch: PaddleBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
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
            q = q.transpose([0, 2, 3, 1, 4]).reshape([runs, kv, -1, width]) * width**-0.5
            scores = paddle.matmul(q, keys, transpose_y=True).reshape([runs, kv, size, count, -1])
            weights = paddle.nn.functional.softmax(scores + group.mask)
            mixed = paddle.matmul(weights.reshape([runs, kv, -1, context]), values)
            mixed = mixed.reshape([runs, kv, size, count, width]).transpose([0, 3, 1, 2, 4])
            out.scatter_(group.tokens, mixed.reshape([runs * count, -1]))
        return out

    def _plan(self, at: Places) -> list[AttentionBatch]:
        alike = defaultdict(list)
        for run in np.flatnonzero(at.live):
            alike[at.counts[run], int(at.computed[run] + at.counts[run]).bit_length()].append(run)
        groups = []
        for (count, context_bits), runs in alike.items():
            size = max(1, GATHER_TOKENS >> context_bits)
            for first in range(0, len(runs), size):
                groups.append(self._group(at, runs[first : first + size], count))
        return groups

    def _group(self, at: Places, runs: list[int], count: int) -> AttentionBatch:
        queries = at.computed[runs, None] + np.arange(count)
        keys = np.arange(queries.max() + 1)
        mask = np.where(keys <= queries[..., None], np.float32(0), -np.inf)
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
    blocks = tables.host_view("blocks")[rows, block]
    values = region_view(batch.pool, region)[blocks, :, offset].swapaxes(-2, -3)
    return to_paddle(fp8.widen(values) * scale if values.itemsize == 1 else values)


def write(
    tables: Tables, batch: PaddleBatch, region: Region, values: Tensor, scale: float = 1
) -> None:
    """Store the step's vectors [tokens, heads, width] in a region."""
    at, view = batch.at, region_view(batch.pool, region)
    block, offset = np.divmod(at.positions, batch.pool.layout.block_size)
    blocks = np.where(at.token_live, tables.host_view("blocks")[at.token_rows, block], NULL_BLOCK)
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


def _kv_scales(layer: AttentionLayer) -> np.ndarray:
    return np.ones(2, np.float32) if layer.kv_scales is None else layer.kv_scales.numpy()
