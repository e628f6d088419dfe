"""Finds what each request is doing, so that its gateway can be told when that changes.

A step costs nothing here. A request is looked at when something happens to it, when the whole
replica pauses or starts again, and at each turn while it is in a wait that ends with no event.
"""

from collections.abc import Collection, Mapping

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.events import QueueReason, SchedulerObserver
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Admit, RequestState, Result
from sluice.shared.protocol.transfers import Transfer, Transferred

WATCHED = ("grammar", "loading", "prefix", "fetching", "handoff")


class StateChanges(SchedulerObserver):
    """Collects the changes of the requests' states, and passes each event on to `then`."""

    def __init__(self, then: SchedulerObserver) -> None:
        self._then = then
        self._changes: list[tuple[Request, RequestState]] = []
        self._to_review: dict[str, Request] = {}
        self._hold: RequestState | None = None  # which holds up every request
        self._conditions: tuple[object, ...] = ()  # at the last review

    def queued(self, request: Request, reason: QueueReason) -> None:
        if reason == "preempted":
            self.add(request, "preempted")
        self._to_review[request.id] = request
        self._then.queued(request, reason)

    def passed_over(self, request: Request) -> None:
        self._to_review[request.id] = request

    def admitted(self, request: Request, admit: Admit, step: int) -> None:
        self.add(request, "prefill")
        self._to_review.pop(request.id, None)
        self._then.admitted(request, admit, step)

    def committed(self, result: Result) -> None:
        self._then.committed(result)

    def ended(self, request: Request) -> None:
        self._to_review.pop(request.id, None)
        self._then.ended(request)

    def followed(self, control: Control) -> None:
        self._hold = "asleep" if control.asleep else "paused" if control.paused else None
        self._then.followed(control)

    def transferred(self, transfer: Transfer, result: Transferred, awaited: bytes | None) -> None:
        self._then.transferred(transfer, result, awaited)

    def add(self, request: Request, state: RequestState) -> None:
        request.state = state
        self._changes.append((request, state))

    def take(
        self,
        requests: Mapping[str, Request],
        scheduler: Scheduler | None,
        arriving: Collection[str],
        parked: Collection[str] | None,
    ) -> list[tuple[Request, RequestState]]:
        """Return the changes since the last call. The arguments are the Intake's."""
        conditions = self._hold, scheduler and scheduler.incarnation, parked is None
        if conditions != self._conditions:
            self._conditions, self._to_review = conditions, dict(requests)
        to_review, self._to_review = self._to_review, {}
        for request in to_review.values():
            if self._hold or (parked and request.id in parked):
                state = self._hold or "paused"
            elif request.id in arriving:
                state = "handoff"
            else:
                state = _state_in(scheduler, request) if scheduler else "no_worker"
            if state != request.state:
                self.add(request, state)
            if state in WATCHED:
                self._to_review[request.id] = request
        changes, self._changes = self._changes, []
        return changes


def _state_in(scheduler: Scheduler, request: Request) -> RequestState:
    if request.serial < 0:
        state = scheduler.why_waiting(request)
        return "preempted" if (state, request.state) == ("queued", "preempted") else state
    if request.state == "prefill":
        return "prefill"  # or its gateway has had a token since, and knows better
    is_decoding = request.num_output and request.computed >= len(request.tokens) - 1
    return "decode" if is_decoding else "prefill"
