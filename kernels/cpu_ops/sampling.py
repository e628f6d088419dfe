"""The host's side of the sampler: `CpuSampler`'s bookkeeping, with its draws made by kernels."""

import numpy as np

from sluice.kernels import draw
from sluice.kernels.cpu_ops import sampler
from sluice.kernels.cpu_ops.team import Team
from sluice.kernels.cpu_sampler import CpuSampler
from sluice.kernels.rows import Drawn, Row
from sluice.kernels.tables import Tables
from sluice.shared.speculation import Speculation

WORK = 16  # for each logit


class KernelSampler(CpuSampler):
    def __init__(self, tables: Tables, speculation: Speculation, team: Team, vocab: int) -> None:
        super().__init__(tables, speculation)
        self._team = team
        self._scratch = np.empty((team.threads, 2, vocab), np.float32)

    def sample(self, logits: np.ndarray) -> None:
        """Every run that is due draws at once, drafts too. Those after a wrong draft are unused."""
        rows, counts, _, offsets, _ = self._runs[: len(logits)].T
        computed, length, _, done = self._state[rows, : Row.DONE + 1].T
        positions = computed + offsets + counts
        runs = np.flatnonzero((positions >= length) & (done == 0))
        jobs = np.zeros((len(runs), sampler.JOB_WIDTH), np.int64)
        jobs[:, 0], jobs[:, 1], jobs[:, 2] = runs, rows[runs], positions[runs]
        adjusted = []  # kept until the kernel has read them
        for job in np.flatnonzero(length[runs] < self._state[rows[runs], Row.ADJUST_UNTIL]):
            run = runs[job]
            adjusted.append(self._adjust(draw.clamp(logits[run]), rows[run], run))
            jobs[job, 3] = adjusted[-1].ctypes.data
        self._candidates = np.zeros((len(logits), Drawn.WIDTH), np.int32)
        arrays = self._candidates, jobs, logits, self._state, self._scratch
        addresses, vocab = (array.ctypes.data for array in arrays), logits.shape[1]
        self._team.launch(sampler.draw, len(runs), WORK * len(runs) * vocab, *addresses, vocab)
        super().sample(logits)

    def score(self, logits: np.ndarray, first: int) -> None:
        addresses = (x.ctypes.data for x in (self._scores[first:], logits, self._targets[first:]))
        lines, vocab = logits.shape
        self._team.launch(sampler.score, lines, WORK * logits.size, *addresses, vocab)

    def _choose(self, logits: np.ndarray, row: int, run: int) -> int:
        self._drawn[run] = self._candidates[run]
        return int(self._drawn[run, Drawn.TOKEN])
