"""The events that a gateway sees for itself: outages of Redis, and failovers."""

import time
from collections.abc import Callable

import redis

from sluice.services.gateway.telemetry.middleware import RequestTrace
from sluice.shared.bus.sockets import OUTAGES
from sluice.shared.telemetry.events import ServerEvent

STEADY_SECONDS = 1  # that Redis serves, before an outage is over. A full one comes and goes
CAUSES = {
    "replica_died": "Replica {} died",
    "replica_stalled": "Replica {} fell silent",
    "replica_left": "Replica {} stopped serving",
    "redis_lost": "Redis was lost",
    "gateway_stalled": "A gateway stalled",
}


class Sightings:
    """Gathers what the router reports into events, which `tell_of_ended` passes on."""

    def __init__(self, tell: Callable[[ServerEvent], None], primary: Callable[[], str]) -> None:
        """`primary` gives the address of the Redis that Sentinel last named, or ""."""
        self._tell = tell
        self._primary = primary
        self._last_primary = ""  # before the outage
        self._down_at: float | None = None
        self._back_at: float | None = None
        self._told: set[str] = set()  # the problems of this outage
        # When each began, and when its requests arrived, by replica and cause.
        self._failovers: dict[tuple[str | None, str], tuple[float, set[float]]] = {}

    @property
    def is_redis_down(self) -> bool:
        return self._down_at is not None

    def see_redis(self, error: Exception | None) -> None:
        """Take note that Redis has failed this gateway, or has served it."""
        if error is None:
            if self._down_at is None:
                self._last_primary = self._primary()
            else:
                self._back_at = self._back_at or time.time()
            return
        self._back_at = None
        now, message = time.time(), f"Redis {_problem(error)}."
        if self._down_at is None:
            self._down_at, self._told = now, set()
        elif message in self._told or str(error) not in OUTAGES.values():
            return  # but an outage that turns from read-only to full needs another remedy
        self._told.add(message)
        self._tell(ServerEvent(at=now, kind="redis_down", service="redis", message=message))

    def see_failover(self, trace: RequestTrace, replica: str, cause: str) -> None:
        key = replica if cause.startswith("replica") else None, cause
        self._failovers.setdefault(key, (time.time(), set()))[1].add(trace.arrived)

    def tell_of_ended(self) -> None:
        """Tell of the failovers since the last call, and of an outage that is over."""
        failovers, self._failovers = self._failovers, {}
        for (replica, cause), (at, requests) in failovers.items():
            message = f"{CAUSES[cause].format(replica)}, and its requests were sent again."
            details = {"cause": cause, "requests": len(requests)}
            self._tell(
                ServerEvent(
                    at=at, kind="failover", replica=replica, message=message, details=details
                )
            )
        if self._down_at and self._back_at and time.time() - self._back_at >= STEADY_SECONDS:
            down, at = self._down_at, self._back_at
            self._down_at = self._back_at = None
            message = f"Redis is back, after {at - down:.1f} s."
            if self._primary() != self._last_primary:
                message += f" It has failed over to {self._primary()}."
            event = ServerEvent(at=at, kind="redis_up", service="redis", message=message)
            event.details["seconds"] = round(at - down, 3)
            self._tell(event)


def _problem(error: Exception) -> str:
    if isinstance(error, TimeoutError | redis.TimeoutError):
        return "does not answer"
    if str(error) in OUTAGES.values():  # any other message may quote a command, and so a request
        return str(error).removeprefix("It ").removesuffix(".")
    if isinstance(error, redis.BusyLoadingError):
        return "is loading its data"
    return "was lost: its connection broke, or cannot be made"
