"""The CPU back end: Sluice's own kernels, compiled by llvmlite, on packed weights."""

from importlib import metadata
from typing import cast

from sluice.kernels.cpu_ops.jit import target
from sluice.kernels.cpu_ops.op_set import CpuOps
from sluice.kernels.ops import Ops
from sluice.kernels.runtime.base import DType
from sluice.kernels.state.kv_pool import KvPool
from sluice.services.worker.backends.base import Backend, BackendFallback
from sluice.services.worker.backends.cpu_replay import PackedParameters, ReplayedGraphs
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.quantization import Quantization


class CpuBackend(Backend):
    """Runs kernels/cpu_ops/, and replays small forward passes as one call."""

    op_set = "kernels"

    def fallback(self) -> BackendFallback | None:
        reference = BackendFallback("--cpu-ops paddle", {"cpu_ops": "paddle"})
        return None if self.settings.deterministic else reference

    def describe_device(self) -> str:
        return f"{target.host_target()!r}, llvmlite {metadata.version('llvmlite')}"

    def weights_size(self, config: ModelConfig, params: Parameters) -> tuple[int, str]:
        if config.dtype in ("bfloat16", "float16") and not params.quantization:
            return params.nbytes // 2, "16 bits"  # once they are packed
        return super().weights_size(config, params)

    def make_parameters(self, dtype: DType, quantization: Quantization | None) -> Parameters:
        return PackedParameters(self.runtime, dtype, quantization)

    def make_graphs(
        self, model: DecoderModel, ops: Ops, pool: KvPool, params: Parameters, ranks: int
    ) -> Graphs:
        if ranks > 1 or not cast(CpuOps, ops).is_replayable:  # collectives cannot be replayed
            return Graphs(model, ops, pool)
        return ReplayedGraphs(model, ops, pool, params)

    def allocate_after_load(self, graphs: Graphs) -> None:
        graphs.allocate()  # only now, as the weights' precision chooses their kernels
