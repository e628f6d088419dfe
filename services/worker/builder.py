"""The sizes and types that a worker keeps for life, and how each of its parts is built to them."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import cast

from sluice.kernels.layers import Heads, LatentHeads
from sluice.kernels.op_sets import find_op_set
from sluice.kernels.ops import Ops
from sluice.kernels.runtime.base import FP8, DType, Runtime
from sluice.kernels.runtime.device import Device
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds
from sluice.services.worker.determinism import require_determinism
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.models.select import build_model, latent_heads
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.step.runner import ModelRunner
from sluice.services.worker.tensor_parallel.all_reduce import AllReduceOps
from sluice.services.worker.tensor_parallel.group import ALONE, RankGroup
from sluice.services.worker.tensor_parallel.shards import Shard, config_of_rank
from sluice.services.worker.weights.parameters import MetaParameters, Parameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig, read_model_config
from sluice.shared.model.quantization import Quantization, read_quantization
from sluice.shared.protocol.messages import Capacity
from sluice.shared.settings import Settings
from sluice.shared.speculation import read_speculation

STEP_TOKENS = {"cuda": 8192, "cpu": 512}
FREE_TOKENS = {"cuda": 256, "cpu": 0}  # so many take little longer than reading the weights
TOKEN_ALIGNMENT = 16  # matmuls are fastest on multiples of this, so steps are padded up to one
GRAPH_RESERVE = 1 << 30  # bytes of the card left for graphs, which are captured after the pool


@dataclass
class AllocatedModel:
    params: Parameters
    layout: CacheLayout
    network: DecoderModel


class WorkerBuilder:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        triton: bool,
        folder: Path,
        group: RankGroup = ALONE,
    ) -> None:
        self.deterministic = settings.deterministic
        if self.deterministic:
            require_determinism(settings, triton)
        self.runtime = runtime
        self.group = group
        self.config = read_model_config(folder)
        self.dtype = _choose_dtype(settings, self.config, runtime.device)
        self.quantization = read_quantization(folder) or (
            Quantization() if settings.quantization else None
        )
        self.cache_dtype = self.dtype if settings.kv_cache_dtype == "auto" else FP8
        if self.cache_dtype == FP8 and latent_heads(self.config):
            raise SluiceError(
                f"The latent cache of {self.config.model_type} has no FP8 form. "
                f"Leave out --kv-cache-dtype {settings.kv_cache_dtype}."
            )
        if self.quantization or self.cache_dtype == FP8:
            _require_fp8(runtime.device)
        self._triton = triton
        self.op_set = "triton" if triton else settings.cpu_ops
        self.on_cpu_kernels = self.op_set == "kernels"
        if self.on_cpu_kernels:
            _require_compiler()
        self._budget = settings.max_num_batched_tokens or STEP_TOKENS[runtime.device.kind]
        self._captures = runtime.device.kind == "cuda" and not settings.enforce_eager
        self.graph_reserve = GRAPH_RESERVE if self._captures else 0
        self.bounds = Bounds(
            rows=settings.max_num_seqs,
            context=self.config.context_length(settings.max_model_len),
            block_size=settings.block_size,
            tokens=-(-self._budget // TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT,
            speculation=read_speculation(settings.speculative_config),
        )
        self._rank_config = config_of_rank(self.config, group.size)
        self.meta_params, self.block_bytes = self._count(
            self.config
        )  # over all ranks, with no repeats
        self.shard = Shard(group, self.meta_params, self._count_own())

    def capacity(self, num_blocks: int) -> Capacity:
        bounds = self.bounds
        return Capacity(
            bounds.context,
            bounds.rows,
            self._budget,
            bounds.block_size,
            num_blocks,
            bounds.speculation.tokens,
            bounds.runs,
            FREE_TOKENS[self.runtime.device.kind],
            self.group.size,
        )

    def model(self, fix: str) -> AllocatedModel:
        """Its weights have yet to be filled. `fix` is the advice for when they do not fit."""
        nbytes, dtype = self.shard.own.nbytes, str(self.dtype)
        if (
            self.on_cpu_kernels
            and self.config.dtype in ("bfloat16", "float16")
            and not self.quantization
        ):
            nbytes, dtype = nbytes // 2, "16 bits"  # once they are packed
        self.runtime.device.require(nbytes, f"the weights in {dtype}", fix)
        params, layout = self._parameters(), self._layout()
        return AllocatedModel(
            params, layout, build_model(self._rank_config, params, layout, self.bounds.context)
        )

    def graphs(self, model: AllocatedModel) -> Graphs:
        """Over a pool of the null block alone, which is enough to warm up on."""
        ops = self._ops() if self.group.size == 1 else self._reducing(self._ops())
        pool = KvPool(self.runtime.device, model.layout, 0)
        if self.on_cpu_kernels and self.group.size == 1:  # collectives cannot be replayed
            from sluice.services.worker.backends.cpu_replay import ReplayedGraphs

            return ReplayedGraphs(model.network, ops, pool, model.params)
        return Graphs(model.network, ops, pool)

    def runner(
        self, graphs: Graphs, num_blocks: int, grammars: GrammarCompiler, fix: str, reserve: int = 0
    ) -> ModelRunner:
        device, layout = self.runtime.device, graphs.pool.layout
        device.synchronize()
        needed = (num_blocks + 1) * layout.block_bytes + reserve
        with (
            self.group.failing_together()
        ):  # either all ranks capture their collectives, or none does
            device.require(needed, f"a KV pool of {num_blocks} blocks", fix)
            if self.on_cpu_kernels:
                graphs.allocate()  # only now, as the weights' precision chooses their kernels
            graphs.pool = KvPool(device, layout, num_blocks)
        self.capture(graphs)
        with self.group.failing_together():
            return ModelRunner(device, graphs, grammars)

    def capture(self, graphs: Graphs) -> None:
        """On a card, capture the graphs, or capture them again because a weight has moved."""
        if self._captures:
            graphs.capture(self.runtime)

    def _count(self, config: ModelConfig) -> tuple[MetaParameters, int]:
        """A model's parameters, and the bytes of its blocks."""
        meta_params, layout = (
            MetaParameters(self.runtime, self.dtype, self.quantization),
            self._layout(),
        )
        build_model(config, meta_params, layout, context=1)
        return meta_params, layout.block_bytes

    def _count_own(self) -> MetaParameters:
        try:
            return self.meta_params if self.group.size == 1 else self._count(self._rank_config)[0]
        except SluiceError as error:
            problem = f"--tensor-parallel-size {self.group.size} cuts the model too fine"
            raise SluiceError(f"{problem}. On each rank, {error}") from error

    def _reducing(self, ops: Ops) -> Ops:
        return cast(Ops, AllReduceOps(ops, self.runtime, self._triton, self.config.hidden_size))

    def _parameters(self) -> Parameters:
        if self.on_cpu_kernels:
            from sluice.services.worker.backends.cpu_replay import PackedParameters

            return PackedParameters(self.runtime, self.dtype, self.quantization)
        return Parameters(self.runtime, self.dtype, self.quantization)

    def _layout(self) -> CacheLayout:
        return CacheLayout(self.bounds.block_size, self.cache_dtype)

    def _ops(self) -> Ops:
        config = self._rank_config
        heads = latent_heads(config) or Heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim
        )
        op_set = find_op_set(self.op_set, isinstance(heads, LatentHeads))
        options = (self.dtype, self.cache_dtype, self.deterministic) if self._triton else ()
        return op_set(self.runtime, self.bounds, heads, config.vocab_size, *options)


def _require_compiler() -> None:
    try:
        import_module("llvmlite.binding")
    except (ImportError, OSError) as error:  # the second is for a library that does not load
        raise SluiceError(
            f"The CPU's kernels need llvmlite, which cannot be loaded: {error}. "
            "Run `pip install --upgrade llvmlite`, or serve with --cpu-ops paddle."
        ) from error


def _require_fp8(device: Device) -> None:
    if device.kind == "cuda" and device.capability < (8, 9):
        raise SluiceError(
            f"{device.description} has no FP8, which needs compute capability 8.9 (Ada or Hopper). "
            "Serve a 16-bit checkpoint, without --quantization and --kv-cache-dtype."
        )


def _choose_dtype(settings: Settings, config: ModelConfig, device: Device) -> DType:
    if settings.dtype in ("float32", "float"):
        return "float32"
    if device.kind == "cpu":
        if settings.dtype != "auto":
            raise SluiceError(f"The CPU computes in float32. Leave out --dtype {settings.dtype}.")
        return "float32"
    wanted = config.dtype if settings.dtype == "auto" else settings.dtype
    return "float16" if wanted in ("float16", "half") else "bfloat16"
