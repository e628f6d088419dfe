"""Prompt scoring: which of a step's tokens are scored, and reading their scores back.

The logits at a position score the token after it, so a prompt's last position scores nothing.
"""

from dataclasses import dataclass

import numpy as np

from sluice.kernels.ops import SCORE_TOKENS
from sluice.kernels.state.rows import (
    NON_FINITE,
    SHORT_TOP_LOGPROBS,
    Drawn,
    PlanError,
    Rows,
    Step,
    in_entry,
)
from sluice.services.worker.step.extras import LongTops, PinnedArrays
from sluice.shared.protocol.messages import Admit, Scores, TopLogprobs


@dataclass(frozen=True)
class ScoredRange:
    """A range of a step's tokens, all of one prompt, whose logprobs were asked for."""

    row: int
    serial: int
    start: int
    end: int
    top_logprobs: int

    def is_finite(self, scores: np.ndarray) -> bool:
        return NON_FINITE not in scores[self.start : self.end, Drawn.TOKEN]

    def read(self, scores: np.ndarray, long: LongTops | None) -> tuple[int, int, Scores]:
        """Return the row, its serial and this range's scores, from the step's records."""
        records = scores[self.start : self.end]
        logprobs = records.view(np.float32)[:, Drawn.LOGPROB].tolist()
        top = read_top_logprobs(scores, long, slice(self.start, self.end), self.top_logprobs)
        return self.row, self.serial, Scores(logprobs, records[:, Drawn.RANK].tolist(), top)


class PromptScorer:
    """Tracks the rows that want prompt logprobs, until their prompts have been computed."""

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
        """Return the ranges that a step scores, and queue their targets for `ops.stage`."""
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
                scored = ScoredRange(admit.row, admit.serial, start, start + last - first, wanted)
                targets[scored.start : scored.end, 0] = admit.tokens[first + 1 : last + 1]
                targets[scored.start : scored.end, 1] = in_entry(scored.top_logprobs)
                ranges.append(scored)
            if last == admit.prompt_length - 1:
                self.release(admit.row)
        self.rows.tables.write("targets", targets)
        return ranges


def slices(ranges: list[ScoredRange]) -> list[tuple[int, int]]:
    """Cover the ranges with (start, end) of at most SCORE_TOKENS. Short prompts share one."""
    covered: list[tuple[int, int]] = []
    for scored in ranges:
        start = scored.start
        if covered and start < covered[-1][0] + SCORE_TOKENS:
            start, _ = covered.pop()
        covered += [
            (n, min(n + SCORE_TOKENS, scored.end)) for n in range(start, scored.end, SCORE_TOKENS)
        ]
    return covered


def long_tops(ranges: list[ScoredRange], arrays: PinnedArrays) -> LongTops | None:
    """Make room for the ranges' long lists of top logprobs, if they want any."""
    wanted = np.zeros(ranges[-1].end, np.int32)
    for scored in ranges:
        wanted[scored.start : scored.end] = scored.top_logprobs
    return LongTops.of(wanted, arrays, "scored tops")


def read_top_logprobs(
    records: np.ndarray, long: LongTops | None, which: slice, count: int
) -> list[TopLogprobs]:
    """Return `count` (token, logprob) pairs for each of some records, or nothing if that is 0."""
    if not count:
        return []
    is_long = count > SHORT_TOP_LOGPROBS
    lists = long.out[which] if long and is_long else records[which, Drawn.TOP_TOKENS :]
    half = lists.shape[1] // 2
    tokens = lists[:, :count].tolist()
    logprobs = lists.view(np.float32)[:, half : half + count].tolist()
    return [list(zip(*pair, strict=True)) for pair in zip(tokens, logprobs, strict=True)]
