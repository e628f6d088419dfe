"""The two halves of a step, forward and sample, run eagerly or replayed from CUDA graphs.

They are captured apart: a forward pass depends on the number of tokens, and the head only on the
number of runs.
"""

from functools import partial

from sluice.kernels.ops import Ops, Shape
from sluice.kernels.pool import Pool
from sluice.kernels.runtime.base import Graph, Runtime, Tensor
from sluice.services.worker.models.dense import DenseModel


class Graphs:
    def __init__(self, model: DenseModel, ops: Ops, pool: Pool) -> None:
        self.model = model
        self.ops = ops
        self.pool = pool
        self._hidden: Tensor = None  # where graphs are used, every shape leaves it at one address
        self._forward_graphs: dict[Shape, Graph] = {}
        self._sample_graphs: dict[int, Graph] = {}

    def __len__(self) -> int:
        return len(self._forward_graphs) + len(self._sample_graphs)

    def forward(self, shape: Shape) -> None:
        if self._forward_graphs:
            self._forward_graphs[shape].replay()
        else:
            self._forward(shape)

    def sample(self, runs: int) -> None:
        if self._sample_graphs:
            self._sample_graphs[runs].replay()
        else:
            self._sample(runs)

    def warm_up(self) -> None:
        """Run every shape on padding alone, so that all is compiled and allocated."""
        shapes, run_counts = self.ops.shapes()
        self.ops.stage(self.ops.rows.advance([], []))
        for shape in shapes:
            self._forward(shape)
        for runs in run_counts:
            self._sample(runs)

    def capture(self, runtime: Runtime) -> None:
        shapes, run_counts = self.ops.shapes()
        self._forward_graphs = {s: runtime.capture(partial(self._forward, s)) for s in shapes}
        self._sample_graphs = {n: runtime.capture(partial(self._sample, n)) for n in run_counts}

    def _forward(self, shape: Shape) -> None:
        self._hidden = self.model.forward(self.ops, self.ops.prepare(shape, self.pool))

    def _sample(self, runs: int) -> None:
        self.ops.sample(self.ops.logits(self._hidden, runs, self.model.head))
