"""The CPU back end's stand-in for CUDA graphs, and the packed weights that its recordings read."""

from collections.abc import Callable, Hashable
from functools import partial
from threading import Event
from typing import Any

from sluice.kernels.cpu_ops.jit.target import host_target
from sluice.kernels.cpu_ops.op_set import CpuOps
from sluice.kernels.cpu_ops.packed import Packed
from sluice.kernels.ops import Ops, Shape
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.models.mixer import ImageInputs
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.quantization import Quantization

MOST_REPLAYED_TOKENS = 64  # beyond this, Python's share of a pass is too small to matter


class PackedParameters(Parameters):
    """Parameters whose matrices are packed into panels for the CPU's matmul as they load."""

    def __init__(self, runtime: Runtime, dtype: DType, quantization: Quantization | None) -> None:
        super().__init__(runtime, dtype, quantization)
        self.moved = Event()  # set when an update reallocates a weight, so recordings go stale

    def set_tied(self, name: str, tied: bool) -> None:
        if tied != self.is_tied(name):
            self.moved.set()
        super().set_tied(name, tied)

    def _allocate_weight(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return Packed(self.runtime, shape, dtype, host_target().panel, self.moved.set)


class ReplayedGraphs(Graphs):
    """Records the first forward pass and head of each small size, and replays it as one call."""

    def __init__(self, model: DecoderModel, ops: Ops, pool: KvPool, params: Parameters) -> None:
        assert isinstance(ops, CpuOps) and isinstance(params, PackedParameters)
        super().__init__(model, ops, pool)
        self._team, self._moved = ops.thread_pool, params.moved
        self._records: dict[Hashable, tuple[bytes, Any]] = {}  # commands, and their result
        self._recorded_on = ""

    def forward(self, shape: Shape, images: ImageInputs | None = None) -> None:
        if self._moved.is_set() or self._recorded_on != self.pool.memory.id:
            self._moved.clear()
            self._records.clear()
            self._recorded_on = self.pool.memory.id
        super().forward(shape, images)

    def _forward(self, shape: Shape) -> None:
        self._replay("_hidden", shape.tokens, partial(super()._forward, shape))

    def _make_logits(self, runs: int) -> None:
        self._replay("_logits", runs, partial(super()._make_logits, runs))

    def _replay(self, result: str, size: int, function: Callable[[], None]) -> None:
        """Replay or record `function`. `result` names the attribute that it sets."""
        key = result, size, self.ops.adapters.is_on
        if size > MOST_REPLAYED_TOKENS:
            function()
        elif record := self._records.get(key):
            self._team.replay(record[0])
            setattr(self, result, record[1])
        else:
            with self._team.recording() as commands:
                function()
            self._records[key] = b"".join(commands), getattr(self, result)
