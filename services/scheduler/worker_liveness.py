"""Follows a worker's heartbeat, and counts the workers that died. A stall or a drain is none."""

import time

import redis

from sluice.shared.bus.presence import confirm_absence, is_present
from sluice.shared.bus.redis_keys import STALL_SECONDS
from sluice.shared.protocol.messages import WorkerBeat


class WorkerLiveness:
    """Tells a worker's death from a stall, by its heartbeat and its presence."""

    def __init__(self, client: redis.Redis) -> None:
        self.deaths = 0
        self._client = client
        self._last: WorkerBeat | None = None  # of the worker that is alive or stalled
        self._heard_at = 0.0

    def see(self, beat: WorkerBeat | None) -> WorkerBeat | None:
        """Return the heartbeat, unless its process has since exited."""
        live = beat if beat and is_present(self._client, beat.presence) else None
        last = beat if beat and self._last and beat.process == self._last.process else self._last
        if last and last is not live and (live or not self._is_stalled(last)):
            confirm_absence(self._client)
            self.deaths += not last.leaving
            self._last = None
        if live:
            self._last, self._heard_at = live, time.monotonic()
        return live

    def forget(self) -> None:
        """Forget the last worker: Redis has lost every subscription, so none proves anything."""
        self._last = None

    def _is_stalled(self, beat: WorkerBeat) -> bool:
        if beat.presence:
            return is_present(self._client, beat.presence)
        return time.monotonic() - self._heard_at < STALL_SECONDS
