"""The spans of a replica's requests, made from the scheduler's events.

    Submit          Plan admits it      its first token             its row is free
      |── queue ──────────|  |── prefill ──────|────── decode ─────────────|
         |─ wait ─|          the worker's, from the times in its results

The worker only stamps each result, so its loop does no span work, and its spans outlive it. A step
costs the same however many rows it has: a span takes differences of running totals.
"""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from sluice.services.scheduler.events import QueueReason, SchedulerObserver
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Admit, Result
from sluice.shared.protocol.transfers import Transfer, Transferred
from sluice.shared.telemetry.spans import Span, Tracer


class StepTotals(NamedTuple):
    """Sums over all the steps so far."""

    steps: int = 0
    tokens: int = 0
    busy: float = 0.0
    starved: float = 0.0


@dataclass(slots=True)
class RowUse:
    """One traced request's stay in a row, from its admission on."""

    request: Request
    admit: Admit
    first_step: int
    output: int  # the request's tokens when its span began
    totals: StepTotals  # likewise
    span: Span | None = None  # None until its first step has run


class RequestTracer(SchedulerObserver):
    """Records each traced request's queue, prefill and decode spans."""

    def __init__(self, tracer: Tracer, name: str) -> None:
        self._tracer = tracer
        self._name = name
        self._has_row: dict[str, bool] = {}  # for every request, traced or not
        self._rows = 0
        self._is_paused = False
        self._queued: dict[str, tuple[Request, Span]] = {}
        self._runs: dict[str, RowUse] = {}
        self._prefilling: dict[str, RowUse] = {}
        self._waits: dict[str, Span] = {}  # by ticket
        self._totals = StepTotals()
        self._last_step_ended = 0.0

    def queued(self, request: Request, reason: QueueReason) -> None:
        self.ended(request)
        self._has_row[request.id] = False
        if request.trace:
            attributes = {
                "sluice.replica": self._name,
                "sluice.queue.reason": reason,
                "sluice.queue.running": self._rows,
                "sluice.queue.waiting": len(self._has_row) - self._rows - 1,
                "sluice.paused": self._is_paused,
            }
            span = self._tracer.span("queue", request.trace).set(attributes)
            self._queued[request.id] = request, span

    def admitted(self, request: Request, admit: Admit, step: int) -> None:
        self._has_row[request.id] = True
        self._rows += 1
        if queued := self._queued.pop(request.id, None):
            queued[1].end()
            run = RowUse(request, admit, step, request.num_output, self._totals)
            self._runs[request.id] = self._prefilling[request.id] = run

    def committed(self, result: Result) -> None:
        before, self._last_step_ended = self._totals, result.ended_at
        self._totals = StepTotals(
            before.steps + 1,
            before.tokens + len(result.tokens),
            before.busy + result.gpu_time,
            before.starved + result.starved_time,
        )
        for run in [run for run in self._prefilling.values() if run.first_step <= result.step]:
            if run.span is None:
                self._begin(run, "prefill", result.ended_at - result.gpu_time)
                run.totals = before._replace(starved=self._totals.starved)
            if run.request.num_output > run.output:
                self._end(run)
                del self._prefilling[run.request.id]
                self._begin(run, "decode", result.ended_at)

    def ended(self, request: Request) -> None:
        self._rows -= self._has_row.pop(request.id, False)
        if queued := self._queued.pop(request.id, None):
            queued[1].end()
        if run := self._runs.pop(request.id, None):
            self._prefilling.pop(request.id, None)
            self._end(run)

    def followed(self, control: Control) -> None:
        self._is_paused = control.paused

    def with_wait_span(self, transfer: Transfer) -> Transfer:
        """The transfer as it is to be sent, with the wait for it as the parent of its task."""
        if not transfer.trace:
            return transfer
        span = self._tracer.span(f"wait for {transfer.kind}", transfer.trace, "producer")
        self._waits[transfer.ticket] = span.set({"sluice.blocks": len(transfer.keys)})
        return replace(transfer, trace=span.traceparent)

    def transferred(self, transfer: Transfer, result: Transferred, awaited: bytes | None) -> None:
        own = self._waits.pop(result.ticket, None)
        outcome = {"sluice.transfer.outcome": result.outcome}
        if own:
            own.set(outcome).end()
        # Requests with one prefix wait for one transfer. The others link to the first.
        for request, queue in self._queued.values() if awaited else ():
            if request.awaits == awaited and request.trace != transfer.trace:
                span = self._tracer.span(f"wait for {transfer.kind}", request.trace)
                span.started = max(own.started if own else 0.0, queue.started)
                span.link = own.traceparent if own else ""
                span.set(outcome).end()

    def _begin(self, run: RowUse, name: str, at: float) -> None:
        run.span = self._tracer.span(name, run.request.trace)
        run.span.service, run.span.started = "worker", at
        run.totals = self._totals
        if name == "decode":
            run.output = run.request.num_output

    def _end(self, run: RowUse) -> None:
        span, admit = run.span, run.admit
        steps, tokens, busy, starved = (
            a - b for a, b in zip(self._totals, run.totals, strict=True)
        )
        if span is None or not steps:
            return
        if span.name == "prefill":
            span.set({"sluice.tokens": len(admit.tokens) - admit.cached})
            span.set({"sluice.cached_tokens": admit.cached})
        else:
            span.set({"sluice.tokens": run.request.num_output - run.output})
            span.set({"sluice.batch.tokens_per_step": round(tokens / steps, 1)})
        attributes = {
            "sluice.replica": self._name,
            "sluice.steps": steps,
            "sluice.device.busy_seconds": round(busy, 6),
            "sluice.device.starved_seconds": round(starved, 6),
        }
        span.set(attributes).end(self._last_step_ended)
