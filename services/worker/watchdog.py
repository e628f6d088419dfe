"""Tells a hung worker from a busy one: each step, however long its prompt, is progress."""

from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL

STEP_SECONDS = {"cuda": 60.0, "cpu": 300.0}  # the default of --step-timeout
RESET_FACTOR = 10  # a Reset may load weights and capture graphs


class Watchdog:
    """A deadline for one thread's current work.

    It is counted in heartbeats, so time spent under SIGSTOP is no hang.
    """

    def __init__(self, step_seconds: float) -> None:
        self._step_beats = step_seconds / HEARTBEAT_INTERVAL
        self._beats = 0
        self._due: float | None = None  # None while the thread waits for work

    def begin(self, factor: int = 1) -> None:
        self._due = self._beats + 1 + factor * self._step_beats

    def end(self) -> None:
        self._due = None

    def is_overdue(self) -> bool:
        """Count one heartbeat, and return True if the work has passed its deadline."""
        self._beats += 1
        due = self._due
        return due is not None and self._beats > due
