"""The ops in Paddle, for the CPU, in fp32. Indices and row state are NumPy over the same memory."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from sluice.kernels import fp8
from sluice.kernels.layers import AttentionLayer, Experts, Heads, Linear, Norm
from sluice.kernels.ops import ExtraOps, Shape
from sluice.kernels.reference import moe
from sluice.kernels.reference.arrays import to_paddle
from sluice.kernels.reference.extras import HostExtras
from sluice.kernels.reference.sampler import ReferenceSampler
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, Runtime, Tensor
from sluice.kernels.state.kv_pool import NULL_BLOCK, KvPool, Region
from sluice.kernels.state.rows import Bounds, Row, Rows, Run, Step
from sluice.kernels.state.tables import Tables

GATHER_TOKENS = 16384  # runs attend together until their gathered contexts reach this many tokens


@dataclass
class Places:
    """Where a step's runs and tokens lie. The tokens of a row that is done are at position 0."""

    rows: np.ndarray  # [runs], as are the next four
    counts: np.ndarray
    starts: np.ndarray  # among the step's tokens
    computed: np.ndarray  # the position of its first token
    live: np.ndarray
    token_rows: np.ndarray  # [tokens], as are the rest
    token_live: np.ndarray
    positions: np.ndarray
    ids: np.ndarray


@dataclass
class AttentionBatch:
    """Runs with the same count and similar contexts, which attend in one batched matmul."""

    tokens: Tensor  # [runs * count], among the step's
    indices: Tensor  # [runs * kv heads * context], in a region of the pool
    mask: Tensor  # [runs, 1, 1, count, context], added to the scores


