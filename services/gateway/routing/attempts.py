"""One choice's way over the replicas: a series of attempts, each going on from the last's tokens.

    parked ──begin──▶ sent ──accepted──▶ running ──finish──▶ ended
       ▲               │                    │
       └─── refused ───┴── lost, or handed off

Each attempt has an id of its own, so an older one's output matches no request and is dropped.
"""

import asyncio
import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from msgspec.structs import replace

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.routing.deaths import Deaths
from sluice.shared.protocol.messages import Delta, RequestState, Submit
from sluice.shared.protocol.status import ReplicaStatus

Cause = Literal[
    "replica_died", "replica_stalled", "replica_left", "redis_lost", "gateway_stalled", "refused",
    "handoff",
]  # fmt: skip


class ChoiceSink(Protocol):
    """Where the router puts one choice's output."""

    ended: bool
    tokens: "array[int]"  # all so far, from which another attempt goes on

    def accept(self) -> None: ...
    def add(self, delta: Delta) -> None: ...
    def fail(self, error: ApiError) -> None: ...


class AttemptObserver(Protocol):
    """What the router tells of one choice's attempts, for metrics and traces."""

    def park(self) -> None:
        """No replica can take its first attempt yet."""

    def begin(self, replica: ReplicaStatus, delivered: int) -> str:
        """An attempt starts, after `delivered` tokens. Return its traceparent."""

    def see(self, delta: Delta) -> None:
        """Tokens have come."""

    def enter(self, state: RequestState) -> None:
        """The replica says what the attempt does from now on."""

    def lose(self, cause: Cause) -> None:
        """The attempt is given up."""

    def close(self) -> None:
        """The choice has ended."""


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """The router's record of one choice, and of the attempt that is under way."""

    sink: ChoiceSink
    submit: Submit  # as the client asked
    deadline: float  # on the router's PausableClock
    timer: asyncio.TimerHandle
    observer: AttemptObserver
    contents: Mapping[str, bytes] | None = None  # of its images, by digest
    attempts: int = 0
    deaths: Deaths = field(default_factory=Deaths)
    accepted_at: int | None = None  # the control revision under which it was first accepted
    arithmetic: str = ""  # of the replica that made its first token
    lacking: set[str] = field(default_factory=set)  # the replicas that lack its adapter
    # Refusals since it was last accepted.
    full_replicas: set[str] = field(default_factory=set)  # skipped until the next statuses
    not_ready_refusals: int = 0
    # The attempt that is under way.
    request: str = ""
    on: ReplicaStatus | None = None  # as last seen. None while it is parked
    accepted: bool = False
    bound_for: str | None = None  # the decode replica, while it is on a prefill replica
    offered: tuple[str, str] | None = None  # the prefill replica and the attempt that it took over

    def next_submit(self, status: ReplicaStatus) -> Submit:
        """Begin an attempt on a replica, and return its Submit.

        The prompt stays apart from the output, which the seed, penalties and grammar need.
        """
        first, output = self.submit, self.sink.tokens
        submit = replace(first, instance=status.instance, accepted_at=self.accepted_at)
        if self.attempts:
            submit.request, submit.attempt = f"{first.request}~{self.attempts}", self.attempts
            submit.names = (*first.names, first.request)
        if output:
            submit.output = list(output)
            submit.params = replace(first.params, prompt_logprobs=None)  # they have been delivered
        else:
            self.arithmetic = status.arithmetic
        submit.trace = self.observer.begin(status, len(output))
        self.attempts += 1
        self.request, self.on, self.accepted = submit.request, status, False
        return submit

    def fits(self, status: ReplicaStatus) -> bool:
        length = len(self.submit.prompt) + self.submit.params.max_tokens
        return status.capacity is not None and length <= status.capacity.max_request_tokens

    def may_load_on(self, status: ReplicaStatus) -> bool:
        """False if a replica has lacked its adapter, or takes no attachment of a kind it has."""
        if status.capacity is None or status.replica in self.lacking:
            return False
        return all(status.capacity.room_for(one.kind) for one in self.submit.attachments)


class PausableClock:
    """A clock that stands still while the server is paused or asleep."""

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
