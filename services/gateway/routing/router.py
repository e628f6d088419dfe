"""Which replica runs each request, and what becomes of the request when something fails."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator

from sluice.services.gateway.generation.output import ChoiceOutput
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.attempts import Cause, Clock, RoutedRequest
from sluice.services.gateway.routing.deaths import MAX_DEATHS, fate_of
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.placement import Placement, place
from sluice.services.gateway.routing.scheduler_link import SchedulerLink
from sluice.services.gateway.telemetry.choice_observer import Meter
from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL
from sluice.shared.protocol.messages import BACKGROUND, Abort, Delta, Output, Refusal, Submit
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Offer
from sluice.shared.settings import FAILOVER_SECONDS, MAX_WAITING

log = logging.getLogger(__name__)

REFUSAL_STATUS = {"queue_full": 429, "too_long": 400, "not_ready": 503, "asleep": 503}
MAX_REFUSALS = 8  # in a row, by replicas whose statuses said that they were ready


class Router:
    def __init__(
        self,
        link: SchedulerLink,
        request_timeout: float,
        fleet: Fleet | None = None,
        failover_timeout: float = FAILOVER_SECONDS,
        max_waiting: int = MAX_WAITING,
        through_store: bool = False,
    ) -> None:
        self.link = link
        self.request_timeout = request_timeout
        self.fleet = fleet or Fleet()
        self.draining = False
        self.open_responses = 0  # a response stays open until its client has the last byte
        self.meter = Meter()
        self._failover_timeout = failover_timeout
        self._max_waiting = max_waiting
        self._through_store = through_store
        self._routes: dict[str, RoutedRequest] = {}  # those that have not ended, by their first id
        self._live: dict[str, RoutedRequest] = {}  # by attempt: what a replica may be working on
        self._parked: dict[RoutedRequest, float] = {}  # with no replica, and since when
        self._last_serving: list[ReplicaStatus] = []
        self._outage_began: float | None = None
        self._link_lost = False
        self._clock = Clock()

    @property
    def replicas(self) -> dict[str, ReplicaStatus]:
        return self.fleet.statuses

    @property
    def ready(self) -> bool:
        return bool(self.fleet.fit)

    # Taking requests

    async def wait_for_replica(self) -> None:
        """Another gateway on this port may already have told the client that one is ready."""
        if not self._awake() and not self.draining:
            await self.link.refresh()

    async def check_ready(self) -> None:
        """Raise unless a request sent now would run."""
        await self.link.refresh()
        if self.choose().control.paused:
            raise ApiError("Generation is paused.", status=503, code="paused")

    def choose(self) -> ReplicaStatus:
        """Return the least loaded replica that is ready. A paused one queues requests."""
        if self.draining:
            raise shutting_down()
        if not self.fleet.serving:
            raise self._no_replica()
        if not (awake := self._awake()):
            raise ApiError("The model is asleep.", status=503, code="asleep")
        return min(awake, key=self.fleet.load)

    def admit(self) -> int:
        """Raise if no request is taken now. Return the most tokens that one may have in all."""
        began, statuses = self._outage_began, self._last_serving
        waits = began is not None and time.monotonic() - began < self._failover_timeout
        if self.draining or self.fleet.serving or not waits:
            self.choose()
            statuses = self.fleet.serving
        statuses = [status for status in statuses if status.role != "prefill"] or statuses
        return min(status.capacity.max_request_tokens for status in statuses if status.capacity)

    def _awake(self) -> list[ReplicaStatus]:
        return [status for status in self.fleet.serving if not status.control.sleeping]

    @contextlib.contextmanager
    def running(
        self, submit: Submit, replica: ReplicaStatus | None, generation: ChoiceOutput
    ) -> Iterator[None]:
        """Submit a request, to `replica` if one is given. Leaving the block aborts it."""
        deadline = self._clock.now() + self.request_timeout
        timer = self._check_deadline_in(self.request_timeout, submit.request)
        watch = self.meter.open(generation.watch, generation)
        route = self._routes[submit.request] = RoutedRequest(
            generation, submit, deadline, timer, watch
        )
        self.open_responses += 1
        try:
            if replica:
                self._begin(route, Placement(replica))
            elif not self._place(route) and len(self._parked) > self._max_waiting:
                message = f"No replica is up, and --max-waiting is {self._max_waiting}."
                self.fail(submit.request, ApiError(message, status=429, code="queue_full"))
            yield
        finally:
            self.open_responses -= 1
            route.timer.cancel()
            self._end(route)

    def fail(self, request: str, error: ApiError) -> None:
        if route := self._routes.get(request):
            route.generation.fail(error)
            self._end(route)

    def fail_all(self, error: ApiError) -> None:
        for request in list(self._routes):
            self.fail(request, error)

    def abort_parked(self, names: Collection[str] | None) -> int:
        """An admin's abort, for the requests that no scheduler has."""
        wanted, count = set(names or ()), 0
        for route in list(self._parked):
            if names is None or wanted & {route.submit.request, *route.submit.names}:
                route.generation.add(Delta(route.request, 0, [], [], None, 0, "abort"))
                self._end(route)
                count += 1
        return count

    # What the link reports

    def on_output(self, output: Output) -> None:
        """Output for an attempt that is not live was on its way when the attempt was given up."""
        live = self._live
        self.meter.next_output()
        for request in output.accepted:
            if route := live.get(request):
                route.accepted, route.refused_by = True, []
                if route.accepted_at is None:
                    route.accepted_at = output.revision
                route.generation.accept()
        for refusal in output.refused:
            if route := live.pop(refusal.request, None):
                self._refused(route, refusal)
        for delta in output.deltas:
            if route := live.get(delta.request):
                if delta.tokens:
                    route.watch.see(delta)
                route.generation.add(delta)
                if delta.finish is not None:
                    del live[delta.request]
                    self._end(route)
                elif route.generation.ended:
                    self._end(route)
        for offer in output.offers:
            if route := live.get(offer.request):
                self._hand_off(route, offer)

    def on_statuses(self, statuses: list[ReplicaStatus]) -> None:
        if self._link_lost:
            log.info("Redis is back.")
            self._link_lost = False
        self.fleet.gateways = self.link.gateways
        self._see(statuses)
        fit, moved = {status.replica for status in self.fleet.fit}, Counter[str]()
        for route in list(self._routes.values()):
            if route.deaths.suspects:
                route.deaths.review_suspects(self.replicas, self.link.liveness.stalled)
            was = route.on
            cause = self._review(route, was, was.replica in fit) if was else None
            if route.deaths.are_too_many:
                last = route.deaths.last
                message = f"{MAX_DEATHS} replicas died under this request; last, {last}."
                self.fail(route.submit.request, ApiError(message, status=503, code="replica_lost"))
            elif was and cause:
                self._lose(route, cause)
                moved[was.replica] += 1
        for replica, count in moved.items():
            log.warning("Replica %s has stopped serving. %d requests move on.", replica, count)
        self._tend_parked()

    def on_link_lost(self, error: Exception) -> None:
        """Any message may be lost, so every attempt is given up. That counts as no death."""
        if not self._link_lost:
            log.warning("Lost Redis, with %d requests to resume: %s", len(self._routes), error)
            self._link_lost = True
        self._see([])
        self._lose_all("redis_lost")
        self._tend_parked()

    def on_lapse(self, seconds: float) -> None:
        """The schedulers took this gateway for dead, and have dropped its requests."""
        if self._link_lost:
            return  # every attempt has been given up already
        message = "This gateway was silent for %.0f s. It sends its %d requests again."
        log.warning(message, seconds, len(self._routes))
        self._lose_all("gateway_stalled")

    def _lose_all(self, cause: Cause) -> None:
        for route in self._routes.values():
            route.deaths.suspects.clear()  # a new Redis has none of their subscriptions
            if route.on:
                self._lose(route, cause)

    def _see(self, statuses: list[ReplicaStatus]) -> None:
        self._last_serving = self.fleet.serving or self._last_serving
        self.fleet.see(statuses)
        if self.fleet.serving:
            self._outage_began = None
        elif self._last_serving:
            self._outage_began = self._outage_began or time.monotonic()
        if statuses:
            self._clock.set_stopped(
                any(s.control.paused or s.control.sleeping for s in self.fleet.members)
            )

    def _review(self, route: RoutedRequest, was: ReplicaStatus, is_fit: bool) -> Cause | None:
        """Hold an attempt against its replica's new status. Return why it must move, if it must."""
        now = self.replicas.get(was.replica)
        fate = fate_of(was, now, self.link.liveness.stalled)
        if fate == "dead":
            route.deaths.add(was.replica, route.accepted)
        # With nowhere better, a replica keeps its requests, and resumes them with its next worker.
        if now and now.instance == was.instance and (is_fit or not self.fleet.serving):
            route.on = now
            return None
        if fate == "unknown" and route.accepted:
            route.deaths.suspects.append(was)
        if fate == "dead":
            return "replica_died"
        return "replica_stalled" if fate == "unknown" and not was.draining else "replica_left"

    def _refused(self, route: RoutedRequest, refusal: Refusal) -> None:
        """Another replica may have room, and one that was not ready is soon known not to be."""
        assert route.on is not None
        route.refused_by.append(route.on.replica if refusal.reason == "queue_full" else "")
        self._lose(route, "refused")
        if refusal.reason == "not_ready" and route.refused_by.count("") < MAX_REFUSALS:
            return
        if refusal.reason != "queue_full" or not self._place(route):
            status = REFUSAL_STATUS[refusal.reason]
            error = ApiError(refusal.message, status=status, code=refusal.reason)
            self.fail(route.submit.request, error)

    def _hand_off(self, route: RoutedRequest, offer: Offer) -> None:
        """The prefill replica's attempt stays live, as an admin's abort may yet find it there."""
        target = [status for status in self.fleet.serving if status.replica == route.bound_for]
        del self._live[offer.request]
        self._lose(route, "handoff")
        route.offered, self._live[offer.request] = (offer.replica, offer.request), route
        if target:
            self._begin(route, Placement(target[0]), offer)
        else:
            self._place(route)

    # Attempts

    def _place(self, route: RoutedRequest) -> bool:
        if placement := place(self.fleet, route, self._through_store):
            self._begin(route, placement)
        else:
            self._parked.setdefault(route, time.monotonic())
        return placement is not None

    def _begin(
        self, route: RoutedRequest, placement: Placement, offer: Offer | None = None
    ) -> None:
        self._parked.pop(route, None)
        submit = route.next_submit(placement.replica)
        submit.handoff, submit.offer = placement.way, offer
        if placement.decoder:
            route.bound_for = placement.decoder.replica
            self.fleet.mine[route.bound_for] += 1
        self.fleet.mine[placement.replica.replica] += 1
        self._live[submit.request] = route
        self.link.send(placement.replica.replica, submit)

    def _lose(self, route: RoutedRequest, cause: Cause) -> None:
        route.watch.lose(cause)
        self._withdraw(route)
        self._parked[route] = time.monotonic()

    def _end(self, route: RoutedRequest) -> None:
        if self._routes.pop(route.submit.request, None):
            self._parked.pop(route, None)
            self._withdraw(route)
            route.watch.close()

    def _withdraw(self, route: RoutedRequest) -> None:
        """Abort what a replica may still have. One that was taken for dead may only be stalled."""
        held = [route.offered] if route.offered else []
        if route.on:
            held.append((route.on.replica, route.request))
            self.fleet.mine[route.on.replica] -= 1
        if route.bound_for:
            self.fleet.mine[route.bound_for] -= 1
        route.on = route.bound_for = route.offered = None
        for replica, request in held:
            if self._live.pop(request, None):
                self.link.send(replica, Abort(request))

    def _tend_parked(self) -> None:
        oldest = time.monotonic() - self._failover_timeout
        for route, since in list(self._parked.items()):
            route.refused_by = [name for name in route.refused_by if not name]
            # A batch would send its line again, and the death that it has seen would be forgotten.
            waits_on = route.deaths.count and route.submit.priority == BACKGROUND
            if not (self.fleet.serving and self._place(route)) and since < oldest and not waits_on:
                self.fail(route.submit.request, self._no_replica())

    def _no_replica(self) -> ApiError:
        if self._link_lost and self._last_serving:
            return ApiError("The server lost its Redis.", status=503, code="redis_lost")
        return ApiError("No replica is ready to serve.", status=503, code="not_ready")

    # Deadlines

    def _check_deadline_in(self, seconds: float, request: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._check_deadline, request)

    def _check_deadline(self, request: str) -> None:
        if (route := self._routes.get(request)) is None:
            return
        if (left := route.deadline - self._clock.now()) > 0:
            route.timer = self._check_deadline_in(max(left, HEARTBEAT_INTERVAL), request)
        else:
            message = f"The request did not finish within {self.request_timeout:g} seconds."
            self.fail(request, ApiError(message, status=504, code="timeout"))


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503, code="shutting_down")
