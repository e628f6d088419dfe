"""The drafters that need no weights: they look up what followed a row's last tokens before."""

from collections import OrderedDict
from itertools import count

import numpy as np

from sluice.kernels.drafts import FIRST_RECORD
from sluice.kernels.ops import Ops
from sluice.services.worker.step.drafter import Drafter, StagedStep
from sluice.shared.protocol.messages import Admit

MOST_SCOPES = 1 << 16  # keys and salts. The one that has been idle longest starts afresh
MOST_PROMPTS = 1024  # that are known to have been learnt


class NgramDrafter(Drafter):
    """Drafts from the request's own prompt and output."""

    def __init__(self, ops: Ops) -> None:
        self._lookups = ops.lookups

    def after_draws(self, staged: StagedStep, depth: int) -> None:
        if depth:
            self._lookups.follow_ngrams(len(staged.step.rows))


class SuffixDrafter(Drafter):
    """Drafts from the recent prompts and outputs of all requests of the same API key and salt.

    They are on the device (`kernels/reference/suffix.py`). The host only numbers the scopes and
    the records.
    """

    def __init__(self, ops: Ops, ranks: int) -> None:
        self._lookups, self._tables, self._ranks = ops.lookups, ops.rows.tables, ranks
        self._settings = ops.rows.bounds.speculation
        self._record = FIRST_RECORD
        self._numbers = count(1)
        self._scopes: OrderedDict[bytes, int] = OrderedDict()
        self._prompts: OrderedDict[tuple[int, int], int] = OrderedDict()  # to their first records
        self._spans: list[tuple[int, int, int, int]] = []  # that the next step learns
        self._pending = 0  # their tokens

    def reset(self) -> None:
        self._scopes.clear()  # no number is used again, so no record can match
        self._spans, self._pending = [], 0

    def admit(self, admit: Admit) -> None:
        scope, history = self._scope_of(admit), self._settings.history
        self._tables.write("scopes", [scope], admit.row)
        prompt, end = (scope, hash(tuple(admit.tokens))), len(admit.tokens)
        if self._prompts.get(prompt, 0) > self._record - history // 2:  # as in a group
            return
        # A launch must not go round the ring, and a prompt should leave room for others.
        if size := min(end, history // 4, history - self._pending):
            _remember(self._prompts, prompt, self._record + self._pending, MOST_PROMPTS)
            self._spans.append((admit.row, end - size, end, self._pending))
            self._pending += size

    def before_forward(self, staged: StagedStep) -> None:
        if self._spans:
            spans = staged.arrays.copy("prompts to learn", np.array(self._spans))
            self._lookups.learn_prompts(spans, self._record)
            self._record += self._pending
            self._spans, self._pending = [], 0

    def after_draws(self, staged: StagedStep, depth: int) -> None:
        runs = len(staged.step.rows)
        self._lookups.learn_draws(runs, self._record)
        self._record += runs
        if depth:
            self._lookups.follow_suffixes(runs, self._record, depth)

    def _scope_of(self, admit: Admit) -> int:
        # A mask may be late on one rank alone. The void token must not reach another row's drafts.
        may_differ = self._ranks > 1 and admit.grammar is not None
        if may_differ or not self._settings.shares:
            return self._new_scope()
        scope = self._scopes.get(admit.scope) or self._new_scope()
        _remember(self._scopes, admit.scope, scope, MOST_SCOPES)
        return scope

    def _new_scope(self) -> int:
        return next(self._numbers) % (2**31 - 1) + 1  # the ring has long lost its last use


def _remember(recent: OrderedDict, key: object, value: int, most: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > most:
        recent.popitem(last=False)
