"""One choice's way over the replicas: a series of attempts, each going on from the last's tokens.

    parked ──begin──▶ sent ──accepted──▶ running ──finish──▶ ended
       ▲               │                    │
       └─── refused ───┴── lost, or handed off

Each attempt has an id of its own, so an older one's output finds no route and is dropped.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from sluice.services.gateway.generation.output import ChoiceOutput
from sluice.services.gateway.routing.deaths import Deaths
from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver
from sluice.shared.protocol.messages import Submit
from sluice.shared.protocol.status import ReplicaStatus

Cause = Literal[
    "replica_died", "replica_stalled", "replica_left", "redis_lost", "gateway_stalled", "refused",
    "handoff",
]  # fmt: skip


@dataclass(slots=True, eq=False)
class RoutedRequest:
    generation: ChoiceOutput
    submit: Submit  # as the client asked
    deadline: float  # on the router's Clock
    timer: asyncio.TimerHandle
    watch: ChoiceObserver
    attempts: int = 0
    deaths: Deaths = field(default_factory=Deaths)
    accepted_at: int | None = None  # the control revision under which it was first accepted
    refused_by: list[str] = field(default_factory=list)  # since it was last accepted
    # The attempt that is under way.
    request: str = ""
    on: ReplicaStatus | None = None  # as last seen. None while it is parked
    accepted: bool = False
    bound_for: str | None = None  # the decode replica, while it is on a prefill replica
    offered: tuple[str, str] | None = None  # the prefill replica and the attempt that it took over

    def next_submit(self, status: ReplicaStatus) -> Submit:
        """The prompt stays apart from the output, which the seed, penalties and grammar need."""
        first, output = self.submit, self.generation.tokens
        submit = replace(first, instance=status.instance, accepted_at=self.accepted_at)
        if self.attempts:
            submit.request, submit.attempt = f"{first.request}~{self.attempts}", self.attempts
            submit.names = (*first.names, first.request)
        if output:
            submit.output = list(output)
            submit.params = replace(first.params, prompt_logprobs=None)  # they have been delivered
        submit.trace = self.watch.begin(status, len(output))
        self.attempts += 1
        self.request, self.on, self.accepted = submit.request, status, False
        return submit

    def fits(self, status: ReplicaStatus) -> bool:
        length = len(self.submit.prompt) + self.submit.params.max_tokens
        return status.capacity is not None and length <= status.capacity.max_request_tokens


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
