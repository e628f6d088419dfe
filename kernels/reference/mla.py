"""Latent attention and its sources of indices in Paddle, for the CPU, in fp32.

The up-projection is absorbed: a query is taken into the compressed space, attends there to the
cached vectors as they are, and only its result is expanded. Tokens go in slices, so that no
temporary grows with the square of a context.

Indices are NumPy, [tokens, most]: positions in the token's own row, and then -1.
"""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import paddle

from sluice.kernels.layers import Columns, Linear, Norm
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.reference.arrays import to_paddle
from sluice.kernels.reference.attention import read, rotate, write
from sluice.kernels.reference.moe import best_first
from sluice.kernels.reference.op_set import PaddleBatch, rms_norm
from sluice.kernels.reference.places import Places
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import Region

SLICE_ELEMENTS = 1 << 22  # the most in a temporary, unless one token needs more


class PaddleLatent(Mixer[LatentHeads]):
    """The reference form of latent attention."""

    def project(self, x: Tensor, linear: Linear, widths: tuple[int, ...]) -> list[Columns]:
        out, starts = self.ops.linear(x, linear), accumulate(widths, initial=0)
        return [Columns(out, start, width) for start, width in zip(starts, widths, strict=False)]

    def norm(self, x: Columns, norm: Norm) -> Tensor:
        return rms_norm(_by_head(x, 1).squeeze(1), norm)

    def index(
        self, batch: PaddleBatch, queries: Columns, key: Columns, weights: Columns, indexer: Indexer
    ) -> np.ndarray:
        def rotated(x: Tensor) -> Tensor:
            return rotate(x, indexer.rope, batch.at.positions, indexer.interleaved)

        keys = _by_head(key, 1)
        keys = rms_norm(keys - keys.mean(axis=2, keepdim=True), indexer.key_norm) + indexer.key_bias
        write(self.ops.tables, batch, indexer.keys, rotated(keys))
        by_head, shares = rotated(_by_head(queries, weights.width)), _by_head(weights, 1)

        indices = _window(batch.at, indexer.chosen)  # right for a token with no more to choose from
        for tokens, cached, mask in self._causal_slices(batch, indexer.keys, weights.width):
            if cached.shape[0] > indexer.chosen:
                scores = paddle.matmul(by_head[tokens], cached, transpose_y=True)
                scores = paddle.matmul(shares[tokens], paddle.nn.functional.relu(scores)) + mask
                best = best_first(scores.numpy()[:, 0])[:, : indexer.chosen]
                indices[tokens] = np.where(best <= batch.at.positions[tokens, None], best, -1)
        return indices

    def window(self, batch: PaddleBatch, size: int) -> np.ndarray:
        return _window(batch.at, size)

    def latent_attention(
        self,
        batch: PaddleBatch,
        queries: Columns,
        compressed: Columns,
        rope_key: Columns,
        indices: np.ndarray | None,
        layer: LatentLayer,
    ) -> Tensor:
        heads = self.spec
        key = rotate(_by_head(rope_key, 1), layer.rope, batch.at.positions, layer.interleaved)
        normed = rms_norm(_by_head(compressed, 1), layer.norm)
        write(self.ops.tables, batch, layer.latent, paddle.concat([normed, key], axis=2))

        up = layer.up.reshape([heads.queries, -1, heads.rank])
        key_up, value_up = paddle.split(up, [heads.plain, heads.value], axis=1)
        plain, rope = paddle.split(_by_head(queries, heads.queries), [heads.plain, heads.rope], 2)
        absorbed = self._up(plain.transpose([1, 0, 2]), key_up, layer, False).transpose([1, 0, 2])
        rope = rotate(rope, layer.rope, batch.at.positions, layer.interleaved)
        whole = paddle.concat([absorbed, rope], axis=2) * layer.scale

        mixed = np.zeros((heads.queries, whole.shape[0], heads.rank), np.float32)
        for tokens, cached, mask in self._attended(batch, layer.latent, indices):
            scores = paddle.matmul(whole[tokens], cached, transpose_y=True) + mask
            result = paddle.matmul(paddle.nn.functional.softmax(scores), cached)
            mixed[:, tokens] = result.numpy()[..., : heads.rank].swapaxes(0, 1)
        out = self._up(to_paddle(mixed), value_up, layer, True)
        return out.transpose([1, 0, 2]).reshape([whole.shape[0], -1]).contiguous()

    def _up(self, x: Tensor, weight: Tensor, layer: LatentLayer, of_values: bool) -> Tensor:
        """Multiply x [heads, tokens, width] by each head's rows for keys or for values."""
        out, adapters = paddle.matmul(x, weight, transpose_y=of_values), self.ops.adapters
        if target := adapters.active(layer.lora):
            factors = self.spec.lora_factors(of_values)
            out += to_paddle(adapters.delta_by_head(x.numpy(), target, factors))
        return out

    def _attended(
        self, batch: PaddleBatch, region: Region, indices: np.ndarray | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield slices as `_causal_slices` does. With indices, each token has its own KV."""
        if indices is None:
            yield from self._causal_slices(batch, region, self.spec.queries)
            return
        at = batch.at
        each = indices.shape[1] * max(region.width, self.spec.queries)
        edges = np.flatnonzero(np.diff(at.token_live, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():  # of each stretch of live tokens
            for tokens in _slices(start, end, each):
                # A gap reads the token's own KV: a mask could not hide a NaN in unwritten memory.
                chosen = indices[tokens] >= 0
                positions = np.where(chosen, indices[tokens], at.positions[tokens, None])
                rows = at.token_rows[tokens, None]
                cached = read(self.ops.tables, batch, region, rows, positions).squeeze(1)
                yield tokens, cached, _mask(chosen)

    def _causal_slices(
        self, batch: PaddleBatch, region: Region, heads: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield slices of each live run's tokens, with the KV that they see and a causal mask."""
        at = batch.at
        for run in np.flatnonzero(at.live):
            start, count = int(at.starts[run]), int(at.counts[run])
            context = np.arange(at.computed[run] + count)
            cached = read(self.ops.tables, batch, region, at.rows[run], context).squeeze(0)
            for tokens in _slices(start, start + count, heads * len(context)):
                positions = at.positions[tokens, None]
                end = int(positions[-1, 0]) + 1
                yield tokens, cached[:end], _mask(context[:end] <= positions)


def _window(at: Places, size: int) -> np.ndarray:
    steps_back = np.arange(min(size, at.positions.max(initial=0) + 1))
    return np.maximum(at.positions[:, None] - steps_back, -1)


def _slices(start: int, end: int, elements_each: int) -> Iterator[slice]:
    size = max(1, SLICE_ELEMENTS // elements_each)
    return (slice(first, min(first + size, end)) for first in range(start, end, size))


def _mask(seen: np.ndarray) -> Tensor:
    return to_paddle(np.where(seen, np.float32(0), -np.inf)[:, None])


def _by_head(x: Columns, heads: int) -> Tensor:
    return x.of[:, x.start : x.start + x.width].contiguous().reshape([-1, heads, x.width // heads])
