"""Leaving by draining: after SIGTERM a replica takes no new request, and finishes what it has."""

import signal
import time

from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL

# Long enough for the gateways to hear of it, so that they do not take the exit for a death.
NOTICE_SECONDS = 6 * HEARTBEAT_INTERVAL


class Drain:
    """Whether a service has been told to stop, and the deadline for its running requests."""

    def __init__(self, drain_timeout: float) -> None:
        self._seconds = max(drain_timeout, NOTICE_SECONDS)
        self._deadline: float | None = None

    def on_sigterm(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.begin())

    def begin(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self._seconds

    @property
    def has_begun(self) -> bool:
        return self._deadline is not None

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline
