"""The masks, for each step, of the rows that have a grammar or token rules.

A mask depends on the token before it, so it is made while the forward pass runs:

    device   | sample N | forward N+1 ...................| copy | sample N+1 |
    host       wait ....| read N's tokens | fill masks | launch

A draft's run has the mask that follows the drafts before it, which are read back for that.
"""

from itertools import groupby

import numpy as np

from sluice.kernels.drafts import LookupOps
from sluice.kernels.runtime.device import Device, Event
from sluice.kernels.state.rows import Drawn, Rows, Step
from sluice.services.worker.step.grammars import GrammarCompiler
from sluice.services.worker.step.mask_threads import Masks, MaskThreads, RowMatcher
from sluice.services.worker.step.token_rules import RowRules
from sluice.shared.protocol.messages import Admit

LATE = "its mask was late"  # no caller sees this: the scheduler tries again
DEAD_END = "allowed_token_ids and bad_words forbid every token that could come next."

# Each masked run with its matcher and its rules, in the order of the masks.
Constrained = list[tuple[int, RowMatcher | None, RowRules | None]]
MaskedRow = tuple[RowMatcher | None, RowRules | None, list[int], list[int]]  # its runs, its drafts


class RowMasks:
    """Keeps each row's grammar matcher and token rules, and sends their masks to the device."""

    def __init__(self, device: Device, rows: Rows, grammars: GrammarCompiler) -> None:
        self.device = device
        self.rows = rows
        self.grammars = grammars
        self._table = rows.tables["masks"]
        # One buffer is enough: it is filled only after the last step that read it has ended.
        self._memory = device.pinned(4 * self._table.shape[0] * self._table.shape[1])
        self._host_masks = self._memory.host_view(np.uint8).data
        self._draft_memory, self._drafts_listed = (
            device.pinned(4 * rows.bounds.runs),
            device.event(),
        )
        self._drafts: np.ndarray | None = None  # by run, if the step has any
        self._threads = MaskThreads()
        self._step_rows = 0
        self._matchers: dict[int, RowMatcher] = {}
        self._rules: dict[int, RowRules] = {}
        self._unread: tuple[Constrained, Event, np.ndarray] | None = None

    def reset(self) -> None:
        self._matchers.clear()
        self._rules.clear()

    def admit(self, admit: Admit) -> None:
        if rules := admit.params.rules:
            output = admit.tokens[admit.prompt_length :]
            self._rules[admit.row] = RowRules(rules, self.grammars.vocab_size, output)
        if admit.grammar is None:
            return
        grammar = self.grammars.compiled(admit.grammar)
        if grammar.next_mask:
            self._matchers[admit.row] = RowMatcher(grammar, None, [])
        else:
            matcher = grammar.matcher.deep_copy()  # it still shares the lexer
            output = admit.tokens[admit.prompt_length :]
            self._matchers[admit.row] = RowMatcher(grammar, matcher, output)

    def release(self, row: int) -> None:
        self._matchers.pop(row, None)
        self._rules.pop(row, None)

    def assign(self, step: Step) -> Constrained:
        """Give a mask index to each run that samples under a mask. Call before `ops.stage`."""
        if not step.adjusted:
            return []
        rows, constrained = step.rows.tolist(), Constrained()
        self._step_rows = len(set(rows))
        if self._rules:
            self._rules = {row: own for row, own in self._rules.items() if not own.is_over}
        matchers, rules = self._matchers, self._rules
        if matchers or rules:
            constrained = [
                (run, matchers.get(row), rules.get(row))
                for run in np.flatnonzero(self.rows.draws(step)).tolist()
                if (row := rows[run]) in matchers or row in rules
            ]
        self.rows.write_mask_indices(step, [run for run, _, _ in constrained])
        return constrained

    def fetch_drafts(self, step: Step, lookups: LookupOps) -> None:
        """Queue a copy of a masked step's drafts, ahead of its forward pass."""
        self._drafts = None
        if step.most_drafts:
            self._drafts = self._draft_memory.host_view(np.int32)[: len(step.rows)]
            lookups.list_drafts(self._drafts)
            self._drafts_listed.record()

    def catch_up(self) -> None:
        """Wait for the last step if it drew under a mask, and show its rows their tokens."""
        if self._unread:
            (constrained, end, drawn), self._unread = self._unread, None
            end.wait()
            tokens = drawn[:, Drawn.TOKEN].tolist()
            for run, row, rules in constrained:
                if tokens[run] >= 0:
                    if row and row.matcher is not None:
                        row.unread.append(tokens[run])
                    if rules:
                        rules.add(tokens[run])

    def send(self, constrained: Constrained, end: Event, drawn: np.ndarray) -> dict[int, str]:
        """Copy a step's masks to the device. Return the errors of failed and late ones, by run.

        `drawn` will hold the step's tokens once `end`, which is yet to be recorded, has passed.
        """
        if not constrained:
            return {}
        by_row, in_step = self._by_row(constrained), []
        for row, _, _, drafts in by_row:
            if row and row.matcher is not None:
                row.drafts = drafts
                in_step.append(row)
        made, errors = self._threads.make(in_step, self._step_rows), {}
        width, index = 4 * self._table.shape[1], 0
        for row, rules, runs, drafts in by_row:
            masks = _grammar_masks(row, made) if row else [b""] * len(runs)
            for offset, run in enumerate(runs):
                mask = masks[min(offset, len(masks) - 1)]  # no run past the last can be kept
                if isinstance(mask, str):
                    mask = f"The grammar failed during generation: {mask}"
                elif rules:
                    narrowed = rules.mask_after(drafts[:offset], mask)
                    mask = narrowed.tobytes() if narrowed.any() else DEAD_END
                if isinstance(mask, str):
                    errors[run], mask = mask, b"\xff" * width  # its token is void
                self._host_masks[index * width : (index + 1) * width] = memoryview(mask)[:width]
                index += 1
        self.device.copy(
            self._table.pointer.address, self._memory.address, len(constrained) * width
        )
        self._unread = constrained, end, drawn
        return errors

    def _by_row(self, constrained: Constrained) -> list[MaskedRow]:
        if self._drafts is None:
            return [(row, rules, [run], []) for run, row, rules in constrained]
        self._drafts_listed.wait()
        drafts, by_row = self._drafts.tolist(), []
        for (row, rules), own in groupby(constrained, lambda entry: entry[1:]):
            runs = [run for run, _, _ in own]
            by_row.append((row, rules, runs, [drafts[run] for run in runs[1:]]))
        return by_row


def _grammar_masks(row: RowMatcher, made: dict[RowMatcher, Masks]) -> Masks:
    """Return a row's masks. Rank 0 has a slow grammar's by now, but another may wait."""
    if row.matcher is not None:
        return made.get(row, [LATE])
    advanced = row.grammar.next_mask
    assert advanced is not None
    return [str(error) if (error := advanced.exception()) else advanced.result()]