@dataclass
class PaddleBatch:
    """A step's token ids, positions and places in the KV pool, for the Paddle ops."""

    pool: Tensor  # [vectors, head width]; in FP8 a NumPy array, as Paddle has no ops for it
    ids: Tensor
    positions: Tensor
    indices: Tensor  # [tokens * kv heads]: where each token's KV goes in a region
    groups: list[AttentionBatch]

    def read(self, region: Region, indices: Tensor, scale: np.float32) -> Tensor:
        if isinstance(self.pool, np.ndarray):
            return to_paddle(fp8.widen(self.region(region)[indices.numpy()]) * scale)
        return paddle.gather(self.region(region), indices)

    def write(self, region: Region, values: Tensor, scale: np.float32) -> None:
        values = values.reshape([-1, region.width])
        if isinstance(self.pool, np.ndarray):
            self.region(region)[self.indices.numpy()] = fp8.narrow_kv(values.numpy(), scale)
        else:
            self.region(region).scatter_(self.indices, values)

    def region(self, region: Region) -> Tensor:
        return self.pool[region.offset // region.width :]


class PaddleOps:
    """The reference op set for grouped-query attention."""

    def __init__(self, runtime: Runtime, bounds: Bounds, heads: Heads, vocab: int) -> None:
        self.runtime = runtime
        self.heads = heads
        self.bounds = bounds
        self.tables = Tables(runtime.device, bounds.table_shapes(vocab))
        self.rows = Rows(self.tables, bounds)
        self._state, self._tokens, self._blocks, self._runs = map(
            self.tables.host_view, ["rows", "tokens", "blocks", "runs"]
        )
        self._sampler = ReferenceSampler(self.tables, bounds.speculation)
        self.extras: ExtraOps = HostExtras(self.rows, self._sampler.last)
        self._num_runs = 0
        self._pool_views: WeakKeyDictionary[KvPool, Tensor] = WeakKeyDictionary()

    def shapes(self) -> tuple[list[Shape], list[int]]:
        return [], []  # nothing is padded or compiled

    def compiling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stage(self, step: Step) -> tuple[Shape, int]:
        self._num_runs = len(step.rows)
        self.rows.write_runs(step, self._num_runs)
        indices, values = self.tables.take_writes()
        self.tables.memory.host_view(np.int32)[indices] = values
        return Shape(step.num_tokens, "mixed"), self._num_runs

    def place(self, shape: Shape) -> Places:
        rows, counts, last_tokens, offsets, _ = self._runs[: self._num_runs].T
        starts, computed = last_tokens + 1 - counts, self._state[rows, Row.COMPUTED] + offsets
        live = self._state[rows, Row.DONE] == 0
        token_rows, token_live = np.repeat(rows, counts), np.repeat(live, counts)
        positions = (np.arange(shape.tokens) + np.repeat(computed - starts, counts)) * token_live
        ids = self._tokens[token_rows, positions] * token_live
        return Places(rows, counts, starts, computed, live, token_rows, token_live, positions, ids)

    def prepare(self, shape: Shape, pool: KvPool) -> PaddleBatch:
        at = self.place(shape)
        rows, counts, starts, computed = at.rows, at.counts, at.starts, at.computed
        alike = defaultdict(list)
        for run in np.flatnonzero(at.live):
            alike[counts[run], int(computed[run] + counts[run]).bit_length()].append(run)
        groups = []
        for (count, context_bits), runs in alike.items():
            size = max(1, GATHER_TOKENS >> context_bits)
            for some in (runs[first : first + size] for first in range(0, len(runs), size)):
                groups.append(self._group(pool, rows[some], starts[some], computed[some], count))

        return PaddleBatch(
            self._view(pool),
            to_paddle(at.ids),
            to_paddle(at.positions),
            to_paddle(self._pool_indices(pool, at.token_rows, at.positions, at.token_live).ravel()),
            groups,
        )

    def _view(self, pool: KvPool) -> Tensor:
        """View the pool as [vectors, width]. Each `from_dlpack` leaks, so the view is cached."""
        if pool not in self._pool_views:
            dtype = pool.layout.dtype
            vectors = pool.memory.host_view(NUMPY_TYPES[dtype]).reshape(-1, self.heads.width)
            self._pool_views[pool] = vectors if dtype == FP8 else paddle.from_dlpack(vectors)
        return self._pool_views[pool]

    def _pool_indices(
        self, pool: KvPool, rows: np.ndarray, positions: np.ndarray, live: np.ndarray | bool = True
    ) -> np.ndarray:
        """Find these positions' vectors in a region, with a last axis over the KV heads."""
        size = self.bounds.block_size
        blocks = np.where(live, self._blocks[rows, positions // size], NULL_BLOCK).astype(np.int64)
        first = blocks * (pool.layout.block_elements // self.heads.width) + positions % size
        return first[..., None] + np.arange(self.heads.kv) * size

    def _group(
        self, pool: KvPool, rows: np.ndarray, starts: np.ndarray, computed: np.ndarray, count: int
    ) -> AttentionBatch:
        query_positions = computed[:, None] + np.arange(count)
        positions = np.arange(query_positions.max() + 1)
        # A shorter row repeats its last token: a mask could not hide a NaN in unwritten memory.
        indices = self._pool_indices(
            pool, rows[:, None], np.minimum(positions, query_positions[:, -1:])
        )
        mask = np.where(positions <= query_positions[..., None], np.float32(0), -np.inf)
        return AttentionBatch(
            to_paddle((starts[:, None] + np.arange(count)).ravel()),
            to_paddle(indices.transpose(0, 2, 1).ravel()),
            to_paddle(mask[:, None, None]),
        )

    def embed(self, batch: PaddleBatch, table: Tensor) -> Tensor:
        return paddle.gather(table, batch.ids)

    def add_norm(
        self, residual: Tensor, x: Tensor | None, norm: Norm, reader: Linear | None = None
    ) -> Tensor:
        if x is not None:
            residual.add_(x)
        return rms_norm(residual, norm)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        if linear.scales is not None:  # rounded as on a card, and slower than without FP8
            values = fp8.dequantize(self.runtime.download(weight), linear.scales.numpy())
            x, weight = to_paddle(fp8.round_tokens(x.numpy())), to_paddle(values)
        out = paddle.matmul(x, weight, transpose_y=True)
        return out if linear.bias is None else out + linear.bias

    linear_partials = linear

    def gated_linear(self, x: Tensor, linear: Linear) -> Tensor:
        gate, up = paddle.split(self.linear(x, linear), 2, axis=1)
        return paddle.nn.functional.silu(gate) * up

    def experts(self, x: Tensor, experts: Experts, shared: Tensor | None = None) -> Tensor:
        out, chosen = moe.mix(self, x, experts)
        if self.bounds.routes:
            self.tables.host_view("choices")[experts.layer, : chosen.size] = chosen.ravel()
        return out if shared is None else out + shared

    def rope_kv(self, batch: PaddleBatch, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        heads = self.heads
        by_head = qkv.reshape([qkv.shape[0], -1, heads.width])
        queries, keys, values = paddle.split(by_head, [heads.queries, heads.kv, heads.kv], axis=1)
        if layer.query_norm and layer.key_norm:
            queries, keys = rms_norm(queries, layer.query_norm), rms_norm(keys, layer.key_norm)
        cos, sin = paddle.split(paddle.gather(layer.rope, batch.positions).unsqueeze(1), 2, axis=2)
        keys = rotate(keys, cos, sin, layer.interleaved)
        key_scale, value_scale = _kv_scales(layer)
        batch.write(layer.keys, keys, key_scale)
        batch.write(layer.values, values, value_scale)
        return rotate(queries, cos, sin, layer.interleaved)

    def attention(self, batch: PaddleBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        kv, size, width = self.heads.kv, self.heads.group, self.heads.width
        out = paddle.zeros([queries.shape[0], kv * size * width])
        for group in batch.groups:
            runs, _, _, count, context = group.mask.shape
            keys, values = (
                batch.read(region, group.indices, scale).reshape([runs, kv, context, width])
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

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        last = to_paddle(self._runs[:runs, Run.LAST_TOKEN])
        return [paddle.gather(x, last) for x in tensors]

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        self._sampler.sample(np.from_dlpack(logits))

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        self._sampler.score(np.from_dlpack(self.linear(hidden, head)), first)


def _kv_scales(layer: AttentionLayer) -> np.ndarray:
    return np.ones(2, np.float32) if layer.kv_scales is None else layer.kv_scales.numpy()


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    square = (x * x).mean(axis=-1, keepdim=True)
    return x * (paddle.rsqrt(square + norm.eps) + (square - square)) * norm.weight  # see `Norm`


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        a, b = paddle.unbind(x.reshape([*x.shape[:2], -1, 2]), axis=3)
        return paddle.stack([a * cos - b * sin, b * cos + a * sin], axis=3).reshape(x.shape)
    a, b = paddle.split(x, 2, axis=2)
    return paddle.concat([a * cos - b * sin, b * cos + a * sin], axis=2)
