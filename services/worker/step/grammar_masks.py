"""The matchers of the rows that have a grammar, and their masks for each step.

A mask depends on the token before it, so it is made while the forward pass runs:

    device   | sample N | forward N+1 ...................| copy | sample N+1 |
    host       wait ....| read N's tokens | fill masks | launch
"""

import numpy as np

from sluice.kernels.runtime.device import Device, Event
from sluice.kernels.state.rows import Drawn, Rows, Step
from sluice.services.worker.step.grammars import CompiledGrammar, GrammarCompiler
from sluice.services.worker.step.mask_threads import MaskThreads, RowMatcher
from sluice.shared.protocol.messages import Admit

LATE = "its mask was late"  # no caller sees this: the scheduler tries again

Constrained = list[tuple[int, RowMatcher]]  # (run, its matcher), in the order of the masks


class GrammarMasks:
    """Keeps a matcher for each row that has a grammar, and sends their masks to the device."""

    def __init__(self, device: Device, rows: Rows, grammars: GrammarCompiler) -> None:
        self.device = device
        self.rows = rows
        self.grammars = grammars
        self._table = rows.tables["masks"]
        # One buffer is enough: it is filled only after the last step that read it has ended.
        self._memory = device.pinned(4 * self._table.shape[0] * self._table.shape[1])
        self._host_masks = self._memory.host_view(np.uint8).data
        self._threads = MaskThreads()
        self._step_rows = 0
        self._matchers: dict[int, RowMatcher] = {}
        self._unread: tuple[Constrained, Event, np.ndarray] | None = None

    def reset(self) -> None:
        self._matchers.clear()

    def admit(self, admit: Admit) -> None:
        if admit.grammar is None:
            return
        grammar = self.grammars.compiled(admit.grammar)
        if grammar.next_mask:
            self._matchers[admit.row] = RowMatcher(grammar, None, [])
        else:
            matcher = grammar.matcher.result().deep_copy()  # it still shares the lexer
            output = admit.tokens[admit.prompt_length :]
            self._matchers[admit.row] = RowMatcher(grammar, matcher, output)

    def release(self, row: int) -> None:
        self._matchers.pop(row, None)

    def assign(self, step: Step) -> Constrained:
        """Give a mask index to each run that samples under a grammar. Call before `ops.stage`."""
        if not step.adjusted:
            return []
        rows, constrained = step.rows.tolist(), []
        self._step_rows = len(rows)
        if self._matchers:
            drawing = np.flatnonzero(self.rows.draws(step)).tolist()
            constrained = [
                (n, self._matchers[rows[n]]) for n in drawing if rows[n] in self._matchers
            ]
        self.rows.write_mask_indices(step, [run for run, _ in constrained])
        return constrained

    def catch_up(self) -> None:
        """Wait for the last step if it drew under a grammar, and show the matchers its tokens."""
        if self._unread:
            (constrained, end, drawn), self._unread = self._unread, None
            end.wait()
            tokens = drawn[:, Drawn.TOKEN].tolist()
            for run, row in constrained:
                if tokens[run] >= 0 and row.matcher is not None:
                    row.unread.append(tokens[run])

    def send(self, constrained: Constrained, end: Event, drawn: np.ndarray) -> dict[int, str]:
        """Copy a step's masks to the device. Return the errors of failed and late ones, by run.

        `drawn` will hold the step's tokens once `end`, which is yet to be recorded, has passed.
        """
        if not constrained:
            return {}
        in_step = [row for _, row in constrained if row.matcher is not None]
        made, errors = self._threads.make(in_step, self._step_rows), {}
        width = 4 * self._table.shape[1]
        for index, (run, row) in enumerate(constrained):
            mask = _advanced_mask(row.grammar) if row.matcher is None else made.get(row, LATE)
            if isinstance(mask, str):
                errors[run] = f"The grammar failed during generation: {mask}"
                mask = b"\xff" * width  # its token is void
            self._host_masks[index * width : (index + 1) * width] = memoryview(mask)[:width]
        self.device.copy(
            self._table.pointer.address, self._memory.address, len(constrained) * width
        )
        self._unread = constrained, end, drawn
        return errors


def _advanced_mask(grammar: CompiledGrammar) -> bytes | str:
    """Return a slow grammar's mask or error. Rank 0 has it by now, but another rank may wait."""
    assert grammar.next_mask is not None
    return str(error) if (error := grammar.next_mask.exception()) else grammar.next_mask.result()
