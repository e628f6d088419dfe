"""A replica's requests, from acceptance to their one end, whichever incarnation runs them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from sluice.services.scheduler.batching.commit import Committed
from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.events import SchedulerObserver
from sluice.services.scheduler.request import LaneId, Request
from sluice.services.scheduler.states import StateChanges
from sluice.shared.protocol.messages import (
    Capacity,
    Delta,
    FinishReason,
    Output,
    Refusal,
    Submit,
)


class Intake:
    """Accepts or refuses each request, and collects what its gateway is to be told."""

    def __init__(self, max_waiting: int, observer: SchedulerObserver) -> None:
        self.observer = StateChanges(then=observer)
        self.max_waiting = max_waiting
        self.requests: dict[str, Request] = {}  # accepted and not ended, oldest first
        self.scheduler: Scheduler | None = None  # None between incarnations, and while asleep
        self.weight_version = ""
        self.revision = 0  # of the control state in effect
        self.arriving: set[str] = set()  # requests that wait for their KV from a prefill replica
        self._counts: Counter[LaneId] = Counter()  # of `requests`
        self._parked: dict[str, Request] | None = None  # during a drain, those that came after it
        self._outputs: defaultdict[str, Output] = defaultdict(Output)

    def submit(self, submit: Submit, capacity: Capacity) -> None:
        """Accept or refuse a request.

        One that an earlier attempt got accepted is neither turned away nor held by a drain.
        """
        request, is_new = Request(submit), submit.accepted_at is None
        if message := _too_long(request, capacity):
            self.refuse(submit, Refusal(request.id, "too_long", message))
        # A request for which a row is free does not count as waiting, even within a burst.
        elif is_new and self._is_full_for(request, capacity.max_rows + self.max_waiting):
            message = f"The queue is full: --max-waiting is {self.max_waiting}."
            self.refuse(submit, Refusal(request.id, "queue_full", message))
        else:
            self.requests[request.id] = request
            self._counts[request.lane] += 1
            self._outputs[request.gateway].accepted.append(request.id)
            self._outputs[request.gateway].revision = self.revision
            self.observer.queued(request, "handoff" if submit.offer else "new")
            if self._parked is not None and is_new:
                self._parked[request.id] = request
            elif submit.offer:
                self.arriving.add(request.id)
            elif self.scheduler:
                self.scheduler.add(request)

    def let_in(self, request: Request) -> bool:
        """End a request's wait for its handoff. False if it was not waiting any more."""
        if request.id not in self.arriving:
            return False
        self.arriving.remove(request.id)
        if self.scheduler:
            self.scheduler.add(request)
        return True

    def _is_full_for(self, request: Request, most: int) -> bool:
        """True if the queue is full, and the request's key has its equal part of it already."""
        if len(self.requests) < most:
            return False
        if request.lane.is_batch:
            return True
        online = {lane: count for lane, count in self._counts.items() if not lane.is_batch}
        own = online.setdefault(request.lane, 0)
        return sum(online.values()) >= most and own >= most // len(online)

    def _forget(self, request: Request) -> None:
        del self.requests[request.id]
        self._counts[request.lane] -= 1
        if not self._counts[request.lane]:
            del self._counts[request.lane]
        self.observer.ended(request)

    def refuse(self, submit: Submit, refusal: Refusal) -> None:
        self._outputs[submit.gateway].refused.append(refusal)

    def deliver(self, committed: Committed) -> None:
        """Queue a step's deltas for their gateways, and forget the requests that have left."""
        version = self.weight_version
        for request, delta in committed.deltas:
            delta.weight_version = version
            self._outputs[request.gateway].deltas.append(delta)
            if delta.finish:
                self._forget(request)
        for request, _ in committed.prefilled:
            self._forget(request)
            self.observer.add(request, "handoff")
        if committed.prefixes:
            self._pass_prefixes(committed)

    def _pass_prefixes(self, committed: Committed) -> None:
        """Give each gateway, once, the prefixes that its deltas refer to."""
        places: dict[tuple[str, int], int] = {}
        for request, delta in committed.deltas:
            for extras in delta.extras or ():
                if isinstance(index := extras.prefix, int):
                    prefixes = self._outputs[request.gateway].prefixes
                    extras.prefix = places.setdefault((request.gateway, index), len(prefixes))
                    if extras.prefix == len(prefixes):
                        prefixes.append(committed.prefixes[index])

    def output_for(self, gateway: str) -> Output:
        return self._outputs[gateway]

    def take_outputs(self) -> dict[str, Output]:
        changes = self.observer.take(self.requests, self.scheduler, self.arriving, self._parked)
        for request, state in changes:
            self._outputs[request.gateway].states.append((request.id, state))
        outputs, self._outputs = self._outputs, defaultdict(Output)
        return outputs

    # Ending early

    def drop(self, request: Request) -> None:
        """End a request, and tell its gateway nothing."""
        self._forget(request)
        parked = self._parked and self._parked.pop(request.id, None)
        if request.id in self.arriving:
            self.arriving.remove(request.id)
        elif self.scheduler and not parked:
            self.scheduler.remove(request)

    def end(self, request: Request, finish: FinishReason, error: str | None = None) -> Delta:
        self.drop(request)
        return self.report(request, finish, error)

    def report(self, request: Request, finish: FinishReason, error: str | None = None) -> Delta:
        delta = Delta(request.id, request.num_output, [], [], None, request.cached_tokens)
        delta.finish, delta.error, delta.weight_version = finish, error, self.weight_version
        self._outputs[request.gateway].deltas.append(delta)
        return delta

    def abort(self, names: list[str] | None) -> int:
        """End the requests that have any of these names, or all. Return how many there were."""
        found = named(self.requests.values(), names)
        for request in found:
            self.end(request, "abort")
        return len(found)

    # Incarnations and drains

    def detach(self) -> None:
        """Take the requests back from an incarnation that has ended."""
        for request in self.scheduler.running.values() if self.scheduler else ():
            self.observer.queued(request, "reset")
        self.scheduler = None

    def clear(self) -> None:
        """Drop every request and all unsent output."""
        for request in list(self.requests.values()):
            self.drop(request)
        self._outputs.clear()
        self.weight_version = ""

    def attach(self, scheduler: Scheduler) -> None:
        """Give the requests to a new incarnation, where each resumes from its committed tokens."""
        self.arriving.clear()
        for request in list(self.requests.values()):
            request.restart()
            if message := _too_long(request, scheduler.capacity):
                self.end(request, "error", message)
            elif request.id not in (self._parked or ()):
                scheduler.add(request)
        self.scheduler = scheduler

    def set_draining(self, draining: bool) -> None:
        if draining:
            self._parked = self._parked or {}
            return
        parked, self._parked = self._parked or {}, None
        if self.scheduler:
            for request in parked.values():
                self.scheduler.add(request)

    @property
    def is_drained(self) -> bool:
        return len(self.requests) == len(self._parked or ())


def named(requests: Iterable[Request], names: list[str] | None) -> list[Request]:
    wanted = set(names or ())
    return [r for r in requests if names is None or r.id in wanted or wanted.intersection(r.names)]


def _too_long(request: Request, capacity: Capacity) -> str | None:
    for kind in {one.kind for one in request.attachments}:
        sizes = {
            (one.digest, one.shape): one.size for one in request.attachments if one.kind == kind
        }
        if (size := sum(sizes.values())) > (room := capacity.room_for(kind)):
            if not room:
                return f"This replica was started with no room for an {kind}."
            return (
                f"The request's {kind}s have a size of {size}, and the worker has room for {room}."
            )
    if request.limit <= capacity.max_request_tokens:
        return None
    return (
        f"{request.prompt_length} prompt tokens and {request.params.max_tokens} output tokens are "
        f"more than the {capacity.max_request_tokens} that fit in the context and the KV pool."
    )
