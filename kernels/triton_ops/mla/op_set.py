"""The Triton ops of a model with latent attention."""

import math
from itertools import accumulate

import triton
import triton.language as tl

from sluice.kernels.layers import Columns, Indexer, LatentHeads, LatentLayer, Linear, Norm
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.kernels.state.rows import Bounds
from sluice.kernels.triton_ops.common_ops import CommonOps, TritonBatch
from sluice.kernels.triton_ops.mla import inputs
from sluice.kernels.triton_ops.mla.absorb import absorb, expand
from sluice.kernels.triton_ops.mla.attention import LatentSizes, latent_attention, merge_latent
from sluice.kernels.triton_ops.mla.hopper_attention import hopper_latent
from sluice.kernels.triton_ops.mla.indices import choose, window
from sluice.kernels.triton_ops.mla.paging import paging_of
from sluice.kernels.triton_ops.mla.tuning import (
    MOST_WAVES,
    SCORE_PROGRAMS,
    choose_parts,
    tune_index,
    tune_latent,
)

SLICE_SCORES = 1 << 26  # the indexer makes at most this many scores at a time


class TritonLatentOps(CommonOps):
    """Triton's op set for latent attention."""

    def __init__(
        self,
        runtime: Runtime,
        bounds: Bounds,
        heads: LatentHeads,
        vocab: int,
        dtype: DType,
        cache_dtype: DType | None = None,
        deterministic: bool = False,
    ) -> None:
        assert cache_dtype in (None, dtype)
        super().__init__(runtime, bounds, vocab, dtype, {}, deterministic)
        self.heads = heads
        self._tile = tune_latent(runtime.device, heads, dtype)
        self._programs = runtime.device.processors * (1 if self._tile.hopper else 2)  # at once

    def project(self, x: Input, linear: Linear, widths: tuple[int, ...]) -> list[Columns]:
        out = self._linear(self.buffer(f"project {widths}", x.shape[0], sum(widths)), x, linear)
        ends = accumulate(widths)
        return [Columns(out, end - width, width) for end, width in zip(ends, widths, strict=True)]

    def norm(self, x: Columns, norm: Norm) -> Tensor:
        out = self.buffer("inner norm", x.of.shape[0], x.width)
        inputs.norm(self.launch, out, x, norm)
        return out

    def index(
        self, batch: TritonBatch, queries: Columns, key: Columns, weights: Columns, indexer: Indexer
    ) -> Tensor:
        tokens, paging = batch.shape.tokens, paging_of(self.tables, batch.pool)
        keys = batch.pool.pointer(indexer.keys)
        rotated = self.buffer("index queries", tokens, queries.width)
        inputs.index_inputs(self.launch, rotated, keys, queries, key, indexer, paging)
        context = triton.cdiv(self.bounds.context, 16) * 16
        height = min(max(SLICE_SCORES // context, 1), self.bounds.tokens)
        scratch = (
            self.buffer("index scores", height, context, height, "int32"),
            self.buffer("index candidates", height, context, height, "int32"),
        )
        indices = self.buffer("chosen", tokens, min(indexer.chosen, context), dtype="int32")
        tile = tune_index(self.runtime.device, self.dtype, tokens > self.bounds.runs)
        programs = SCORE_PROGRAMS * self.runtime.device.processors
        choose(self.launch, indices, scratch, rotated, weights, keys, paging, tile, programs)
        return indices

    def window(self, batch: TritonBatch, size: int) -> Tensor:
        size = min(size, self.bounds.context)
        indices = self.buffer("window", batch.shape.tokens, size, dtype="int32")
        window(self.launch, indices, paging_of(self.tables, batch.pool))
        return indices

    def latent_attention(
        self,
        batch: TritonBatch,
        queries: Columns,
        compressed: Columns,
        rope_key: Columns,
        indices: Tensor | None,
        layer: LatentLayer,
    ) -> Tensor:
        tokens, heads = batch.shape.tokens, self.heads
        absorbed = self.buffer("absorbed", tokens, heads.queries * (heads.rank + heads.rope))
        inputs.latent_inputs(
            self.launch, absorbed, batch.pool.pointer(layer.latent),
            (queries, compressed, rope_key), layer, heads, paging_of(self.tables, batch.pool),
        )  # fmt: skip
        absorb(self.launch, absorbed, queries, layer.up, heads)
        self.absorbed_attention(batch, absorbed, absorbed, indices, layer)
        out = self.buffer("attention", tokens, heads.queries * heads.value)
        expand(self.launch, out, absorbed, layer.up, heads)
        return out

    def absorbed_attention(
        self,
        batch: TritonBatch,
        out: Tensor,
        absorbed: Tensor,
        indices: Tensor | None,
        layer: LatentLayer,
    ) -> None:
        """Attend from absorbed queries to the compressed KV: the core of `latent_attention`."""
        tokens, heads, tile = batch.shape.tokens, self.heads, self._tile
        programs = tokens * triton.cdiv(heads.queries, tile.queries)
        parts = 1 if self.deterministic else choose_parts(self._programs, programs)
        results = out, None
        if parts > 1:
            height, most = (
                tokens * parts * heads.queries,
                MOST_WAVES * self._programs * tile.queries,
            )
            results = (
                self.buffer("partials", height, heads.rank, most, "float32"),
                self.buffer("masses", height, 1, most, "float32"),
            )
        scale, listed = layer.scale * math.log2(math.e), 0 if indices is None else indices.shape[1]
        latent = LatentSizes(
            *map(tl.constexpr, (heads.queries, heads.rank, heads.rope, scale, listed))
        )
        self.launch(
            hopper_latent if tile.hopper else latent_attention, (programs, parts), *results,
            absorbed, batch.pool.pointer(layer.latent), indices, paging_of(self.tables, batch.pool),
            latent, tile.queries, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if parts > 1:
            grid = tokens, triton.cdiv(heads.queries, 4)
            self.launch(merge_latent, grid, out, *results, parts, latent, 4)
