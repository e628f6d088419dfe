"""The ops of grouped-query attention, as launches of the CPU's kernels."""

from typing import NamedTuple

from sluice.kernels.cpu_ops import attention
from sluice.kernels.cpu_ops.op_set import CpuBatch, CpuOps, addresses
from sluice.kernels.mixers.attention import AttentionLayer, Heads, Queries
from sluice.kernels.mixers.base import Mixer
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import Region

TYPICAL_CONTEXT = 256  # a replayed launch cannot know the real one


class HeadSource(NamedTuple):
    """Where some heads lie in qkv."""

    address: int
    token_stride: int
    head_stride: int
    heads: int


class CpuAttention(Mixer[Heads]):
    """The CPU's form of grouped-query attention."""

    def mean_squares(self, qkv: Tensor, layer: AttentionLayer, share: float = 1) -> Tensor:
        out, width = self.ops.buffer("mean squares", qkv.shape[0], 2), self.spec.width
        for column, source in enumerate(self._sources(qkv, layer)[:2]):
            arguments = out.data_ptr() + 4 * column, *source, share / (source.heads * width)
            self.ops.each_token(attention.mean_square, *qkv.shape, *arguments, width=width)
        return out

    def rope_kv(
        self, batch: CpuBatch, qkv: Tensor, layer: AttentionLayer, squares: Tensor | None = None
    ) -> Queries:
        ops, pool, width = self.ops, batch.pool, self.spec.width
        out = ops.buffer("queries", batch.tokens, self.spec.queries * width)
        parts = [
            (out, None, 0, layer.rope, layer.query_scales, layer.query_norm, _at(squares, 0)),
            (
                None,
                layer.keys,
                _at(layer.kv_scales, 0),
                layer.rope,
                None,
                layer.key_norm,
                _at(squares, 1),
            ),
            (None, layer.values, _at(layer.kv_scales, 1), None, None, layer.value_norm, 0),
        ]
        sources = self._sources(qkv, layer)[: 1 if layer.projects == "q" else 3]
        for source, part in zip(sources, parts, strict=False):
            queries, region, kv_scale, rope, scales, norm, square = part
            ops.each_token(
                attention.place_heads,
                batch.tokens,
                source.heads * width,
                *addresses(queries, region and pool.pointer(region)),
                kv_scale,
                *source,
                *paging(ops, layer.keys),
                ops.rope_positions,
                *addresses(rope, scales),
                *((1, *addresses(norm.weight), norm.eps, norm.offset) if norm else (0, 0, 0, 0)),
                square,
                width=width,
                rotated=0 if layer.rope is None else layer.rope.shape[1],
                interleaved=layer.interleaved,
                block_size=ops.bounds.block_size,
                dtype=layer.keys.dtype,
            )
        return (out, qkv) if layer.gated else out

    def attention(self, batch: CpuBatch, queries: Queries, layer: AttentionLayer) -> Tensor:
        ops, tokens, pool, heads = self.ops, batch.tokens, batch.pool, self.spec
        queries, qkv = queries if layer.gated else (queries, None)
        out = ops.buffer("attention", tokens, heads.queries * heads.width)
        ops.thread_pool.launch(
            attention.paged_attention,
            tokens * heads.kv,
            tokens * heads.queries * heads.width * 2 * TYPICAL_CONTEXT,
            *addresses(out, queries),
            *paging(ops, layer.keys),
            *addresses(pool.pointer(layer.keys), pool.pointer(layer.values), layer.kv_scales),
            tokens,
            heads.kv,
            ops.bounds.block_size * heads.width,
            layer.score_scale,
            0,
            ops.bounds.context,
            heads.window or ops.bounds.context,
            *addresses(layer.sinks),
            group=heads.group,
            width=heads.width,
            value_width=heads.width,
            block_size=ops.bounds.block_size,
            dtype=layer.keys.dtype,
        )
        if qkv is not None:
            gates = self._sources(qkv, layer)[0]._replace(address=_at(qkv, heads.width))
            arguments = out.data_ptr(), *gates
            ops.each_token(attention.gate_heads, *out.shape, *arguments, width=heads.width)
        return out

    def _sources(self, qkv: Tensor, layer: AttentionLayer) -> list[HeadSource]:
        """Find the queries, the keys and the values in qkv."""
        heads, stride = self.spec, qkv.shape[1]
        return [
            HeadSource(qkv.data_ptr(), stride, layer.query_stride, heads.queries),
            HeadSource(_at(qkv, layer.key_column), stride, heads.width, heads.kv),
            HeadSource(_at(qkv, layer.value_column), stride, heads.width, heads.kv),
        ]


def paging(ops: CpuOps, region: Region) -> tuple[int, ...]:
    """List the arguments with which a kernel finds a token's blocks in a region."""
    blocks = ops.tables[region.blocks].pointer.address
    return ops.positions, ops.row_starts, blocks, region.stride


def _at(tensor: Tensor | None, element: int) -> int:
    return 0 if tensor is None else int(tensor.data_ptr()) + 4 * element
