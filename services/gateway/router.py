"""Which replica runs each request, and what becomes of the request when something fails."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.generation import Generation
from sluice.services.gateway.link import Link
from sluice.shared.keys import HEARTBEAT_INTERVAL
from sluice.shared.messages import Abort, Output, ReplicaStatus, Submit

log = logging.getLogger(__name__)

REFUSAL_STATUS = {"queue_full": 429, "too_long": 400, "not_ready": 503, "asleep": 503}


@dataclass(slots=True)
class Route:
    generation: Generation
    replica: str
    instance: str
    deadline: float  # on the router's Clock
    timer: asyncio.TimerHandle


class Clock:
    """Time that stands still while the server is paused or asleep."""

    def __init__(self) -> None:
        self._lost = 0.0
        self._stopped_at: float | None = None

    def now(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._lost

    def set_stopped(self, stopped: bool) -> None:
        if stopped:
            self._stopped_at = self._stopped_at or time.monotonic()
        elif self._stopped_at:
            self._lost += time.monotonic() - self._stopped_at
            self._stopped_at = None


class Router:
    def __init__(self, link: Link, request_timeout: float) -> None:
        self.link = link
        self.request_timeout = request_timeout
        self.replicas: dict[str, ReplicaStatus] = {}
        self.draining = False
        self.open_responses = 0  # a response stays open until its client has the last byte
        self._live: dict[str, Route] = {}  # the requests that a replica may be working on
        self._sent_since_status: Counter[str] = Counter()
        self._link_lost = False
        self._clock = Clock()

    @property
    def ready(self) -> bool:
        return any(status.ready for status in self.replicas.values())

    async def wait_for_replica(self) -> None:
        """Another gateway on this port may already have told the client that one is ready."""
        if not self._awake() and not self.draining:
            await self.link.refresh()

    async def check_ready(self) -> None:
        """Raise unless a request sent now would run."""
        await self.link.refresh()
        if self.choose().paused:
            raise ApiError("Generation is paused.", status=503, code="paused")

    def choose(self) -> ReplicaStatus:
        """Return the least loaded replica that is ready. A paused one queues requests."""
        if self.draining:
            raise shutting_down()
        if not self.ready:
            raise ApiError("No replica is ready to serve.", status=503, code="not_ready")
        if not (awake := self._awake()):
            raise ApiError("The model is asleep.", status=503, code="asleep")
        return min(awake, key=lambda s: s.running + s.waiting + self._sent_since_status[s.replica])

    def _awake(self) -> list[ReplicaStatus]:
        return [status for status in self.replicas.values() if status.ready and not status.sleeping]

    @contextlib.contextmanager
    def running(
        self, submit: Submit, replica: ReplicaStatus, generation: Generation
    ) -> Iterator[None]:
        """Submit a request, and abort it if it is still live when the block is left."""
        deadline = self._clock.now() + self.request_timeout
        timer = self._check_deadline_in(self.request_timeout, submit.request)
        route = Route(generation, replica.replica, replica.instance, deadline, timer)
        self._live[submit.request] = route
        self._sent_since_status[replica.replica] += 1
        self.link.send(replica.replica, submit)
        self.open_responses += 1
        try:
            yield
        finally:
            self.open_responses -= 1
            route.timer.cancel()
            self._abort(submit.request)

    def fail(self, request: str, error: ApiError) -> None:
        if route := self._live.get(request):
            route.generation.fail(error)
            self._abort(request)

    def fail_all(self, error: ApiError) -> None:
        for request in list(self._live):
            self.fail(request, error)

    def on_output(self, output: Output) -> None:
        """Output for a request that is not live was on its way when the request was aborted."""
        for request in output.accepted:
            if route := self._live.get(request):
                route.generation.accept()
        for refusal in output.refused:
            if route := self._live.pop(refusal.request, None):
                status = REFUSAL_STATUS[refusal.reason]
                route.generation.fail(ApiError(refusal.message, status=status, code=refusal.reason))
        for delta in output.deltas:
            if route := self._live.get(delta.request):
                route.generation.add(delta)
                if delta.finish is not None:
                    del self._live[delta.request]
                elif route.generation.ended:
                    self._abort(delta.request)

    def on_statuses(self, statuses: list[ReplicaStatus]) -> None:
        if self._link_lost:
            log.info("Redis is back.")
            self._link_lost = False
        self.replicas = {status.replica: status for status in statuses}
        self._sent_since_status.clear()
        self._clock.set_stopped(any(status.paused or status.sleeping for status in statuses))
        # A replica that is only not ready keeps its requests, and resumes them with its worker.
        alive = {(status.replica, status.instance) for status in statuses}
        for request, route in list(self._live.items()):
            if (route.replica, route.instance) not in alive:
                message = f"Replica {route.replica} stopped while it had this request."
                self.fail(request, ApiError(message, status=503, code="replica_lost"))

    def on_link_lost(self, error: Exception) -> None:
        if not self._link_lost:
            log.warning("Lost Redis, and %d requests with it: %s", len(self._live), error)
            self._link_lost = True
        self.replicas = {}
        self.fail_all(ApiError("The server lost its Redis.", status=503, code="redis_lost"))

    def _check_deadline_in(self, seconds: float, request: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._check_deadline, request)

    def _check_deadline(self, request: str) -> None:
        if (route := self._live.get(request)) is None:
            return
        if (left := route.deadline - self._clock.now()) > 0:
            route.timer = self._check_deadline_in(max(left, HEARTBEAT_INTERVAL), request)
        else:
            message = f"The request did not finish within {self.request_timeout:g} seconds."
            self.fail(request, ApiError(message, status=504, code="timeout"))

    def _abort(self, request: str) -> None:
        if route := self._live.pop(request, None):
            self.link.send(route.replica, Abort(request))


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503, code="shutting_down")
