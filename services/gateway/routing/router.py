"""Which replica runs each request, and what becomes of the request when something fails."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.attempts import (
    AttemptObserver,
    Cause,
    ChoiceSink,
    PausableClock,
    RoutedRequest,
)
from sluice.services.gateway.routing.deaths import MAX_DEATHS, fate_of
from sluice.services.gateway.routing.drain import GatewayDrain, shutting_down
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.placement import Placement, place
from sluice.services.gateway.routing.prefixes import SharedPrefixes
from sluice.services.gateway.routing.scheduler_link import SchedulerLink
from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL
from sluice.shared.protocol.attachments import Content
from sluice.shared.protocol.messages import BACKGROUND, Abort, Delta, Output, Refusal, Submit
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Offer
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

REFUSAL_STATUS = {"queue_full": 429, "too_long": 400, "not_ready": 503, "asleep": 503}
MAX_REFUSALS = 8  # in a row, by replicas whose statuses said that they were ready


class Router:
    """Places each choice on a replica, passes its output on, and moves it if the replica fails."""

    def __init__(
        self,
        link: SchedulerLink,
        fleet: Fleet,
        drain: GatewayDrain,
        settings: Settings,
        before_output: Callable[[], None],
    ) -> None:
        """`before_output` is called once for each Output, before any observer sees its deltas."""
        self.gateway = link.gateway  # the id that a Submit gives for its outputs
        self.request_timeout = settings.request_timeout
        # Told of each error of Redis, and of None whenever Redis has served.
        self.on_redis: Callable[[Exception | None], None] = lambda _: None
        self._link = link
        self._fleet = fleet
        self._drain = drain
        self._before_output = before_output
        self._failover_timeout = settings.failover_timeout
        self._max_waiting = settings.max_waiting
        self._through_store = settings.kv_handoff == "store"
        self._requests: dict[
            str, RoutedRequest
        ] = {}  # those that have not ended, by their first id
        self._live: dict[str, RoutedRequest] = {}  # by attempt: what a replica may be working on
        self._parked: dict[RoutedRequest, float] = {}  # with no replica, and since when
        self._last_serving: list[ReplicaStatus] = []
        self._outage_began: float | None = None
        self._clock = PausableClock()
        self._prefixes = SharedPrefixes()

    @property
    def ready(self) -> bool:
        return bool(self._fleet.fit)

    # Taking requests

    async def wait_for_replica(self) -> None:
        """Read the statuses afresh if no replica is awake.

        Another gateway on this port may already have told the client that one is ready.
        """
        if not self._awake() and not self._drain.has_begun:
            await self._link.refresh()

    async def check_ready(self) -> None:
        """Raise unless a request sent now would run."""
        await self._link.refresh()
        if self._least_loaded().control.paused:
            raise ApiError("Generation is paused.", status=503, code="paused")

    def _least_loaded(self) -> ReplicaStatus:
        """Return the least loaded replica that is ready. A paused one queues requests."""
        if self._drain.has_begun:
            raise shutting_down()
        if not self._fleet.serving:
            raise self._no_replica()
        if not (awake := self._awake()):
            raise ApiError("The model is asleep.", status=503, code="asleep")
        return min(awake, key=self._fleet.load)

    def admit(self) -> int:
        """Raise if no request is taken now. Return the most tokens that one may have in all."""
        began, statuses = self._outage_began, self._last_serving
        waits = began is not None and time.monotonic() - began < self._failover_timeout
        if self._drain.has_begun or self._fleet.serving or not waits:
            self._least_loaded()
            statuses = self._fleet.serving
        statuses = [status for status in statuses if status.role != "prefill"] or statuses
        return min(status.capacity.max_request_tokens for status in statuses if status.capacity)

    def _awake(self) -> list[ReplicaStatus]:
        return [status for status in self._fleet.serving if not status.control.sleeping]

    @contextlib.contextmanager
    def running(
        self,
        submit: Submit,
        sink: ChoiceSink,
        observer: AttemptObserver,
        contents: Mapping[str, bytes] | None = None,
    ) -> Iterator[None]:
        """Submit one choice, whose output goes to `sink`. Leaving the block aborts it."""
        deadline = self._clock.now() + self.request_timeout
        timer = self._check_deadline_in(self.request_timeout, submit.request)
        routed = self._requests[submit.request] = RoutedRequest(
            sink, submit, deadline, timer, observer, contents
        )
        self._drain.open_responses += 1
        try:
            if not self._place(routed):
                observer.park()
                if len(self._parked) > self._max_waiting:
                    message = f"No replica is up, and --max-waiting is {self._max_waiting}."
                    self.fail(submit.request, ApiError(message, status=429, code="queue_full"))
            yield
        finally:
            self._drain.open_responses -= 1
            routed.timer.cancel()
            self._end(routed)

    def fail(self, request: str, error: ApiError) -> None:
        if routed := self._requests.get(request):
            routed.sink.fail(error)
            self._end(routed)

    def fail_all(self, error: ApiError) -> None:
        for request in list(self._requests):
            self.fail(request, error)

    def abort_parked(self, names: Collection[str] | None) -> int:
        """Abort the named requests that no scheduler has, or all of them. Return how many."""
        wanted, count = set(names or ()), 0
        for routed in list(self._parked):
            if names is None or wanted & {routed.submit.request, *routed.submit.names}:
                routed.sink.add(Delta(routed.request, 0, [], [], None, 0, "abort"))
                self._end(routed)
                count += 1
        return count

    # What the link reports

    def on_output(self, output: Output) -> None:
        """Pass a scheduler's output to its requests. That of a given-up attempt is dropped."""
        live = self._live
        self._before_output()
        for request in output.accepted:
            if routed := live.get(request):
                routed.accepted, routed.not_ready_refusals = True, 0
                routed.full_replicas.clear()
                if routed.accepted_at is None:
                    routed.accepted_at = output.revision
                routed.sink.accept()
        for refusal in output.refused:
            if routed := live.pop(refusal.request, None):
                self._refused(routed, refusal)
        if output.prefixes:
            self._prefixes.attach(output)
        for delta in output.deltas:
            if routed := live.get(delta.request):
                if delta.code == "adapter_lost" and self._try_elsewhere(routed):
                    continue
                if delta.tokens:
                    routed.observer.see(delta)
                routed.sink.add(delta)
                if delta.finish is not None:
                    del live[delta.request]
                    self._end(routed)
                elif routed.sink.ended:
                    self._end(routed)
        for request, state in output.states:
            if routed := live.get(request):
                routed.observer.enter(state)
        for wanted in output.wanted:
            if (routed := live.get(wanted.request)) and routed.on and routed.contents:
                content = Content(wanted.incarnation, wanted.id, routed.contents[wanted.digest])
                self._link.send(routed.on.replica, content)
        for offer in output.offers:
            if routed := live.get(offer.request):
                self._hand_off(routed, offer)

    def on_statuses(self, statuses: list[ReplicaStatus]) -> None:
        """Take new statuses: move requests off lost replicas, and place those that are parked."""
        if self._fleet.redis_problem:
            log.info("Redis is back.")
            self._fleet.redis_problem = None
        self.on_redis(None)
        self._fleet.gateways = self._link.gateways
        self._see(statuses)
        fit, moved = {status.replica for status in self._fleet.fit}, Counter[str]()
        for routed in list(self._requests.values()):
            if routed.deaths.suspects:
                routed.deaths.review_suspects(self._fleet.statuses, self._link.liveness.stalled)
            was = routed.on
            cause = self._review(routed, was, was.replica in fit) if was else None
            if routed.deaths.are_too_many:
                last = routed.deaths.last
                message = f"{MAX_DEATHS} replicas died under this request; last, {last}."
                self.fail(routed.submit.request, ApiError(message, status=503, code="replica_lost"))
            elif was and cause:
                self._lose(routed, cause)
                moved[was.replica] += 1
        for replica, count in moved.items():
            log.warning("Replica %s has stopped serving. %d requests move on.", replica, count)
        self._tend_parked()

    def on_link_lost(self, error: Exception) -> None:
        """Give up every attempt, as any message may have been lost. That counts as no death."""
        problem = str(error) or "It does not answer."
        if not self._fleet.redis_problem:
            log.warning("Lost Redis, with %d requests to resume: %s", len(self._requests), problem)
        self._fleet.redis_problem = problem
        self.on_redis(error)
        self._see([])
        self._lose_all("redis_lost")
        self._tend_parked()

    def on_lapse(self, seconds: float) -> None:
        """Submit every request again, as the schedulers took this gateway for dead."""
        if self._fleet.redis_problem:
            return  # every attempt has been given up already
        message = "This gateway was silent for %.0f s. It sends its %d requests again."
        log.warning(message, seconds, len(self._requests))
        self._lose_all("gateway_stalled")

    def _lose_all(self, cause: Cause) -> None:
        for routed in self._requests.values():
            routed.deaths.suspects.clear()  # a new Redis has none of their subscriptions
            if routed.on:
                self._lose(routed, cause)

    def _see(self, statuses: list[ReplicaStatus]) -> None:
        self._last_serving = self._fleet.serving or self._last_serving
        self._fleet.see(statuses)
        if self._fleet.serving:
            self._outage_began = None
        elif self._last_serving:
            self._outage_began = self._outage_began or time.monotonic()
        if statuses:
            self._clock.set_stopped(
                any(s.control.paused or s.control.sleeping for s in self._fleet.members)
            )

    def _review(self, routed: RoutedRequest, was: ReplicaStatus, is_fit: bool) -> Cause | None:
        """Hold an attempt against its replica's new status. Return why it must move, if it must."""
        now = self._fleet.statuses.get(was.replica)
        fate = fate_of(was, now, self._link.liveness.stalled)
        if fate == "dead":
            routed.deaths.add(was.replica, routed.accepted)
        # With nowhere better, a replica keeps its requests, and resumes them with its next worker.
        if now and now.instance == was.instance and (is_fit or not self._fleet.serving):
            routed.on = now
            return None
        if fate == "unknown" and routed.accepted:
            routed.deaths.suspects.append(was)
        if fate == "dead":
            return "replica_died"
        return "replica_stalled" if fate == "unknown" and not was.draining else "replica_left"

    def _refused(self, routed: RoutedRequest, refusal: Refusal) -> None:
        """Try another replica after a refusal, or park the request, or fail it.

        Another may have room, and one that was not ready is soon known not to be.
        """
        assert routed.on is not None
        if refusal.reason == "queue_full":
            routed.full_replicas.add(routed.on.replica)
        elif refusal.reason == "not_ready":
            routed.not_ready_refusals += 1
        self._lose(routed, "refused")
        if refusal.reason == "not_ready" and routed.not_ready_refusals < MAX_REFUSALS:
            return
        if refusal.reason != "queue_full" or not self._place(routed):
            status = REFUSAL_STATUS[refusal.reason]
            error = ApiError(refusal.message, status=status, code=refusal.reason)
            self.fail(routed.submit.request, error)

    def _try_elsewhere(self, routed: RoutedRequest) -> bool:
        """Move a request off a replica that lacks its adapter. False if all have been tried."""
        assert routed.on is not None
        routed.lacking.add(routed.on.replica)
        if not any(map(routed.may_load_on, self._fleet.serving)):
            return False
        self._lose(routed, "refused")
        self._place(routed)
        return True

    def _hand_off(self, routed: RoutedRequest, offer: Offer) -> None:
        """Move a prefilled request to its decode replica.

        The prefill replica's attempt stays live, as an admin's abort may yet find it there.
        """
        target = [status for status in self._fleet.serving if status.replica == routed.bound_for]
        del self._live[offer.request]
        self._lose(routed, "handoff")
        routed.offered, self._live[offer.request] = (offer.replica, offer.request), routed
        if target:
            self._begin(routed, Placement(target[0]), offer)
        else:
            self._place(routed)

    # Attempts

    def _place(self, routed: RoutedRequest) -> bool:
        if placement := place(self._fleet, routed, self._through_store):
            self._begin(routed, placement)
        else:
            self._parked.setdefault(routed, time.monotonic())
        return placement is not None

    def _begin(
        self, routed: RoutedRequest, placement: Placement, offer: Offer | None = None
    ) -> None:
        self._parked.pop(routed, None)
        submit = routed.next_submit(placement.replica)
        submit.handoff, submit.offer = placement.way, offer
        if placement.decoder:
            routed.bound_for = placement.decoder.replica
            self._fleet.mine[routed.bound_for] += 1
        self._fleet.mine[placement.replica.replica] += 1
        self._live[submit.request] = routed
        self._link.send(placement.replica.replica, submit)

    def _lose(self, routed: RoutedRequest, cause: Cause) -> None:
        routed.observer.lose(cause)
        self._withdraw(routed)
        self._parked[routed] = time.monotonic()

    def _end(self, routed: RoutedRequest) -> None:
        if self._requests.pop(routed.submit.request, None):
            self._parked.pop(routed, None)
            self._withdraw(routed)
            routed.observer.close()

    def _withdraw(self, routed: RoutedRequest) -> None:
        """Abort what a replica may still have. One that was taken for dead may only be stalled."""
        held = [routed.offered] if routed.offered else []
        if routed.on:
            held.append((routed.on.replica, routed.request))
            self._fleet.mine[routed.on.replica] -= 1
        if routed.bound_for:
            self._fleet.mine[routed.bound_for] -= 1
        routed.on = routed.bound_for = routed.offered = None
        for replica, request in held:
            if self._live.pop(request, None):
                self._link.send(replica, Abort(request))

    def _tend_parked(self) -> None:
        """Place the parked requests, and fail those that have waited for too long."""
        oldest = time.monotonic() - self._failover_timeout
        for routed, since in list(self._parked.items()):
            routed.full_replicas.clear()
            # A batch would send its line again, and the death that it has seen would be forgotten.
            waits_on = routed.deaths.count and routed.submit.priority == BACKGROUND
            if (
                not (self._fleet.serving and self._place(routed))
                and since < oldest
                and not waits_on
            ):
                self.fail(routed.submit.request, self._no_replica())

    def _no_replica(self) -> ApiError:
        if self._fleet.redis_problem and self._last_serving:
            return ApiError("The server lost its Redis.", status=503, code="redis_lost")
        return ApiError("No replica is ready to serve.", status=503, code="not_ready")

    # Deadlines

    def _check_deadline_in(self, seconds: float, request: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._check_deadline, request)

    def _check_deadline(self, request: str) -> None:
        if (routed := self._requests.get(request)) is None:
            return
        if (left := routed.deadline - self._clock.now()) > 0:
            routed.timer = self._check_deadline_in(max(left, HEARTBEAT_INTERVAL), request)
        else:
            message = f"The request did not finish within {self.request_timeout:g} seconds."
            self.fail(request, ApiError(message, status=504, code="timeout"))
