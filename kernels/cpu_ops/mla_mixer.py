"""The ops of latent attention, as launches of the CPU's kernels.

Indices are [tokens, most]: positions in the token's own row, as many as it has up to `most`.
"""

from itertools import accumulate

from sluice.kernels.cpu_ops import attention, elementwise, mla
from sluice.kernels.cpu_ops.attention_mixer import TYPICAL_CONTEXT, paging
from sluice.kernels.cpu_ops.lora import add_by_head
from sluice.kernels.cpu_ops.op_set import CpuBatch, addresses
from sluice.kernels.cpu_ops.packed import Packed
from sluice.kernels.layers import Columns, Linear, Norm
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.runtime.base import Tensor

MOST_HEADS = 8  # of one task


class CpuLatent(Mixer[LatentHeads]):
    """The CPU's form of latent attention."""

    def project(self, x: Tensor, linear: Linear, widths: tuple[int, ...]) -> list[Columns]:
        out = self.ops.buffer(f"project {widths}", x.shape[0], linear.weight.shape[0])
        self.ops.multiply(x, linear, out)
        starts = accumulate(widths, initial=0)
        return [Columns(out, start, width) for start, width in zip(starts, widths, strict=False)]

    def norm(self, x: Columns, norm: Norm) -> Tensor:
        tokens, (address, stride) = x.of.shape[0], _strided(x)
        out = self.ops.buffer("norm", tokens, x.width)
        arrays = out.data_ptr(), address, 0, norm.weight.data_ptr()
        self.ops.each_token(
            elementwise.add_norm, tokens, x.width, *arrays, x.width, stride, norm.eps
        )
        return out

    def index(
        self, batch: CpuBatch, queries: Columns, key: Columns, weights: Columns, indexer: Indexer
    ) -> Tensor:
        tokens, pool = batch.tokens, batch.pool
        context, norm = self.ops.bounds.context, indexer.key_norm
        paged = *paging(self.ops, indexer.keys), pool.pointer(indexer.keys).address
        constants = {
            "width": key.width,
            "rotated": indexer.rope.shape[1],
            "interleaved": indexer.interleaved,
            "block_size": self.ops.bounds.block_size,
        }
        arrays = *paged, *_strided(key), *addresses(indexer.rope, norm.weight, indexer.key_bias)
        self.ops.each_token(mla.store_index_key, tokens, key.width, *arrays, norm.eps, **constants)
        out = self.ops.buffer("index", tokens, min(indexer.chosen, context))
        scratch = self.ops.buffer(
            "index scores", self.ops.thread_pool.threads, context, self.ops.thread_pool.threads
        )
        self.ops.each_token(
            mla.index,
            tokens,
            queries.width * TYPICAL_CONTEXT,
            *paged,
            out.data_ptr(),
            *_strided(queries),
            *_strided(weights),
            *addresses(indexer.rope, scratch),
            context,
            out.shape[1],
            heads=weights.width,
            **constants,
        )
        return out

    def window(self, batch: CpuBatch, size: int) -> Tensor:
        size = min(size, self.ops.bounds.context)
        out = self.ops.buffer("window", batch.tokens, size)
        self.ops.each_token(
            mla.window, batch.tokens, size, out.data_ptr(), self.ops.positions, size
        )
        return out

    def latent_attention(
        self,
        batch: CpuBatch,
        queries: Columns,
        compressed: Columns,
        rope_key: Columns,
        indices: Tensor | None,
        layer: LatentLayer,
    ) -> Tensor:
        tokens, pool, heads, width = batch.tokens, batch.pool, self.spec, self.spec.width
        region, tasks = pool.pointer(layer.latent).address, tokens * heads.queries
        up = layer.up.plain() if isinstance(layer.up, Packed) else layer.up
        self.ops.each_token(
            mla.store,
            tokens,
            width,
            *paging(self.ops, layer.latent),
            region,
            *_strided(compressed),
            *_strided(rope_key),
            *addresses(layer.rope, layer.norm.weight),
            layer.norm.eps,
            heads=heads,
            interleaved=layer.interleaved,
            block_size=self.ops.bounds.block_size,
        )
        whole = self.ops.buffer("absorbed", tokens, heads.queries * width)
        arrays = (
            whole.data_ptr(),
            *_strided(queries),
            *addresses(up, layer.rope),
            self.ops.positions,
        )
        work, constants = tasks * heads.plain * heads.rank, {"interleaved": layer.interleaved}
        self.ops.thread_pool.launch(
            mla.absorb, tasks, work, *arrays, tokens, heads=heads, **constants
        )
        self._adapt(whole, queries, layer, of_values=False)

        mixed = self.ops.buffer("mixed", tokens, heads.queries * heads.rank)
        group = max(n for n in range(1, MOST_HEADS + 1) if heads.queries % n == 0)
        self.ops.thread_pool.launch(
            attention.paged_attention,
            tasks // group,
            tasks * width * 2 * TYPICAL_CONTEXT,
            *addresses(mixed, whole),
            *paging(self.ops, layer.latent),
            region,
            region,
            0,  # no scales
            tokens,
            heads.queries // group,
            0,
            layer.scale,
            *addresses(indices),
            self.ops.bounds.context if indices is None else indices.shape[1],
            self.ops.bounds.context,  # no window
            0,  # no sinks
            group=group,
            width=width,
            value_width=heads.rank,
            block_size=self.ops.bounds.block_size,
            dtype=pool.layout.dtype,
        )
        out = self.ops.buffer("attention", tokens, heads.queries * heads.value)
        work = tasks * heads.value * heads.rank
        self.ops.thread_pool.launch(
            mla.expand, tasks, work, *addresses(out, mixed, up), tokens, heads=heads
        )
        self._adapt(out, Columns(mixed, 0, mixed.shape[1]), layer, of_values=True)
        return out

    def _adapt(self, out: Tensor, x: Columns, layer: LatentLayer, of_values: bool) -> None:
        ops, factors = self.ops, self.spec.lora_factors(of_values)
        add_by_head(ops.thread_pool, ops.adapters, out, x, layer.lora, self.spec.queries, factors)


def _strided(x: Columns) -> tuple[int, int]:
    return x.of.data_ptr() + 4 * x.start, x.of.shape[1]
