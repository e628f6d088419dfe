"""Paged attention for a whole step: launches the kernels that its shape calls for."""

import math
from typing import Any

import triton
import triton.language as tl

from sluice.kernels.mixers.attention import AttentionLayer, Heads, Queries
from sluice.kernels.ops import Shape, SplitKPartials
from sluice.kernels.runtime.base import FP8, Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.rows import Step
from sluice.kernels.triton_ops.attention.decode import cascade_attention, decode_attention
from sluice.kernels.triton_ops.attention.deterministic import (
    deterministic_cascade,
    deterministic_decode,
    deterministic_prefill,
)
from sluice.kernels.triton_ops.attention.deterministic_metadata import DeterministicMetadata
from sluice.kernels.triton_ops.attention.hopper_deterministic import hopper_deterministic
from sluice.kernels.triton_ops.attention.hopper_prefill import hopper_attention
from sluice.kernels.triton_ops.attention.inner_loop import Geometry
from sluice.kernels.triton_ops.attention.metadata import AttentionMetadata
from sluice.kernels.triton_ops.attention.prefill import prefill_attention
from sluice.kernels.triton_ops.attention.rope_kv import gate_heads, mean_squares, rope_kv
from sluice.kernels.triton_ops.attention.tuning import (
    Tile,
    tune_attention,
    tune_deterministic_attention,
)
from sluice.kernels.triton_ops.mixer import TritonBatch, TritonMixer

FEW_ROWS = 8
FASTEST = hopper_attention, prefill_attention, cascade_attention, decode_attention
DETERMINISTIC = (
    hopper_deterministic,
    deterministic_prefill,
    deterministic_cascade,
    deterministic_decode,
)


class TritonAttention(TritonMixer[Heads]):
    """Launches the prefill, cascade and decode kernels, and owns the buffers for their partials."""

    cascades = True

    def __init__(self, ops: Any, spec: Heads) -> None:
        super().__init__(ops, spec)
        in_fp8 = ops.cache_dtype == FP8
        tune = tune_attention if in_fp8 else tune_deterministic_attention
        tuning = tune(ops.runtime.device, spec, ops.cache_dtype)
        self.metadata = (AttentionMetadata if in_fp8 else DeterministicMetadata)(
            ops.bounds, spec, tuning
        )
        partials = self.metadata.max_partials, spec.queries
        self.partials = ops.runtime.zeros([*partials, spec.width], "float32")
        self.masses = ops.runtime.zeros([*partials, 2], "float32")

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        return self.metadata.table_shapes()

    def plan(self, step: Step, tokens: int) -> bool:
        return self.metadata.write(self.ops.rows, step, tokens).kind == "cascade"

    def mean_squares(self, qkv: SplitKPartials, layer: AttentionLayer, share: float = 1) -> Tensor:
        out = self.ops.buffer("mean squares", qkv.shape[-2], 2, dtype="float32")
        mean_squares(self.ops.launch, out, qkv, layer, share)
        return out

    def rope_kv(
        self,
        batch: TritonBatch,
        qkv: SplitKPartials,
        layer: AttentionLayer,
        squares: Tensor | None = None,
    ) -> Queries:
        ops, heads = self.ops, self.spec
        queries = ops.buffer("queries", qkv.shape[-2], heads.queries * heads.width)
        rope_kv(ops.launch, queries, qkv, ops.tables, batch.pool, layer, squares)
        return (queries, qkv) if layer.gated else queries

    def attention(self, batch: TritonBatch, queries: Queries, layer: AttentionLayer) -> Tensor:
        if not layer.gated:
            return self._attend(batch, queries, layer)
        out = self._attend(batch, queries[0], layer)
        gate_heads(self.ops.launch, out, queries[1], layer)
        return out

    def _attend(self, batch: TritonBatch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        (shape, pool), out = batch, self.ops.buffer("attention", *queries.shape)
        metadata, tuning, geometry = self.metadata, self.metadata.tuning, self._geometry(pool)
        inputs = queries, pool.pointer(layer.keys), pool.pointer(layer.values)
        on_hopper, prefill, cascade, decode = DETERMINISTIC if tuning.segment else FASTEST

        def launch(kernel: Any, programs: int, tile: Tile, *args: Any, **options: Any) -> None:
            pointers = (
                self.ops.tables[arg].pointer if isinstance(arg, str) else arg for arg in args
            )
            options |= {"num_warps": tile.warps, "num_stages": tile.stages}
            if tuning.segment:
                options |= {"SEGMENT": tuning.segment}
            if layer.kv_scales is not None:
                options |= {"kv_scales": layer.kv_scales}
            grid = (programs,) if tile.hopper else (self.spec.kv, programs)
            self.ops.launch(kernel, grid, *pointers, geometry, tile.queries, tile.keys, **options)

        if shape.kind == "mixed":
            args = tuning.prefill, out, *inputs, "rows", "blocks", "counts", "tiles"
            if tuning.prefill.hopper:
                launch(on_hopper, self.ops.runtime.device.processors, *args)
            else:
                launch(prefill, metadata.num_tiles(shape.tokens), *args)
        if shape.kind != "decode":
            launch(
                cascade, metadata.num_groups, tuning.cascade,
                *inputs, "blocks", "counts", "groups", "members", self.partials, self.masses,
            )  # fmt: skip
        launch(
            decode, metadata.num_parts(shape.tokens), self._decode_tile(shape),
            out, *inputs, "rows", "blocks", "parts", self.partials, self.masses, "arrivals",
            token_offsets=self.ops.tables["token_offsets"].pointer,
            PADDED_GROUP=triton.next_power_of_2(self.spec.group),
        )  # fmt: skip
        return out

    def _decode_tile(self, shape: Shape) -> Tile:
        tuning = self.metadata.tuning
        if shape.tokens <= FEW_ROWS:
            return tuning.lone_decode or tuning.decode
        if shape.kind != "mixed" and shape.tokens * self.spec.kv > tuning.decode_programs:
            return tuning.crowded_decode or tuning.decode
        return tuning.decode

    def _geometry(self, pool: KvPool) -> Geometry:
        heads = self.spec
        return Geometry(
            KV_HEADS=tl.constexpr(heads.kv),
            GROUP=tl.constexpr(heads.group),
            WIDTH=tl.constexpr(heads.width),
            PADDED_WIDTH=tl.constexpr(max(triton.next_power_of_2(heads.width), 16)),
            SCALE=tl.constexpr(math.log2(math.e) / math.sqrt(heads.width)),
            BLOCK_SIZE=tl.constexpr(pool.layout.block_size),
            BLOCK_STRIDE=tl.constexpr(pool.layout.block_elements),
            ROW_BLOCKS=tl.constexpr(self.metadata.bounds.blocks_per_row),
        )
