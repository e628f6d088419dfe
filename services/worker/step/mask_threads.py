"""Makes a step's masks on several threads, within a deadline, and finds the slow grammars.

An ordinary mask takes a tenth of a millisecond, and one of an ambiguous grammar hundreds. A grammar
that holds steps up is marked slow, and its rows get no mask. The scheduler then voids their tokens
and has their masks made beside the step loop, so timing decides when a token comes, never which.
"""

import contextlib
import os
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from llguidance import LLMatcher

from sluice.services.worker.step.grammars import CompiledGrammar
from sluice.shared.grammar.matcher import error_of

MASK_THREADS = 8
MAX_THREADS = 64  # with those that are stuck in a slow mask
# All in seconds.
ALLOWANCE = 0.0005  # for each mask
UNNOTICED = 0.003  # masks that are made within this hold no step up
MAX_DEBT = 0.05  # beyond the allowances: of a grammar over many steps, and of all in one step
POLL = 0.01

# A row's next mask, and the one after each of its drafts that is allowed. A str is an error.
Masks = list[bytes | str]


@dataclass(eq=False)
class RowMatcher:
    """One row's place in its grammar."""

    grammar: CompiledGrammar
    matcher: LLMatcher | None  # None if the grammar is advanced beside the step loop
    unread: list[int]  # output tokens that the matcher has yet to consume
    drafts: list[int] = field(default_factory=list)  # that it runs in this step

    def masks(self) -> Masks:
        matcher = self.matcher
        assert matcher is not None
        masks = [mask := _next_mask(matcher)]
        for token in self.drafts:
            if isinstance(mask, str) or not mask[token // 8] >> token % 8 & 1:
                break
            if self.grammar.is_slow:
                break  # the step has gone on without this row
            if matcher is self.matcher:
                matcher = matcher.deep_copy()  # not every grammar can be rolled back
            if not matcher.is_stopped():
                matcher.consume_token(token)
            masks.append(mask := _next_mask(matcher))
        return masks


@dataclass
class MaskBatch:
    """A step's rows under one compiled grammar, which one thread takes in order."""

    grammar: CompiledGrammar
    rows: list[RowMatcher] = field(default_factory=list)
    masks: list[Masks] = field(default_factory=list)
    size: int = 0  # the most masks that it makes
    began: tuple[int, float] | None = None  # its thread's CPU clock, and the time on that
    took: float | None = None  # CPU seconds, once it is done

    @property
    def cpu_time(self) -> float:
        if self.took is not None or self.began is None:
            return self.took or 0.0
        return time.clock_gettime(self.began[0]) - self.began[1]

    @property
    def is_on_track(self) -> bool:
        """True while it runs, at no more than an ordinary grammar's cost."""
        is_running = self.began is not None and self.took is None
        return is_running and self.cpu_time < UNNOTICED + ALLOWANCE * self.size

    def run(self) -> None:
        self.began = time.pthread_getcpuclockid(threading.get_ident()), time.thread_time()
        for row in self.rows:
            matcher = row.matcher
            assert matcher is not None
            tokens, row.unread = row.unread, []
            for token in tokens:
                # A stopped matcher allows EOS alone, as often as ignore_eos may need.
                if not self.grammar.is_slow and not matcher.is_stopped():
                    matcher.consume_token(token)
            if self.grammar.is_slow:
                return
            self.masks.append(row.masks())
        self.took = self.cpu_time


class MaskThreads:
    """The threads that make a step's masks, with a MaskBatch for each grammar."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_THREADS, "mask")
        self._width = min(os.cpu_count() or 1, MASK_THREADS)

    def make(self, rows: list[RowMatcher], step_rows: int) -> dict[RowMatcher, Masks]:
        """Return each row's masks. A row whose grammar is slow has none."""
        batches: dict[CompiledGrammar, MaskBatch] = {}
        for row in rows:
            if not row.grammar.is_slow:
                if row.grammar not in batches:
                    batches[row.grammar] = MaskBatch(row.grammar)
                batches[row.grammar].rows.append(row)
                batches[row.grammar].size += 1 + len(row.drafts)
        began = time.monotonic()
        masks = sum(1 + len(row.drafts) for row in rows)
        self._run(list(batches.values()), MAX_DEBT + ALLOWANCE * masks)
        was_noticed = time.monotonic() - began > UNNOTICED
        made: dict[RowMatcher, Masks] = {}
        for grammar, batch in batches.items():
            if batch.took is None:
                grammar.is_slow = True
                continue
            made.update(zip(batch.rows, batch.masks, strict=True))
            delay = batch.took if was_noticed and len(batch.rows) < step_rows else 0.0
            grammar.debt = max(grammar.debt + delay - ALLOWANCE * batch.size, 0.0)
            grammar.is_slow = grammar.debt > MAX_DEBT
        return made

    def _run(self, batches: list[MaskBatch], seconds: float) -> None:
        """Run the batches until all are done, or the time is up and only costly ones are left.

        Time counts only while the batches use it, so a loaded machine makes no grammar slow.
        """
        began, queue = time.monotonic(), deque(batches)
        tasks = self._start(queue, min(len(queue), self._width))
        if wait(tasks, POLL).not_done:
            tasks += self._start(queue, len(queue))  # so that none waits behind a slow one
            while wait(tasks, POLL).not_done:
                if (
                    min(time.monotonic() - began, sum(batch.cpu_time for batch in batches))
                    > seconds
                ):
                    queue.clear()
                    if not any(batch.is_on_track for batch in batches):
                        return
        for task in tasks:
            task.result()

    def _start(self, batches: deque[MaskBatch], threads: int) -> list[Future[None]]:
        return [self._threads.submit(_drain, batches) for _ in range(threads)]


def _next_mask(matcher: LLMatcher) -> bytes | str:
    mask = matcher.compute_bitmask()
    return error_of(matcher) if matcher.is_error() else mask


def _drain(batches: deque[MaskBatch]) -> None:
    with contextlib.suppress(IndexError):  # none is left
        while True:
            batches.popleft().run()
