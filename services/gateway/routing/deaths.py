"""Counts the processes that died under one request. A stall, a drain or a lost Redis is no death.

A request moves on as soon as its replica falls silent, when it may not yet be known why. That
replica is then a suspect, until it serves again or its process turns out to be gone.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from sluice.shared.protocol.status import ReplicaStatus

MAX_DEATHS = 2  # a request that has seen this many may be their cause
# A replica that dies with a request not yet accepted was most often dead before it was sent.
UNACCEPTED_WEIGHT = 0.5

Fate = Literal["alive", "unknown", "dead"]


def fate_of(was: ReplicaStatus, now: ReplicaStatus | None, stalled: Collection[str]) -> Fate:
    """What became of a replica's scheduler and worker between two of its statuses."""
    # A scheduler that stalled or lost Redis starts a new instance in the same process.
    if now and (now.instance == was.instance or now.process == was.process != ""):
        return "dead" if now.deaths > was.deaths else "alive" if now.ready else "unknown"
    if was.draining:
        return "alive"
    return "unknown" if was.process in stalled else "dead"


@dataclass(slots=True)
class Deaths:
    """The replicas that have died under one request, and those that may have."""

    count: float = 0
    last: str = ""  # the replica
    suspects: list[ReplicaStatus] = field(default_factory=list)  # as each was last seen

    @property
    def are_too_many(self) -> bool:
        return self.count >= MAX_DEATHS

    def add(self, replica: str, accepted: bool = True) -> None:
        self.count += 1 if accepted else UNACCEPTED_WEIGHT
        self.last = replica

    def review_suspects(self, now: Mapping[str, ReplicaStatus], stalled: Collection[str]) -> None:
        suspects, self.suspects = self.suspects, []
        for was in suspects:
            fate = fate_of(was, now.get(was.replica), stalled)
            if fate == "dead":
                self.add(was.replica)
            elif fate == "unknown":
                self.suspects.append(was)
