"""The ops of `LookupOps` in NumPy, for both op sets of the CPU. Triton's agree with them."""

import numpy as np

from sluice.kernels.reference import ngram
from sluice.kernels.reference.suffix import SuffixIndex
from sluice.kernels.state.rows import Drawn, Row, Rows, Run


class HostLookups:
    """Looks drafts up in host memory."""

    def __init__(self, rows: Rows) -> None:
        self._speculation = rows.bounds.speculation
        self._state, self._tokens, self._runs, self._drawn, self._scopes = map(
            rows.tables.host_view, ["rows", "tokens", "runs", "drawn", "scopes"]
        )
        history = self._speculation.history if self._speculation.method == "suffix" else 0
        self._index = SuffixIndex(self._tokens, self._scopes[:, 0], history)

    def compile(self) -> None:
        pass

    def list_drafts(self, out: np.ndarray) -> None:
        rows, offsets = self._runs[: len(out), [Run.ROW, Run.OFFSET]].T
        live = self._state[rows, Row.DONE] == 0
        out[:] = self._tokens[rows, (self._state[rows, Row.COMPUTED] + offsets) * live] * live

    def follow_ngrams(self, runs: int) -> None:
        for row in self._going_on(runs):
            known, ahead = np.split(self._tokens[row], [self._state[row, Row.LENGTH]])
            ahead[: self._speculation.tokens] = ngram.draft(known, self._speculation)[: len(ahead)]

    def learn_prompts(self, spans: np.ndarray, record: int) -> None:
        for row, start, end, first in spans.tolist():
            positions = np.arange(start, end)
            records = positions - start + first + record
            self._index.learn(np.full(end - start, row), positions, records)

    def learn_draws(self, runs: int, record: int) -> None:
        kept = np.flatnonzero(self._drawn[:runs, Drawn.TOKEN] >= 0)
        rows, offsets = self._runs[kept][:, [Run.ROW, Run.OFFSET]].T
        positions = self._state[rows, Row.LENGTH] - np.bincount(rows)[rows] + offsets
        self._index.learn(rows, positions, kept + record)

    def follow_suffixes(self, runs: int, record: int, depth: int) -> None:
        rows = self._going_on(runs)
        for ahead in range(depth):
            rows = rows[self._state[rows, Row.LENGTH] + ahead < self._state[rows, Row.LIMIT]]
            if len(rows):
                self._index.draft(rows, self._state[rows, Row.LENGTH] + ahead, record)

    def _going_on(self, runs: int) -> np.ndarray:
        """List the rows that have drawn in this step, and are not done."""
        rows, offsets = self._runs[:runs, [Run.ROW, Run.OFFSET]].T
        drew = (offsets == 0) & (self._drawn[:runs, Drawn.TOKEN] >= 0)
        return rows[drew & (self._state[rows, Row.DONE] == 0)]
