"""The Triton ops of latent attention."""

import math
from itertools import accumulate
from typing import Any

import triton
import triton.language as tl

from sluice.kernels.layers import Columns, Linear, Norm
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.attention.softmax import EXACT
from sluice.kernels.triton_ops.mixer import TritonBatch, TritonMixer
from sluice.kernels.triton_ops.mla import inputs
from sluice.kernels.triton_ops.mla.absorb import absorb, expand
from sluice.kernels.triton_ops.mla.attention import LatentSizes, latent_attention, merge_latent
from sluice.kernels.triton_ops.mla.hopper_attention import hopper_latent
from sluice.kernels.triton_ops.mla.indices import choose, window
from sluice.kernels.triton_ops.mla.paging import paging_of
from sluice.kernels.triton_ops.mla.tuning import (
    MOST_SEGMENTS,
    MOST_WAVES,
    SCORE_PROGRAMS,
    SHORTEST_SEGMENT,
    tune_index,
    tune_latent,
)

SLICE_SCORES = 1 << 26  # the indexer makes at most this many scores at a time


class TritonLatent(TritonMixer[LatentHeads]):
    """Triton's form of latent attention."""

    def __init__(self, ops: Any, spec: LatentHeads) -> None:
        super().__init__(ops, spec)
        assert ops.cache_dtype == ops.dtype
        self._tile = tune_latent(ops.runtime.device, spec, ops.dtype)
        self._programs = ops.runtime.device.processors * (1 if self._tile.hopper else 2)  # at once

    def project(self, x: Input, linear: Linear, widths: tuple[int, ...]) -> list[Columns]:
        out = self.ops.linear_into(
            self.ops.buffer(f"project {widths}", x.shape[0], sum(widths)), x, linear
        )
        ends = accumulate(widths)
        return [Columns(out, end - width, width) for end, width in zip(ends, widths, strict=True)]

    def norm(self, x: Columns, norm: Norm) -> Tensor:
        out = self.ops.buffer("inner norm", x.of.shape[0], x.width)
        inputs.norm(self.ops.launch, out, x, norm)
        return out

    def index(
        self, batch: TritonBatch, queries: Columns, key: Columns, weights: Columns, indexer: Indexer
    ) -> Tensor:
        tokens, paging = batch.shape.tokens, paging_of(self.ops.tables, batch.pool)
        keys = batch.pool.pointer(indexer.keys)
        rotated = self.ops.buffer("index queries", tokens, queries.width)
        inputs.index_inputs(self.ops.launch, rotated, keys, queries, key, indexer, paging)
        context = triton.cdiv(self.ops.bounds.context, 16) * 16
        height = min(max(SLICE_SCORES // context, 1), self.ops.bounds.tokens)
        scratch = (
            self.ops.buffer("index scores", height, context, height, "int32"),
            self.ops.buffer("index candidates", height, context, height, "int32"),
        )
        indices = self.ops.buffer("chosen", tokens, min(indexer.chosen, context), dtype="int32")
        tile = tune_index(self.ops.runtime.device, self.ops.dtype, tokens > self.ops.bounds.runs)
        programs = SCORE_PROGRAMS * self.ops.runtime.device.processors
        choose(self.ops.launch, indices, scratch, rotated, weights, keys, paging, tile, programs)
        return indices

    def window(self, batch: TritonBatch, size: int) -> Tensor:
        size = min(size, self.ops.bounds.context)
        indices = self.ops.buffer("window", batch.shape.tokens, size, dtype="int32")
        window(self.ops.launch, indices, paging_of(self.ops.tables, batch.pool))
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
        tokens, heads = batch.shape.tokens, self.spec
        absorbed = self.ops.buffer("absorbed", tokens, heads.queries * (heads.rank + heads.rope))
        inputs.latent_inputs(
            self.ops.launch, absorbed, batch.pool.pointer(layer.latent),
            (queries, compressed, rope_key), layer, heads, paging_of(self.ops.tables, batch.pool),
        )  # fmt: skip
        absorb(self.ops.launch, absorbed, queries, layer.up, heads)
        self._adapt(absorbed, queries, layer, of_values=False)
        self.absorbed_attention(batch, absorbed, absorbed, indices, layer)
        out = self.ops.buffer("attention", tokens, heads.queries * heads.value)
        expand(self.ops.launch, out, absorbed, layer.up, heads)
        self._adapt(out, Columns(absorbed, 0, absorbed.shape[1]), layer, of_values=True)
        return out

    def _adapt(self, out: Tensor, x: Columns, layer: LatentLayer, of_values: bool) -> None:
        factors = self.spec.lora_factors(of_values)
        self.ops.adapters.add_by_head(out, x, layer.lora, self.spec.queries, factors)

    def absorbed_attention(
        self,
        batch: TritonBatch,
        out: Tensor,
        absorbed: Tensor,
        indices: Tensor | None,
        layer: LatentLayer,
    ) -> None:
        """Attend from absorbed queries to the compressed KV: the core of `latent_attention`."""
        ops, tokens, heads, tile = self.ops, batch.shape.tokens, self.spec, self._tile
        listed, tiles = (
            0 if indices is None else indices.shape[1],
            triton.cdiv(heads.queries, tile.queries),
        )
        sizes = heads.queries, heads.rank, heads.rope, layer.scale * math.log2(math.e), listed
        latent = LatentSizes(
            *map(tl.constexpr, (*sizes, tile.keys, SHORTEST_SEGMENT, MOST_SEGMENTS))
        )
        most = max(MOST_WAVES * self._programs // tiles, MOST_SEGMENTS)  # tokens times parts
        parts = min(triton.cdiv(listed or ops.bounds.context, SHORTEST_SEGMENT), MOST_SEGMENTS)
        parts, height = parts if tokens * parts <= most else 1, most * heads.queries
        results = (
            out,
            ops.buffer("latent partials", height, heads.rank, height, "float32"),
            ops.buffer("latent masses", height, 2, height, "float32"),
        )
        paging = paging_of(ops.tables, batch.pool)
        for first in range(0, tokens, most):
            ops.launch(
                hopper_latent if tile.hopper else latent_attention,
                (min(most, tokens - first) * tiles, parts), *results, absorbed,
                batch.pool.pointer(layer.latent), indices, paging, first, latent, tile.queries,
                num_warps=tile.warps, num_stages=tile.stages, **EXACT,
            )  # fmt: skip
        if parts > 1:
            grid = tokens, triton.cdiv(heads.queries, 4)
            ops.launch(merge_latent, grid, *results, indices, paging, parts, latent, 4, **EXACT)
