"""Backend: what a worker does differently for each set of kernels and each device."""

import logging
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from sluice.kernels.op_sets import find_op_set
from sluice.kernels.ops import MixerSpec, Ops
from sluice.kernels.runtime.base import DType, Runtime
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.rows import Bounds
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.tensor_parallel.collective_check import check_all_reduce
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.quantization import Quantization
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

CPU_POOL_SHARE, CPU_POOL_LIMIT = 0.25, 4 << 30  # of the free memory, and in bytes


class BackendFallback(NamedTuple):
    """A slower way to run, for when the self-check fails."""

    flag: str
    settings: dict[str, object]


class Backend:
    """The hooks that a worker calls as it is built, started and woken.

    The defaults suit ops that run eagerly on the CPU.
    """

    op_set: ClassVar[str]  # its name in kernels/op_sets.py
    is_deterministic = True  # whether a token's bits are the same in any step
    step_tokens = 512  # the default of --max-num-batched-tokens
    free_tokens = 0  # a step of so many tokens takes little longer than reading the weights
    ridge = 8  # so many tokens' arithmetic takes as long as reading the weights in 16 bits
    step_overhead = 1 << 23  # bytes that could be read in the time that any step takes
    graph_reserve = 0  # bytes left free for graphs, which are captured after the pool is allocated
    no_room_advice = "Free some, or lower"  # the start of the advice when no KV pool fits

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self.settings = settings
        self.runtime = runtime

    def fallback(self) -> BackendFallback | None:
        """Return what the self-check tries next, if its tiny model fails with these settings."""
        return None

    def check_collectives(self, group: RankGroup) -> None:
        """Try the all-reduce of several ranks that have joined, as the steps will use it."""
        check_all_reduce(self.runtime, group)

    def require_determinism(self) -> None:
        """Refuse the settings under which --deterministic could not keep its promise."""

    def require_fp8(self) -> None:
        """Refuse a device that cannot serve weights or KV in FP8."""

    def choose_dtype(self, config: ModelConfig) -> DType:
        """Return the type to compute in, given --dtype and the checkpoint's own."""
        if (dtype := self.settings.dtype) not in ("auto", "float32", "float"):
            log.info("The CPU computes in float32, not in --dtype %s", dtype)
        return "float32"

    def describe_device(self) -> str:
        """Return what the KV's bits depend on in this device, for the KV fingerprint."""
        return self.runtime.device.kind

    def weights_size(self, config: ModelConfig, params: Parameters) -> tuple[int, str]:
        """Return the bytes that the weights will take on the device, and the type's name."""
        return params.nbytes, str(params.dtype)

    def make_parameters(self, dtype: DType, quantization: Quantization | None) -> Parameters:
        return Parameters(self.runtime, dtype, quantization)

    def make_ops(
        self,
        bounds: Bounds,
        specs: Iterable[MixerSpec[Any]],
        vocab_size: int,
        dtype: DType,
        cache_dtype: DType,
    ) -> Ops:
        options = self._op_options(dtype, cache_dtype)
        return find_op_set(self.op_set)(self.runtime, bounds, specs, vocab_size, *options)

    def make_graphs(
        self, model: DecoderModel, ops: Ops, pool: KvPool, params: Parameters, ranks: int
    ) -> Graphs:
        return Graphs(model, ops, pool)

    def warm_up(self, graphs: Graphs) -> None:
        """Compile kernels and allocate buffers at the start, while the weights still load."""

    def allocate_on_wake(self, graphs: Graphs) -> None:
        """Allocate again, after a sleep, the buffers that `warm_up` did."""

    def allocate_after_load(self, graphs: Graphs) -> None:
        """Allocate what depends on the loaded weights, just before the KV pool."""

    def capture(self, graphs: Graphs) -> None:
        """Capture CUDA graphs: once the pool is there, and again whenever a weight has moved."""

    def room_for_pool(self, free: int, total: int, free_at_start: int, ranks: int) -> float:
        """Return the bytes that one rank's KV pool may take, once all else is allocated."""
        return min(free * CPU_POOL_SHARE, CPU_POOL_LIMIT) / ranks

    def _op_options(self, dtype: DType, cache_dtype: DType) -> tuple[object, ...]:
        """Return the further arguments of the op set's constructor."""
        return ()
