"""What is counted and traced of one choice, as the router moves it from attempt to attempt."""

import logging
import time
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.telemetry import series
from sluice.services.gateway.telemetry.counters import Counters
from sluice.services.gateway.telemetry.middleware import RequestTrace
from sluice.services.gateway.telemetry.timeline import (
    MAX_FAILOVERS,
    MAX_MARKS,
    ChoiceTimeline,
)
from sluice.shared.protocol.messages import Delta, RequestState
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.telemetry.spans import Span

log = logging.getLogger(__name__)

FAILOVERS = series.FAILOVERS.known  # the causes of a new attempt, but for a refusal and a handoff
NOTABLE_SECONDS = 0.005  # a shorter wait for a replica gets no span


class ObservedChoice(Protocol):
    """What an observer reads of a choice's output."""

    tokens: "array[int]"
    finish: str | None
    error: ApiError | None

    @property
    def delivered(self) -> int: ...


class TokenMeter:
    """Counts and times the tokens of all live choices.

    A token costs one append; the rest is bulk.
    """

    def __init__(self) -> None:
        self.counters = Counters(self._count_tokens)
        self.live: dict[ChoiceObserver, ObservedChoice] = {}
        self.now = 0.0  # when the Output in hand came
        self.previous: list[float] = []  # for each of its tokens, when the choice's last one came
        # Told of each attempt that is given up for a failure: the request, the replica and why.
        self.on_failover: Callable[[RequestTrace, str, str], None] = lambda *_: None
        # Since the last flush: of each choice that finished, a value for each of series.OF_CHOICES,
        # and of each request, the tokens of its longest choice.
        self.finished: list[tuple[float, ...]] = []
        self.longest: list[int] = []

    def open(self, observer: "ChoiceObserver", choice: ObservedChoice) -> None:
        """Count a choice's tokens from now until its observer closes."""
        self.live[observer] = choice

    def next_output(self) -> None:
        """Record the last Output's gaps between tokens, and note the time of the next."""
        for then, count in Counter(self.previous).items():
            self.counters.observe(series.BETWEEN_TOKENS, self.now - then, times=count)
        self.previous.clear()
        self.now = time.monotonic()

    def _count_tokens(self) -> None:
        self.next_output()
        for observer, choice in self.live.items():
            observer.count_tokens(choice)
        for one, values in zip(series.OF_CHOICES, zip(*self.finished, strict=True), strict=False):
            self.counters.observe_all(one, values)
        paces = [decode / (tokens - 1) for _, _, _, decode, tokens in self.finished if tokens > 1]
        self.counters.observe_all(series.TIME_PER_TOKEN, paces)
        self.counters.observe_all(series.LONGEST_OUTPUT, self.longest)
        self.finished, self.longest = [], []


