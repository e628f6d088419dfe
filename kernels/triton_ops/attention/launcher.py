"""Paged attention for a whole step: launches the kernels that its shape calls for."""

import math
from typing import Any

import triton
import triton.language as tl

from sluice.kernels.layers import AttentionLayer, Heads
from sluice.kernels.ops import Shape
from sluice.kernels.runtime.base import Runtime, Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.tables import Tables
from sluice.kernels.triton_ops.attention.decode import cascade_attention, decode_attention
from sluice.kernels.triton_ops.attention.deterministic import (
    deterministic_cascade,
    deterministic_decode,
    deterministic_prefill,
)
from sluice.kernels.triton_ops.attention.hopper_deterministic import hopper_deterministic
from sluice.kernels.triton_ops.attention.hopper_prefill import hopper_attention
from sluice.kernels.triton_ops.attention.inner_loop import Geometry
from sluice.kernels.triton_ops.attention.metadata import AttentionMetadata
from sluice.kernels.triton_ops.attention.prefill import prefill_attention
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.tuning import Tile

FEW_ROWS = 8
FASTEST = hopper_attention, prefill_attention, cascade_attention, decode_attention
DETERMINISTIC = (
    hopper_deterministic,
    deterministic_prefill,
    deterministic_cascade,
    deterministic_decode,
)


class Attention:
    """Launches the prefill, cascade and decode kernels, and owns the buffers for their partials."""

    def __init__(
        self,
        runtime: Runtime,
        launch: Launcher,
        tables: Tables,
        metadata: AttentionMetadata,
        heads: Heads,
    ) -> None:
        self.launch = launch
        self.tables = tables
        self.metadata = metadata
        self.heads = heads
        self._processors = runtime.device.processors
        self.partials = runtime.zeros(
            [metadata.max_partials, heads.queries, heads.width], "float32"
        )
        mass = 2 if metadata.tuning.segment else 1
        self.masses = runtime.zeros([metadata.max_partials, heads.queries, mass], "float32")

    def __call__(
        self, out: Tensor, queries: Tensor, shape: Shape, pool: KvPool, layer: AttentionLayer
    ) -> None:
        metadata, tuning, geometry = self.metadata, self.metadata.tuning, self._geometry(pool)
        inputs = queries, pool.pointer(layer.keys), pool.pointer(layer.values)
        on_hopper, prefill, cascade, decode = DETERMINISTIC if tuning.segment else FASTEST

        def launch(kernel: Any, programs: int, tile: Tile, *args: Any, **options: Any) -> None:
            pointers = (self.tables[arg].pointer if isinstance(arg, str) else arg for arg in args)
            options |= {"num_warps": tile.warps, "num_stages": tile.stages}
            if tuning.segment:
                options |= {"SEGMENT": tuning.segment}
            if layer.kv_scales is not None:
                options |= {"kv_scales": layer.kv_scales}
            grid = (programs,) if tile.hopper else (self.heads.kv, programs)
            self.launch(kernel, grid, *pointers, geometry, tile.queries, tile.keys, **options)

        if shape.kind == "mixed":
            args = tuning.prefill, out, *inputs, "rows", "blocks", "counts", "tiles"
            if tuning.prefill.hopper:
                launch(on_hopper, self._processors, *args)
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
            token_offsets=self.tables["token_offsets"].pointer,
            PADDED_GROUP=triton.next_power_of_2(self.heads.group),
        )  # fmt: skip

    def _decode_tile(self, shape: Shape) -> Tile:
        tuning = self.metadata.tuning
        if shape.tokens <= FEW_ROWS:
            return tuning.lone_decode or tuning.decode
        if shape.kind != "mixed" and shape.tokens * self.heads.kv > tuning.decode_programs:
            return tuning.crowded_decode or tuning.decode
        return tuning.decode

    def _geometry(self, pool: KvPool) -> Geometry:
        heads = self.heads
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
