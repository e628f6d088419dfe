"""WorkerBuilder: builds a worker's model, ops, KV pool and runner, at the start and on wakes."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import msgspec

from sluice.kernels.ops import Ops
from sluice.kernels.runtime.base import FP8
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.routes import declare_routes
from sluice.kernels.state.row_states import RowStates
from sluice.kernels.state.rows import Bounds
from sluice.kernels.vision.select import tower_ops
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.drafters.costs import step_costs, token_work
from sluice.services.worker.drafters.head_passes import HeadGraphs
from sluice.services.worker.drafters.heads import DraftHead
from sluice.services.worker.drafters.select import declare_head, find_head, select_drafter
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.step.pooling import PoolingGraphs, PoolingRunner
from sluice.services.worker.step.runner import ModelRunner
from sluice.services.worker.step.tiles import RowTiles
from sluice.services.worker.tensor_parallel.all_reduce import AllReduceOps
from sluice.services.worker.tensor_parallel.group import ALONE, RankGroup
from sluice.services.worker.tensor_parallel.shards import Shard
from sluice.services.worker.vision.select import TOWERS
from sluice.services.worker.vision.store import TileStore
from sluice.services.worker.weights.lora_parts import LoraParts
from sluice.services.worker.weights.parameters import MetaParameters, Parameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig, read_served_config
from sluice.shared.model.format_checks import check_widths, expert_slices, served_quantization
from sluice.shared.protocol.messages import Capacity
from sluice.shared.replay import route_shape
from sluice.shared.setting_types import FIT_POOL
from sluice.shared.settings import Settings
from sluice.shared.speculation import MOST_RUNS_WITH_DRAFTS, NO_SPECULATION, read_speculation
from sluice.shared.vision.registry import find_vision

log = logging.getLogger(__name__)

STATE_SHARE = 1 / 3  # the most of the memory beside the weights that rows' recurrent state takes
TOKEN_ALIGNMENT = 16  # matmuls are fastest on multiples of this, so steps are padded up to one


@dataclass
class AllocatedModel:
    """A model whose parameters have device memory, with the layout of its KV blocks."""

    params: Parameters
    layout: CacheLayout
    network: DecoderModel
    draft_head: DraftHead | None


class WorkerBuilder:
    """Fixes a worker's types and bounds from its settings, and builds its components to them."""

    def __init__(
        self, settings: Settings, backend: Backend, folder: Path, group: RankGroup = ALONE
    ) -> None:
        self.deterministic = backend.is_deterministic
        if settings.deterministic:
            backend.require_determinism()
        self.backend = backend
        self.runtime = backend.runtime
        self.group = group
        self.config = read_served_config(folder, settings)
        self.vision = find_vision(folder, settings)
        self.dtype = backend.choose_dtype(self.config)
        self.quantization = served_quantization(folder, settings)
        check_widths(self.config, self.quantization, group.size)
        self.cache_dtype = self.dtype if settings.kv_cache_dtype == "auto" else FP8
        if self.cache_dtype == FP8 and self.config.latent:
            raise SluiceError(
                f"The latent cache of {self.config.model_type} has no FP8 form. "
                f"Leave out --kv-cache-dtype {settings.kv_cache_dtype}."
            )
        self._formats = self.quantization.formats if self.quantization else []
        if any(format.rounds_inputs for format in self._formats) or self.cache_dtype == FP8:
            backend.require_fp8()
        self._budget = settings.max_num_batched_tokens or backend.step_tokens
        self._whole_image = self.vision.whole_tokens if self.vision else 0
        self._fits_pool = settings.max_model_len == FIT_POOL
        self.bounds = Bounds(
            rows=settings.max_num_seqs,
            context=self.config.context_length(settings.max_model_len),
            block_size=settings.block_size,
            tokens=-(-(self._budget + self._whole_image) // TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT,
            speculation=read_speculation(settings.speculative_config),
            routes=route_shape(self.config, settings.enable_return_routed_experts),
        )
        if self.config.pooling:  # the token that stands for a vector must fit too
            context = self.bounds.context + 1
            self.bounds = replace(self.bounds, context=context, speculation=NO_SPECULATION)
        self._takes_adapters = settings.enable_lora
        self.head_source = find_head(self.bounds.speculation, folder, self.config, settings)
        self._expert_slices = expert_slices(self.config, self.quantization, group.size)
        self._rank_config = self._config_of(group.rank)
        # Of the whole model: over all ranks, with no repeats.
        self.meta_params, layout = self._measure(self.config)
        own_params, own_layout = self._measure_rank(self.meta_params, layout)
        self.shard = Shard(group, self.meta_params, own_params, self._expert_slices)
        parts = _distinct_parts(layout, own_layout, group.size)  # each has all the routed experts
        self._own_layout = self._with_routes(own_layout)
        self.block_bytes = parts * own_layout.block_bytes
        self.bounds = replace(own_layout.fit(self.bounds), rows=self._rows_that_fit(settings))
        if own_params.lora:  # the spare slot takes a replacement while requests finish on the old
            lora = own_params.lora.bounds(settings.max_loras + 1, settings.max_lora_rank)
            self.bounds = replace(self.bounds, lora=lora)
        self.tiles = self._tile_store()

    def capacity(self, num_blocks: int) -> Capacity:
        """Return the limits that the scheduler must plan within, for a pool of this size."""
        bounds, layout = self.bounds, self._own_layout
        capacity = Capacity(
            bounds.context,
            bounds.rows,
            self._budget,
            bounds.block_size,
            num_blocks,
            bounds.speculation.tokens,
            min(bounds.runs, MOST_RUNS_WITH_DRAFTS),
            self.backend.free_tokens,
            self.group.size,
            dtype=self.dtype,
            quantization=self._formats[0].name if self._formats else None,
            has_full_group=bool(layout.groups[0]),
            window_groups=bounds.groups - 1,
            window=bounds.window,
            grid=bounds.grid,
            max_adapters=bounds.lora.slots if bounds.lora else 0,
            snapshot_blocks=layout.snapshot_blocks,
            pools_every_token=bool(self.config.pooling and self.config.pooling.reads_every_token),
            image_room=self.tiles.room,
            image_work=self.tiles.work_in_tokens(token_work(self.config, self.shard.own)),
            whole_image_tokens=self._whole_image,
            step_costs=step_costs(self.config, self.shard.own, layout, self.backend),
        )
        if self._fits_pool:
            return msgspec.structs.replace(capacity, max_model_len=capacity.max_request_tokens)
        return capacity

    def allocate_model(self, fix: str) -> AllocatedModel:
        """Allocate this rank's model, unfilled. `fix` is the advice for when it does not fit."""
        nbytes, dtype = self.backend.weights_size(self.config, self.shard.own)
        self.runtime.device.require(nbytes, f"the weights in {dtype}", fix)
        params, layout = self.backend.make_parameters(self.dtype, self.quantization), self._layout()
        params.lora = self._lora_parts()
        positions = self.bounds.context + (self.bounds.tokens if self.vision else 0)  # see RowTiles
        network = DecoderModel(self._rank_config, params, layout, positions, self.vision)
        head = declare_head(self.head_source, network, self.group.size)
        return AllocatedModel(params, self._with_routes(layout), network, head)

    def build_graphs(self, model: AllocatedModel) -> Graphs:
        """Build the ops and the step functions, over a pool of the null block, to warm up on."""
        specs, vocab = model.network.mixers, self.config.vocab_size
        if head := model.draft_head:
            specs.append(head.layer.mixer.spec)
        if pooling := self.config.pooling:
            vocab = len(pooling.labels) or 1
        ops = self.backend.make_ops(self.bounds, specs, vocab, self.dtype, self.cache_dtype)
        if self.group.size > 1:
            scattered = self.shard.scattered_weights(model.params)
            ops = cast(Ops, AllReduceOps(ops, self.runtime, self.group.size, scattered))
        states = RowStates(self.runtime.device, model.layout.states.values(), self.bounds.rows)
        pool = KvPool(self.runtime.device, model.layout, 0, states)
        if pooling:
            return PoolingGraphs(model.network, ops, pool, pooling)
        if head:
            return HeadGraphs(model.network, head, ops, pool)
        return self.backend.make_graphs(model.network, ops, pool, model.params, self.group.size)

    def build_runner(
        self, graphs: Graphs, num_blocks: int, grammars: GrammarCompiler, fix: str, reserve: int = 0
    ) -> ModelRunner:
        """Allocate the KV pool, capture the graphs and return the runner.

        `reserve` bytes must be free besides the pool. `fix` is the advice for when they are not.
        """
        device, layout = self.runtime.device, graphs.pool.layout
        device.synchronize()
        needed = (num_blocks + 1) * layout.block_bytes + reserve
        with self.group.failing_together():  # all ranks capture their collectives, or none does
            device.require(needed, f"a KV pool of {num_blocks} blocks", fix)
            self.backend.allocate_after_load(graphs)
            graphs.pool = KvPool(device, layout, num_blocks, graphs.pool.states)
        self.backend.capture(graphs)
        with self.group.failing_together():
            if isinstance(graphs, PoolingGraphs):
                return PoolingRunner(device, graphs, grammars, self.config.vocab_size)
            tiles, drafter = self._row_tiles(graphs), select_drafter(graphs, self.group.size)
            return ModelRunner(device, graphs, grammars, self.config.vocab_size, tiles, drafter)

    def _tile_store(self) -> TileStore:
        params, width = MetaParameters(self.runtime, self.dtype), self.config.hidden_size
        tower = TOWERS[type(self.vision)](self.vision, params, width) if self.vision else None
        return TileStore(tower, self.bounds.context, self.runtime.device.kind == "cpu")

    def _row_tiles(self, graphs: Graphs) -> RowTiles | None:
        if not self.vision:
            return None
        ops = tower_ops(self.runtime, self.dtype)
        return RowTiles(graphs.model, graphs.ops.rows, self.tiles, ops)

    def _rows_that_fit(self, settings: Settings) -> int:
        """Return --max-num-seqs, or fewer if their recurrent state would crowd out the KV pool."""
        rows = settings.max_num_seqs
        if not (row_bytes := sum(state.nbytes for state in self._own_layout.states.values())):
            return rows
        usable = self.runtime.device.memory()[1] * settings.gpu_memory_utilization
        largest = self.shard.own  # all ranks must come to one number
        if (first := self._config_of(0)) != self._rank_config:
            largest, _ = self._measure(first, self.group.size)
        room = STATE_SHARE * (usable - self.backend.weights_size(self.config, largest)[0])
        if (most := max(int(room // row_bytes), 1)) < rows:
            problem = "Running at most %d requests at once, not %d: each has %.0f MiB of state"
            log.warning(problem, most, rows, row_bytes / 2**20)
        return min(rows, most)

    def _config_of(self, rank: int) -> ModelConfig:
        return self.config.share(self.group.size, len(self._expert_slices[rank]))

    def _measure(self, config: ModelConfig, ranks: int = 1) -> tuple[MetaParameters, CacheLayout]:
        """Return a model's parameters without their memory, and the layout of its KV."""
        meta_params = MetaParameters(self.runtime, self.dtype, self.quantization)
        layout, meta_params.lora = self._layout(), self._lora_parts()
        declare_head(
            self.head_source, DecoderModel(config, meta_params, layout, 1, self.vision), ranks
        )
        return meta_params, layout

    def _measure_rank(
        self, params: MetaParameters, layout: CacheLayout
    ) -> tuple[MetaParameters, CacheLayout]:
        """Measure this rank's share of a model with these measures."""
        try:
            ranks = self.group.size
            return (params, layout) if ranks == 1 else self._measure(self._rank_config, ranks)
        except SluiceError as error:
            problem = f"--tensor-parallel-size {self.group.size} cuts the model too fine"
            raise SluiceError(f"{problem}. On each rank, {error}") from error

    def _lora_parts(self) -> LoraParts | None:
        return LoraParts(self.dtype) if self._takes_adapters else None

    def _layout(self) -> CacheLayout:
        return CacheLayout(self.bounds.block_size, self.cache_dtype)

    def _with_routes(self, layout: CacheLayout) -> CacheLayout:
        if self.bounds.routes:
            declare_routes(layout, self.bounds.routes)
        return layout


def _distinct_parts(whole: CacheLayout, own: CacheLayout, ranks: int) -> int:
    """Count the different shares of a block. Ranks that repeat all their KV heads have one."""
    if own.states:
        return ranks
    return math.lcm(*(whole.regions[name].heads // one.heads for name, one in own.regions.items()))
