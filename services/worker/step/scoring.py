"""Prompt scoring: which of a step's tokens are scored, and reading their scores back.

The logits at a position score the token after it, so a prompt's last position scores nothing.
"""

from dataclasses import dataclass

import numpy as np

from sluice.kernels.ops import SCORE_TOKENS
from sluice.kernels.state.rows import NON_FINITE, Drawn, PlanError, Rows, Step
from sluice.shared.protocol.messages import Admit, Scores, TopLogprobs


@dataclass(frozen=True)
class ScoredRange:
    """Consecutive tokens of a step, all of one prompt."""

    row: int
    serial: int
    start: int
    end: int
    top_logprobs: int

    def is_finite(self, scores: np.ndarray) -> bool:
        return NON_FINITE not in scores[self.start : self.end, Drawn.TOKEN]

    def read(self, scores: np.ndarray) -> tuple[int, int, Scores]:
        records = scores[self.start : self.end]
        logprobs = records.view(np.float32)[:, Drawn.LOGPROB].tolist()
        top = read_top_logprobs(records, self.top_logprobs) if self.top_logprobs else []
        return self.row, self.serial, Scores(logprobs, records[:, Drawn.RANK].tolist(), top)


class PromptScorer:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._unfinished: dict[int, Admit] = {}  # by row

    def reset(self) -> None:
        self._unfinished.clear()

    def admit(self, admit: Admit) -> None:
        if admit.score_from is not None:
            if admit.score_from < admit.cached:
                raise PlanError(f"row {admit.row} is to score positions that are cached")
            self._unfinished[admit.row] = admit

    def release(self, row: int) -> None:
        self._unfinished.pop(row, None)

    def assign(self, step: Step) -> list[ScoredRange]:
        """Queue each token's target, if the step scores any. Precedes staging."""
        if not self._unfinished:
            return []
        ranges, targets = [], np.full((step.num_tokens, 2), -1, np.int32)
        for run in np.flatnonzero(np.isin(step.rows, list(self._unfinished))):
            admit, context = self._unfinished[step.rows[run]], int(step.contexts[run])
            computed = context - int(step.counts[run])
            first = max(computed, admit.score_from or 0)
            last = min(context, admit.prompt_length - 1)
            if first < last:
                start = int(step.starts[run]) + first - computed
                wanted = admit.params.prompt_logprobs or 0
                scored_range = ScoredRange(
                    admit.row, admit.serial, start, start + last - first, wanted
                )
                targets[scored_range.start : scored_range.end, 0] = admit.tokens[
                    first + 1 : last + 1
                ]
                targets[scored_range.start : scored_range.end, 1] = scored_range.top_logprobs
                ranges.append(scored_range)
            if last == admit.prompt_length - 1:
                self.release(admit.row)
        self.rows.tables.write("targets", targets)
        return ranges


def slices(ranges: list[ScoredRange]) -> list[tuple[int, int]]:
    """Cover the spans with (start, end) of at most SCORE_TOKENS tokens. Short prompts share one."""
    covered: list[tuple[int, int]] = []
    for scored_range in ranges:
        start = scored_range.start
        if covered and start < covered[-1][0] + SCORE_TOKENS:
            start, _ = covered.pop()
        covered += [
            (n, min(n + SCORE_TOKENS, scored_range.end))
            for n in range(start, scored_range.end, SCORE_TOKENS)
        ]
    return covered


def read_top_logprobs(records: np.ndarray, count: int) -> list[TopLogprobs]:
    tokens = records[:, Drawn.TOP_TOKENS :][:, :count].tolist()
    logprobs = records.view(np.float32)[:, Drawn.TOP_LOGPROBS :][:, :count].tolist()
    return [list(zip(*pair, strict=True)) for pair in zip(tokens, logprobs, strict=True)]
