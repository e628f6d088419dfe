"""A worker on the CPU's kernels: weights that are packed as they load, and replayed passes."""

from threading import Event

from sluice.kernels.cpu_ops.op_set import CpuOps
from sluice.kernels.cpu_ops.packed import Packed
from sluice.kernels.cpu_ops.target import host_target
from sluice.kernels.ops import Ops, Shape
from sluice.kernels.pool import Pool
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.services.worker.graphs import Graphs
from sluice.services.worker.models.dense import DenseModel
from sluice.services.worker.parameters import Parameters
from sluice.shared.quantization import Quantization

MOST_REPLAYED_TOKENS = 64  # beyond this, Python's share of a pass is too small to matter


class PackedParameters(Parameters):
    def __init__(self, runtime: Runtime, dtype: DType, quantization: Quantization | None) -> None:
        super().__init__(runtime, dtype, quantization)
        self.moved = Event()  # a weight does when an update takes it to another precision

    def _allocate_weight(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return Packed(self.runtime, shape, dtype, host_target().panel, self.moved.set)


class ReplayedGraphs(Graphs):
    """The first forward pass of each small size is recorded. Later ones are a single call."""

    ops: CpuOps

    def __init__(self, model: DenseModel, ops: Ops, pool: Pool, params: Parameters) -> None:
        assert isinstance(ops, CpuOps) and isinstance(params, PackedParameters)
        super().__init__(model, ops, pool)
        self._moved = params.moved
        self._passes: dict[int, tuple[bytes, list[Tensor]]] = {}  # commands and results, by tokens
        self._recorded_on = ""

    def forward(self, shape: Shape) -> None:
        if self._moved.is_set() or self._recorded_on != self.pool.memory.id:
            self._moved.clear()
            self._passes.clear()
            self._recorded_on = self.pool.memory.id
        if shape.tokens > MOST_REPLAYED_TOKENS:
            super().forward(shape)
        elif shape.tokens in self._passes:
            commands, self._hidden = self._passes[shape.tokens]
            self.ops.team.replay(commands)
        else:
            with self.ops.team.recording() as launched:
                super().forward(shape)
            self._passes[shape.tokens] = b"".join(launched), self._hidden
