"""The matchers of the rows that have a grammar, and their masks for each step.

A mask depends on the token before it, so it is made while the forward pass runs:

    device   | sample N | forward N+1 ...................| copy | sample N+1 |
    host       wait ....| read N's tokens | fill masks | launch
"""

import os

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from sluice.kernels.rows import Drawn, Rows, Step
from sluice.kernels.runtime.device import Device, Event
from sluice.services.worker.grammars import Grammars
from sluice.shared.grammar import error_of
from sluice.shared.messages import Admit

MASK_THREADS = 8

Constrained = list[tuple[int, LLMatcher]]  # (run, its matcher), in the order of the masks' lines


class Masks:
    def __init__(self, device: Device, rows: Rows, grammars: Grammars) -> None:
        self.device = device
        self.rows = rows
        self.grammars = grammars
        self._table = rows.tables["masks"]
        # One buffer is enough: it is filled only after the last step that read it has ended.
        self._memory = device.pinned(4 * self._table.shape[0] * self._table.shape[1])
        self._lines = self._memory.host_view(np.int32).reshape(self._table.shape)
        self._threads = LLExecutor(min(os.cpu_count() or 1, MASK_THREADS))
        self._matchers: dict[int, LLMatcher] = {}
        self._unread: tuple[Constrained, Event, np.ndarray] | None = None

    def reset(self) -> None:
        self._matchers.clear()

    def admit(self, admit: Admit) -> None:
        if admit.grammar is not None:
            matcher = self._matchers[admit.row] = self.grammars.matcher(admit.grammar)
            for token in admit.tokens[admit.prompt_length :]:
                _advance(matcher, token)

    def release(self, row: int) -> None:
        self._matchers.pop(row, None)

    def assign(self, step: Step) -> Constrained:
        """Give a line of the masks to each run that will draw under a grammar. Precedes staging."""
        if not step.adjusted:
            return []
        rows, constrained = step.rows.tolist(), []
        if self._matchers:
            drawing = np.flatnonzero(self.rows.draws(step)).tolist()
            constrained = [
                (n, self._matchers[rows[n]]) for n in drawing if rows[n] in self._matchers
            ]
        self.rows.write_mask_lines(step, [run for run, _ in constrained])
        return constrained

    def catch_up(self) -> None:
        """Wait for the last step if it drew under a grammar, and show the matchers its tokens."""
        if self._unread:
            (constrained, end, drawn), self._unread = self._unread, None
            end.wait()
            tokens = drawn[:, Drawn.TOKEN].tolist()
            for run, matcher in constrained:
                if tokens[run] >= 0:
                    _advance(matcher, tokens[run])

    def send(self, constrained: Constrained, end: Event, drawn: np.ndarray) -> dict[int, str]:
        """Copy a step's masks to the device. Return the errors of failed matchers, by run.

        `drawn` will hold the step's tokens once `end`, which is yet to be recorded, has passed.
        """
        if not constrained:
            return {}
        by_line = [(matcher, line) for line, (_, matcher) in enumerate(constrained)]
        fill_next_token_bitmask_par(self._threads, by_line, self._lines)
        nbytes = self._lines[: len(by_line)].nbytes
        self.device.copy(self._table.pointer.address, self._memory.address, nbytes)
        self._unread = constrained, end, drawn
        return {
            run: f"The grammar failed during generation: {error_of(matcher)}"
            for run, matcher in constrained
            if matcher.is_error()
        }


def _advance(matcher: LLMatcher, token: int) -> None:
    if not matcher.is_stopped():  # then it allows EOS alone, as often as ignore_eos may need
        matcher.consume_token(token)
