"""Grouped-query attention in Triton: launches the kernels that a step's shape calls for."""

import math
from typing import Any

import triton
import triton.language as tl

from sluice.kernels.mixers.attention import AttentionLayer, Heads, Queries
from sluice.kernels.ops import SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.rows import Step
from sluice.kernels.triton_ops.attention.decode import cascade_attention, decode_attention
from sluice.kernels.triton_ops.attention.hopper_cascade import hopper_cascade
from sluice.kernels.triton_ops.attention.hopper_decode import hopper_decode
from sluice.kernels.triton_ops.attention.hopper_prefill import hopper_attention
from sluice.kernels.triton_ops.attention.inner_loop import Geometry
from sluice.kernels.triton_ops.attention.metadata import AttentionMetadata
from sluice.kernels.triton_ops.attention.prefill import prefill_attention
from sluice.kernels.triton_ops.attention.rope_kv import gate_heads, mean_squares, rope_kv
from sluice.kernels.triton_ops.attention.softmax import EXACT
from sluice.kernels.triton_ops.attention.tuning import AttentionTile, tune_attention
from sluice.kernels.triton_ops.mixer import TritonBatch, TritonMixer

WIDEST_STASH = 128  # the widest heads whose folded results fit in shared memory in prefill


class TritonAttention(TritonMixer[Heads]):
    """Launches the prefill, cascade and decode kernels, and owns the buffers for their partials."""

    def __init__(self, ops: Any, spec: Heads) -> None:
        super().__init__(ops, spec)
        tuning = tune_attention(ops.runtime.device, spec, ops.dtype, ops.cache_dtype)
        self.metadata = AttentionMetadata(ops.bounds, spec, tuning)
        self.cascades = self.metadata.cascades

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        return {self.named(name): shape for name, shape in self.metadata.table_shapes().items()}

    def plan(self, step: Step, tokens: int) -> bool:
        tables = self.metadata.plan(self.ops.rows, step, tokens)
        for name, values in tables.items():
            self.ops.tables.write(self.named(name), values)
        return "groups" in tables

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
        ops, (shape, pool), metadata, kv = self.ops, batch, self.metadata, self.spec.kv
        tuning, out = metadata.tuning, ops.buffer("attention", *queries.shape)
        inputs = queries, pool.pointer(layer.keys), pool.pointer(layer.values), layer.kv_scales
        state = ops.tables["rows"].pointer, ops.tables[layer.keys.blocks].pointer
        most, geometry = metadata.max_partials * self.spec.queries, self._geometry(layer)
        scratch = (
            ops.buffer(self.named("partials"), most, self.spec.width, most, "float32"),
            ops.buffer(self.named("masses"), most, 2, most, "float32"),
        )

        def launch(kernel: Any, grid: Any, tile: AttentionTile, *args: Any, **sizes: Any) -> None:
            """Launch a kernel. A string among its arguments names one of this mixer's tables."""
            pointers = [
                ops.tables[self.named(x)].pointer if isinstance(x, str) else x for x in args
            ]
            options = {"num_warps": tile.warps, **EXACT}
            options |= {"DEPTH": tile.stages} if tile.hopper else {"num_stages": tile.stages}
            options |= {"maxnreg": tile.registers} if tile.registers else {}
            ops.launch(kernel, grid, *pointers, geometry, tile.queries, **sizes, **options)

        if shape.kind == "mixed":
            args, tile = (out, *inputs, layer.sinks, *state, "counts", "tiles"), tuning.prefill
            if tile.hopper:
                launch(hopper_attention, (tile.programs,), tile, *args, self._stashes())
            else:
                launch(prefill_attention, (kv, metadata.num_tiles(shape.tokens)), tile, *args)
        if shape.kind != "decode" and self.cascades:
            tile = tuning.cascade
            launch(
                hopper_cascade if tile.hopper else cascade_attention, (kv, metadata.num_groups),
                tile, *inputs, *state, "counts", "groups", "members", *scratch,
            )  # fmt: skip
        tile = metadata.decode_tile(shape.tokens)
        launch(
            hopper_decode if tile.hopper else decode_attention,
            (kv, metadata.num_parts(shape.tokens)), tile, out, *inputs, layer.sinks, *state,
            ops.tables["token_offsets"].pointer, "counts", "parts", *scratch, "arrivals",
            AT_ONCE=tile.at_once,
        )  # fmt: skip
        return out

    def _stashes(self) -> Tensor | None:
        """Find room for the folded results of `hopper_attention`, unless shared memory has it."""
        if self.spec.width <= WIDEST_STASH:
            return None
        height = self.metadata.tuning.prefill.programs * self.metadata.tuning.prefill.queries
        return self.ops.buffer("stashes", height, self.spec.width, height, "float32")

    def _geometry(self, layer: AttentionLayer) -> Geometry:
        heads, bounds, tuning = self.spec, self.ops.bounds, self.metadata.tuning
        return Geometry(
            KV_HEADS=tl.constexpr(heads.kv),
            GROUP=tl.constexpr(heads.group),
            WIDTH=tl.constexpr(heads.width),
            PADDED_WIDTH=tl.constexpr(max(triton.next_power_of_2(heads.width), 16)),
            WINDOW=tl.constexpr(heads.window),
            SCALE=tl.constexpr(math.log2(math.e) * layer.score_scale),
            BLOCK_SIZE=tl.constexpr(bounds.block_size),
            BLOCK_STRIDE=tl.constexpr(layer.keys.stride),
            KEYS=tl.constexpr(tuning.keys),
            SEGMENT=tl.constexpr(tuning.segment),
            row_blocks=bounds.blocks_per_row,
        )
