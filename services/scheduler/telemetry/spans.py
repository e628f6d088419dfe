"""The spans of a replica's requests, read off the messages that pass through the scheduler's loop.

    Submit          Plan admits it      its first token             its row is free
      |── queue ──────────|  |── prefill ──────|────── decode ─────────────|
         |─ wait ─|          the worker's, from the times in its results

The worker only stamps each result, so its loop does no span work, and its spans outlive it. A step
costs the same however many rows it has: a span takes differences of running totals.
"""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.replica import Replica
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Admit, Plan, Result, Submit, ToScheduler, ToWorker
from sluice.shared.protocol.transfers import Transfer, Transferred
from sluice.shared.telemetry.spans import Span, Tracer


class StepTotals(NamedTuple):
    """Of all the steps so far."""

    steps: int = 0
    tokens: int = 0
    busy: float = 0.0
    starved: float = 0.0


@dataclass(slots=True)
class RowUse:
    """One use of a row."""

    request: Request
    admit: Admit
    first_step: int
    output: int  # the request's tokens when its span began
    totals: StepTotals  # likewise
    span: Span | None = None  # None until its first step has run


class RequestTracer:
    def __init__(self, tracer: Tracer, replica: Replica, name: str) -> None:
        self._tracer = tracer
        self._replica = replica
        self._name = name
        self._scheduler: Scheduler | None = None  # that the runs belong to
        self._queued: dict[str, tuple[Request, Span]] = {}
        self._runs: dict[str, RowUse] = {}
        self._prefilling: dict[str, RowUse] = {}
        self._waits: dict[str, Span] = {}  # by ticket
        self._totals = StepTotals()
        self._last_step_ended = 0.0
        self._rows = 0  # in use, traced or not. While this stays, no run has ended
        self._queue_is_stale = False

    def handle(self, message: ToScheduler) -> None:
        """Give a message to the replica, and note what came of it."""
        if type(message) is Transferred:
            self._end_wait(message)
        self._replica.handle(message)
        if type(message) is Result:
            self._see_step(message)
        elif type(message) is not Submit:
            self._queue_is_stale = True
        elif message.trace and (request := self._replica.intake.requests.get(message.request)):
            self._enqueue(request, "handoff" if message.offer else "new")

    def see_plans(self, messages: list[ToWorker], may_have_ended: bool) -> None:
        """`may_have_ended`: something other than a message may have ended a queued request."""
        admits = [(m.step, admit) for m in messages if type(m) is Plan for admit in m.admit]
        self._end_runs(force=bool(admits))
        for step, admit in admits if self._scheduler else ():
            request = self._scheduler and self._scheduler.running.get(admit.row)
            if request and request.serial == admit.serial and request.id in self._queued:
                self._queued.pop(request.id)[1].end()
                run = RowUse(request, admit, step, request.num_output, self._totals)
                self._runs[request.id] = self._prefilling[request.id] = run
        if self._queue_is_stale or may_have_ended:
            self._queue_is_stale = False
            for id in self._queued.keys() - self._replica.intake.requests.keys():
                self._queued.pop(id)[1].end()

    def see_transfer(self, transfer: Transfer) -> Transfer:
        """Return it as it is to be sent, with the wait for it as the parent of its task."""
        if not transfer.trace:
            return transfer
        span = self._tracer.span(f"wait for {transfer.kind}", transfer.trace, "producer")
        self._waits[transfer.ticket] = span.set({"sluice.blocks": len(transfer.keys)})
        return replace(transfer, trace=span.traceparent)

    def _end_wait(self, result: Transferred) -> None:
        """Requests with one prefix wait for one transfer. The others link to the first."""
        own = self._waits.pop(result.ticket, None)
        outcome = {"sluice.transfer.outcome": result.outcome}
        if own:
            own.set(outcome).end()
        pending = self._replica.transfers.pending.get(result.ticket)
        if not pending or not pending.awaited:
            return
        transfer, issued = pending.transfer, own.started if own else 0.0
        for request, queue in self._queued.values():
            if request.awaits == pending.awaited and request.trace != transfer.trace:
                span = self._tracer.span(f"wait for {transfer.kind}", request.trace)
                span.started, span.link = max(issued, queue.started), own.traceparent if own else ""
                span.set(outcome).end()

    def _enqueue(self, request: Request, reason: str) -> None:
        replica = self._replica
        running = len(replica.scheduler.running) if replica.scheduler else 0
        attributes = {
            "sluice.replica": self._name,
            "sluice.queue.reason": reason,
            "sluice.queue.running": running,
            "sluice.queue.waiting": len(replica.intake.requests) - running - 1,
            "sluice.paused": replica.control.paused,
        }
        self._queued[request.id] = (
            request,
            self._tracer.span("queue", request.trace).set(attributes),
        )

    def _see_step(self, result: Result) -> None:
        scheduler, before = self._replica.scheduler, self._totals
        if scheduler and scheduler is self._scheduler:
            self._last_step_ended = result.ended_at
            self._totals = StepTotals(
                before.steps + 1,
                before.tokens + len(result.tokens),
                before.busy + result.gpu_time,
                before.starved + result.starved_time,
            )
            for run in [r for r in self._prefilling.values() if r.first_step <= result.step]:
                if run.span is None:
                    self._begin(run, "prefill", result.ended_at - result.gpu_time)
                    run.totals = before._replace(starved=self._totals.starved)
                if run.request.num_output > run.output:
                    self._end(run)
                    del self._prefilling[run.request.id]
                    self._begin(run, "decode", result.ended_at)
        self._end_runs()

    def _end_runs(self, force: bool = False) -> None:
        scheduler = self._replica.scheduler
        was_reset, running = (
            scheduler is not self._scheduler,
            scheduler.running if scheduler else {},
        )
        if not (force or was_reset or len(running) != self._rows):
            return
        self._scheduler, self._rows = scheduler, len(running)
        for run in [
            r for r in self._runs.values() if was_reset or r.request.serial != r.admit.serial
        ]:
            request = run.request
            self._end(run)
            del self._runs[request.id]
            self._prefilling.pop(request.id, None)
            if request.id in self._replica.intake.requests:
                self._enqueue(request, "reset" if was_reset else "preempted")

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
