"""The sampler's launches. Adjusted logits and drafts come from `CpuSampler`, a row at a time."""

import numpy as np

from sluice.kernels.cpu_ops import sampler, steps
from sluice.kernels.cpu_ops.jit.thread_pool import KernelThreadPool
from sluice.kernels.cpu_ops.packed import host_view
from sluice.kernels.reference import draw
from sluice.kernels.reference.sampler import CpuSampler
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.rows import Bounds, Drawn, Row, Run
from sluice.kernels.state.tables import Tables

WORK = 16  # for each logit


class KernelSampler:
    def __init__(
        self, tables: Tables, bounds: Bounds, thread_pool: KernelThreadPool, vocab: int
    ) -> None:
        self._thread_pool = thread_pool
        self._bounds = bounds
        self._host = CpuSampler(tables, bounds.speculation)
        self._state, self._runs, self._drawn, self._scores, self._targets = map(
            tables.host_view, ["rows", "runs", "drawn", "scores", "targets"]
        )
        self._tables = [tables[name].pointer.address for name in ("drawn", "runs", "rows")]
        self._tokens = tables["tokens"].pointer.address
        self._scratch = np.empty((thread_pool.threads, 2, vocab), np.float32)
        self._scratch_address = self._scratch.ctypes.data

    def sample(self, logits: Tensor, adjusted: bool) -> None:
        """Every run that is due draws at once. Draws after a wrong draft are then dropped."""
        runs, vocab = logits.shape
        lines = self._adjust(host_view(logits, "float32")) if adjusted else None
        arrays = logits.data_ptr(), 0 if lines is None else lines.ctypes.data, self._scratch_address
        self._thread_pool.launch(
            sampler.draw, runs, WORK * runs * vocab, *self._tables, *arrays, vocab
        )
        self._thread_pool.launch(
            steps.settle, 1, 0, *self._tables, self._tokens, self._bounds.context, runs
        )
        if self._bounds.speculation.tokens:
            for row in set(self._runs[:runs, Run.ROW][self._drawn[:runs, Drawn.TOKEN] >= 0]):
                self._host.write_drafts(row)

    def score(self, logits: Tensor, first: int) -> None:
        lines, vocab = logits.shape
        tables = self._scores[first:].ctypes.data, self._targets[first:].ctypes.data
        work = WORK * lines * vocab
        self._thread_pool.launch(sampler.score, lines, work, *tables, logits.data_ptr(), vocab)

    def _adjust(self, logits: np.ndarray) -> np.ndarray:
        """Only the lines of adjusted rows that are due are filled, and only those are read."""
        lines, (rows, counts) = np.empty_like(logits), self._runs[: len(logits), :2].T
        state = self._state[rows].T
        is_due = (state[Row.COMPUTED] + counts >= state[Row.LENGTH]) & (state[Row.DONE] == 0)
        for run in np.flatnonzero(is_due & (state[Row.LENGTH] < state[Row.ADJUST_UNTIL])).tolist():
            lines[run] = self._host.adjust(draw.clamp(logits[run]), rows[run], run)
        return lines
