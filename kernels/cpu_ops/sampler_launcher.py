"""Launching the CPU's sampling kernels."""

import numpy as np

from sluice.kernels.cpu_ops import sampler, steps
from sluice.kernels.cpu_ops.jit.thread_pool import KernelThreadPool
from sluice.kernels.cpu_ops.packed import host_view
from sluice.kernels.reference import draw
from sluice.kernels.reference.sampler import ReferenceSampler
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.rows import Bounds, Row, Run
from sluice.kernels.state.tables import Tables

WORK = 16  # for each logit


class KernelSampler:
    """The CPU's sampler. Adjusted logits come from `ReferenceSampler`, row by row."""

    def __init__(
        self, tables: Tables, bounds: Bounds, thread_pool: KernelThreadPool, vocab: int
    ) -> None:
        self._thread_pool = thread_pool
        self._bounds = bounds
        self._host = ReferenceSampler(tables)
        self.last = self._host.last
        self._state, self._runs, self._drawn, self._scores, self._targets = map(
            tables.host_view, ["rows", "runs", "drawn", "scores", "targets"]
        )
        self._tables = [tables[name].pointer.address for name in ("drawn", "runs", "rows")]
        self._ids = [tables[name].pointer.address for name in ("logprob_ids", "id_logprobs")]
        self._cuts = self.last.cuts.ctypes.data
        self._tokens = tables["tokens"].pointer.address
        self._scratch = np.empty((thread_pool.threads, 2, vocab), np.float32)
        self._scratch_address = self._scratch.ctypes.data

    def sample(self, logits: Tensor, adjusted: bool) -> None:
        """Draw for all due runs at once, and append the draws as far as the drafts were right."""
        runs, vocab = logits.shape
        self.last.raw, self.last.adjusted = host_view(logits, "float32"), {}
        copies = self._adjust(self.last.raw) if adjusted else None
        arrays = (
            self._cuts,
            logits.data_ptr(),
            0 if copies is None else copies.ctypes.data,
            self._scratch_address,
        )
        self._thread_pool.launch(
            sampler.draw, runs, WORK * runs * vocab, *self._tables, *self._ids, *arrays, vocab
        )
        self._thread_pool.launch(
            steps.append_tokens, 1, 0, *self._tables, self._tokens, self._bounds.context, runs
        )

    def score(self, logits: Tensor, first: int) -> None:
        tokens, vocab = logits.shape
        self.last.raw = host_view(logits, "float32")
        tables = self._scores[first:].ctypes.data, self._targets[first:].ctypes.data
        work = WORK * tokens * vocab
        self._thread_pool.launch(sampler.score, tokens, work, *tables, logits.data_ptr(), vocab)

    def _adjust(self, logits: np.ndarray) -> np.ndarray:
        """Copy and adjust the logits of adjusted rows that are due. The rest is never read."""
        copies, (rows, counts) = np.empty_like(logits), self._runs[: len(logits), :2].T
        state = self._state[rows].T
        is_due = (state[Row.COMPUTED] + counts >= state[Row.LENGTH]) & (state[Row.DONE] == 0)
        for run in np.flatnonzero(is_due & (state[Row.LENGTH] < state[Row.ADJUST_UNTIL])).tolist():
            position = state[Row.LENGTH, run] + self._runs[run, Run.OFFSET]
            copies[run] = self._host.adjust(draw.clamp(logits[run]), rows[run], run, position)
            self.last.adjusted[run] = copies[run]
        return copies
