"""The ops of grouped-query attention, as launches of the CPU's kernels."""

from sluice.kernels.cpu_ops import attention
from sluice.kernels.cpu_ops.op_set import CpuBatch, CpuOps, addresses
from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import KvPool

TYPICAL_CONTEXT = 256  # a replayed launch cannot know the real one


class CpuAttention(Mixer[Heads]):
    """The CPU's form of grouped-query attention."""

    def rope_kv(self, batch: CpuBatch, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        tokens, pool, heads = batch.tokens, batch.pool, self.spec
        out = self.ops.buffer("queries", tokens, heads.queries * heads.width)
        norms = [norm.weight if norm else None for norm in (layer.query_norm, layer.key_norm)]
        self.ops.each_token(
            attention.rope_kv,
            tokens,
            qkv.shape[1],
            *addresses(out, qkv),
            *paging(self.ops, pool),
            *addresses(pool.pointer(layer.keys), pool.pointer(layer.values), layer.kv_scales),
            *addresses(layer.rope, *norms),
            layer.query_norm.eps if layer.query_norm else 0,
            heads.queries,
            heads.kv,
            width=heads.width,
            interleaved=layer.interleaved,
            block_size=self.ops.bounds.block_size,
            dtype=pool.layout.dtype,
        )
        return out

    def attention(self, batch: CpuBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        tokens, pool, heads = batch.tokens, batch.pool, self.spec
        out = self.ops.buffer("attention", tokens, heads.queries * heads.width)
        self.ops.thread_pool.launch(
            attention.paged_attention,
            tokens * heads.kv,
            tokens * heads.queries * heads.width * 2 * TYPICAL_CONTEXT,
            *addresses(out, queries),
            *paging(self.ops, pool),
            *addresses(pool.pointer(layer.keys), pool.pointer(layer.values), layer.kv_scales),
            tokens,
            heads.kv,
            self.ops.bounds.block_size * heads.width,
            heads.width**-0.5,
            0,
            self.ops.bounds.context,
            group=heads.group,
            width=heads.width,
            value_width=heads.width,
            block_size=self.ops.bounds.block_size,
            dtype=pool.layout.dtype,
        )
        return out


def paging(ops: CpuOps, pool: KvPool) -> tuple[int, ...]:
    """List the arguments with which a kernel finds a token's blocks."""
    blocks = ops.tables["blocks"].pointer.address
    return ops.positions, ops.row_starts, blocks, pool.layout.block_elements