class ChoiceObserver(ChoiceTimeline):
    """The router's AttemptObserver: it records one choice's timeline, metrics and spans."""

    def __init__(
        self,
        meter: TokenMeter,
        trace: RequestTrace,
        parent: Span,
        index: int,
        prompt_length: int,
        on_end: Callable[["ChoiceObserver"], None],
        timed: bool,
    ) -> None:
        """A batch's line is not `timed`: nobody waits for it, and it gives way to all who do."""
        self.marks = []
        self._timed = timed
        self.index = index
        self.output: Sequence[int] = []
        # Told of the new tokens twice a second, and last of the choice's end.
        self.on_count: Callable[[ChoiceObserver, int, bool], None] | None = None
        self._meter = meter
        self._trace = trace
        self._parent = parent
        self._prompt_length = prompt_length
        self._on_end: Callable[[ChoiceObserver], None] | None = on_end
        # When the last token came. A change of state moves that to `_token_before`, so that `see`
        # has one test for the first token, and for the first after a wait.
        self._last_token = self._token_before = 0.0
        self._admitted_at = 0.0  # to its first row
        self._replica = ""
        self._attempt: Span | None = None
        self._cause = ""  # of the next attempt
        self._parked_at = time.time()

    @property
    def finish(self) -> str:
        """How it ended, as metrics and traces have it."""
        return self.ending or "abort"

    def park(self) -> None:
        self._mark(time.monotonic(), "no_replica")

    def begin(self, replica: ReplicaStatus, delivered: int) -> str:
        """Start an attempt, and return its traceparent."""
        self.attempts += 1
        self._replica = replica.replica
        self.marks.append((time.monotonic(), "queued", replica.replica))
        if failover := self._cause in FAILOVERS:
            self._meter.counters.count(series.FAILOVERS, self._cause)
            fields = {"replica": replica.replica, "cause": self._cause, "after_tokens": delivered}
            log.info("A request moves on", extra={"subject": self._trace, "fields": fields})
        if not self._parent.recording:
            return ""
        self._end_parking()
        self._attempt = self._parent.child(f"attempt {self.attempts}", "producer")
        attributes = {
            "sluice.attempt": self.attempts,
            "sluice.attempt.cause": self._cause or None,
            "sluice.attempt.delivered_tokens": delivered or None,
            "sluice.choice": self.index,
            "sluice.failover": failover or None,
            "sluice.replica": replica.replica,
            "sluice.replica.role": replica.role,
        }
        return self._attempt.set(attributes).traceparent

    def see(self, delta: Delta) -> None:
        meter = self._meter
        if not self._last_token:
            self._begin_decode(delta)
        elif self._timed:
            meter.previous.append(self._last_token)
        self._last_token = meter.now

    def enter(self, state: RequestState) -> None:
        if state == "prefill":
            self._admitted_at = self._admitted_at or self._meter.now
        elif state == "preempted":
            self.preemptions += 1
        self._mark(self._meter.now, state)

    def lose(self, cause: str) -> None:
        if cause in FAILOVERS:
            self._meter.on_failover(self._trace, self._replica, cause)
        self.failovers, self._replica = (*self.failovers, cause)[-MAX_FAILOVERS:], ""
        self.park()
        self._cause, self._parked_at = cause, time.time()
        self._end_attempt("" if cause == "handoff" else cause)

    def close(self) -> None:
        """Record how the choice ended. If its client left or a sibling failed, it was aborted."""
        choice, counters = self._meter.live.pop(self), self._meter.counters
        self.count_tokens(choice, last=True)
        self.output, now = choice.tokens, time.monotonic()
        self.marks.append((now, "reply", ""))
        if (error := choice.error) and (error.code or error.status >= 500):
            self.ending, self.failure = "error", error.code or str(error.status)
            counters.count(series.FAILURES, self.failure)
            if error.status >= 500:
                self._trace.failure = self.failure
        else:
            self.ending = choice.finish or ""
            counters.count(series.SUCCESSES, self.finish)
            if self._timed:
                counters.observe(series.END_TO_END, now - self._trace.arrived)
                self._count_finished(now)
        if self._attempt is None:
            self._end_parking()
        self._end_attempt(self.failure)
        on_end, self._on_end = self._on_end, None  # which breaks a cycle
        if on_end:
            on_end(self)

    def count_tokens(self, choice: ObservedChoice, last: bool = False) -> None:
        if new := choice.delivered - self.tokens:
            self.tokens += new
            self._meter.counters.count(series.GENERATION_TOKENS, amount=new)
        if self.on_count and (new or last):
            self.on_count(self, new, last)
        if last:
            self.on_count = None  # which breaks a cycle

    def _mark(self, at: float, state: str) -> None:
        if self._last_token:
            self._token_before, self._last_token = self._last_token, 0.0
        self.marks.append((at, state, self._replica))
        if len(self.marks) > MAX_MARKS:
            self.fold()

    def _count_finished(self, now: float) -> None:
        """Time the phases as vLLM does: a later wait counts towards the one that it falls in."""
        first = self._trace.arrived + self.first_token if self.first_token else now
        admitted = self._admitted_at or first
        phases = admitted - self.marks[0][0], first - admitted, now - first
        self._meter.finished.append((self._prompt_length, *phases, self.tokens))

    def _begin_decode(self, delta: Delta) -> None:
        self.marks.append((self._meter.now, "decode", self._replica))
        if not self._token_before:
            self._see_first(delta)
        elif self._timed:
            self._meter.previous.append(self._token_before)

    def _see_first(self, delta: Delta) -> None:
        counters = self._meter.counters
        self.first_token, self.cached = (
            self._meter.now - self._trace.arrived,
            delta.cached_tokens,
        )
        if self._timed:
            counters.observe(series.FIRST_TOKEN, self.first_token)
        counters.count(series.PROMPT_TOKENS, amount=self._prompt_length)
        counters.count(series.CACHE_QUERIES, amount=self._prompt_length)
        counters.count(series.CACHE_HITS, amount=self.cached)

    def _end_parking(self) -> None:
        if time.time() - self._parked_at > NOTABLE_SECONDS:
            span = self._parent.child("wait for a replica")
            span.started = self._parked_at
            span.end()

    def _end_attempt(self, error: str) -> None:
        if span := self._attempt:
            span.error, self._attempt = error, None
            span.end()
