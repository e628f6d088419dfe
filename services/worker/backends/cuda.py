"""The CUDA back end: the Triton kernels, warmed up at the start and replayed from CUDA graphs."""

from importlib import metadata

from sluice.kernels.runtime.base import DType, Runtime
from sluice.services.worker.backends.base import Backend, BackendFallback
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.tensor_parallel.collective_check import can_capture_all_reduce
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig
from sluice.shared.settings import Settings

GRAPH_RESERVE = 1 << 30


class TritonBackend(Backend):
    """Runs kernels/triton_ops/ eagerly. Tests use it on the CPU, in Triton's interpreter."""

    op_set = "triton"

    def describe_device(self) -> str:
        return f"{self.runtime.device.description}, triton {metadata.version('triton')}"

    def _op_options(self, dtype: DType, cache_dtype: DType) -> tuple[object, ...]:
        return dtype, cache_dtype


class CudaBackend(TritonBackend):
    """Runs the Triton kernels on a card, from CUDA graphs unless --enforce-eager is given."""

    step_tokens = 8192
    free_tokens = 256
    ridge = 192
    step_overhead = 1 << 30
    no_room_advice = "Raise --gpu-memory-utilization, or lower"

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        super().__init__(settings, runtime)
        self._use_graphs(not settings.enforce_eager)

    def fallback(self) -> BackendFallback | None:
        eager = BackendFallback("--enforce-eager", {"enforce_eager": True})
        return eager if self._uses_graphs else None

    def check_collectives(self, group: RankGroup) -> None:
        super().check_collectives(group)
        all_use_graphs = all(group.gather(self._uses_graphs, bool))  # each had its own self-check
        self._use_graphs(all_use_graphs and can_capture_all_reduce(self.runtime, group))

    def require_fp8(self) -> None:
        if (device := self.runtime.device).capability < (8, 9):
            raise SluiceError(
                f"{device.description} has no FP8, which needs compute capability 8.9 (Ada or "
                "Hopper). Serve a 16-bit checkpoint, without --quantization and --kv-cache-dtype."
            )

    def choose_dtype(self, config: ModelConfig) -> DType:
        if self.settings.dtype in ("float32", "float"):
            return "float32"
        wanted = config.dtype if self.settings.dtype == "auto" else self.settings.dtype
        return "float16" if wanted in ("float16", "half") else "bfloat16"

    def warm_up(self, graphs: Graphs) -> None:
        graphs.warm_up()

    def allocate_on_wake(self, graphs: Graphs) -> None:
        graphs.allocate()  # the start compiled every kernel

    def capture(self, graphs: Graphs) -> None:
        if self._uses_graphs:
            graphs.capture(self.runtime)

    def room_for_pool(self, free: int, total: int, free_at_start: int, ranks: int) -> float:
        allowed = total * self.settings.gpu_memory_utilization - (free_at_start - free)
        return min(allowed, free) - self.graph_reserve

    def _use_graphs(self, wanted: bool) -> None:
        self._uses_graphs, self.graph_reserve = wanted, GRAPH_RESERVE if wanted else 0
