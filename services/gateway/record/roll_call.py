"""Turns the roster of services that run alone into events: their starts, stops and deaths."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import redis.asyncio

from sluice.services.gateway.routing.scheduler_link import LINK_ERRORS
from sluice.shared.bus import redis_keys
from sluice.shared.bus.presence import absent
from sluice.shared.telemetry.events import ServerEvent
from sluice.shared.telemetry.roster import BEAT_SECONDS, Member

# How long a member is silent and off its channel, before it counts as dead. It may only have lost
# its connection, and it needs longer after Redis has lost them all.
SILENT_SECONDS = 2.5 * BEAT_SECONDS
RETURN_SECONDS = 15
EMPTY_SECONDS = 10  # between two calls of an empty roster, as under `sluice serve`
FORGET_SECONDS = 600  # after its end, by when its successor has usually come
NO_CAUSE = "ended without a word, as after a kill or a crash. Whatever started it has its status."


@dataclass
class Known:
    """A member, as this gateway last read it."""

    member: Member
    changed_at: float  # on this gateway's clock
    has_ended: bool = False


class RollCall:
    """Follows the roster. Every gateway tells of every event, under the same id."""

    def __init__(self, client: redis.asyncio.Redis, tell: Callable[[ServerEvent], None]) -> None:
        self._redis: Any = client
        self._tell = tell
        self._known: dict[str, Known] = {}
        self._doubt_until = self._empty_until = 0.0

    @property
    def is_due(self) -> bool:
        return bool(self._known) or time.monotonic() >= self._empty_until

    def doubt(self) -> None:
        """Take nobody for dead for a while, as Redis is away or has just come back."""
        self._doubt_until = time.monotonic() + RETURN_SECONDS

    async def call(self) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            lines = await self._redis.hgetall(redis_keys.ROSTER)
            now, new = time.monotonic(), []
            self._empty_until = now + EMPTY_SECONDS
            for id, line in ((id.decode(), line) for id, line in lines.items()):
                member = msgspec.json.decode(line, type=Member)
                if id not in self._known:
                    new.append(id)
                if id in new or member != self._known[id].member:
                    self._known[id] = Known(member, now)
            channels = {known.member.presence for known in self._known.values()} - {""}
            gone = await absent(self._redis, list(channels))
            for id in new:
                self._tell_of_start(id, gone)
            for id, known in list(self._known.items()):
                if known.member.presence in gone or not known.member.presence:
                    await self._see_gone(id, known, now)

    def _tell_of_start(self, id: str, gone: set[str]) -> None:
        new = self._known[id].member
        is_successor = any(
            (old.service, old.replica) == (new.service, new.replica)
            and old.started_at < new.started_at
            and (old.presence in gone or old.seen_at < new.started_at - SILENT_SECONDS)
            for old in (known.member for known in self._known.values())
        )
        if new.service != "gateway":  # which tells of its own start and stop
            kind, what = ("restart", "started again.") if is_successor else ("start", "started.")
            self._tell(_event(f"start {id}", new.started_at, kind, new, what))

    async def _see_gone(self, id: str, known: Known, now: float) -> None:
        member, silence = known.member, now - known.changed_at
        if known.has_ended:
            if silence > FORGET_SECONDS:
                await self._redis.hdel(redis_keys.ROSTER, id)
                del self._known[id]
            return
        patience = SILENT_SECONDS if member.presence else redis_keys.STALL_SECONDS
        words = await self._redis.get(redis_keys.last_words(id))
        if words is None and (silence < patience or now < self._doubt_until):
            return
        known.has_ended = True
        if words != b"":
            what = f"failed. {words.decode()}" if words else NO_CAUSE
            self._tell(_event(f"death {id}", member.seen_at, "death", member, what))
        elif member.service != "gateway":
            self._tell(_event(f"stop {id}", member.seen_at, "stop", member, "stopped in order."))


def _event(id: str, at: float, kind: str, member: Member, what: str) -> ServerEvent:
    return ServerEvent(
        id=id,
        at=at,
        kind=kind,
        service=member.service,
        replica=member.replica,
        pid=member.pid,
        message=f"The {member.service} (pid {member.pid} on {member.host}) {what}",
    )
