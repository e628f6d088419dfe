"""Tells a process that has died from one that is only stalled, though neither has a heartbeat."""

import time
from collections.abc import Mapping
from typing import Any, Protocol

from sluice.shared.bus.presence import absent, confirm_absence_async
from sluice.shared.bus.redis_keys import STALL_SECONDS


class Heartbeat(Protocol):
    """The fields of a status that name its process and its presence channel."""

    @property
    def process(self) -> str: ...
    @property
    def presence(self) -> str: ...


class Liveness:
    """Tracks which silent processes are only stalled: those still on their presence channel.

    One that may not subscribe is stalled until it has a successor, or for STALL_SECONDS.
    """

    def __init__(self) -> None:
        self.stalled: set[str] = set()  # process ids
        self._known: dict[str, tuple[str, str, float]] = {}  # name, channel, and when last heard

    async def find_alive(self, client: Any, beats: Mapping[str, Heartbeat]) -> set[str]:
        """Take all heartbeats, by name. Return the names whose process has not since exited."""
        now, beating = time.monotonic(), {beat.process for beat in beats.values()}
        known = self._known | {
            beat.process: (name, beat.presence, now) for name, beat in beats.items() if beat.process
        }
        channels = {channel for _, channel, _ in known.values()}
        channels |= {beat.presence for beat in beats.values()}
        gone = await absent(client, list(channels - {""}))
        if gone:
            await confirm_absence_async(client)
        self.stalled = {
            process
            for process, (name, channel, heard) in known.items()
            if process not in beating
            and channel not in gone
            and (channel or (name not in beats and now - heard < STALL_SECONDS))
        }
        self._known = {p: entry for p, entry in known.items() if p in beating or p in self.stalled}
        return {name for name, beat in beats.items() if beat.presence not in gone}
