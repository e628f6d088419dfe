"""Restarts a server's child processes when they end or hang, with backoff."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import redis

from sluice.services.cli.serve.children import Child
from sluice.shared.bus.connection import check_writable, open_client
from sluice.shared.errors import SluiceError
from sluice.shared.telemetry.events import ServerEvent

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
BACKOFF_SECONDS = (0, 0.25, 1, 4)  # after each failure in a row. One more is a crash loop
STEADY_SECONDS = 10  # a process that was up for this long has put its failures behind it


@dataclass(eq=False)
class SupervisedProcess:
    """One service's child process, with how to start it and its restart state."""

    name: str
    launch: Callable[[], Child]
    replica: str | None = None  # None: the server cannot do without it
    heartbeat: Callable[[redis.Redis], object] | None = None  # None: it is up while it runs
    after: Self | None = None  # it first starts when that one is up
    cores: set[int] | None = None
    needs_redis: bool = True
    optional: bool = False  # a later stage: after its crash loop, text is still served
    steady_seconds: float = STEADY_SECONDS
    child: Child | None = None
    due: float = 0.0  # when it is to start, while it has no child
    up_since: float = math.inf
    silent_ticks: int = 0
    failures: int = 0
    has_ended: bool = False  # ever, so that its next start is a restart

    def start(self) -> None:
        self.child, self.after, self.silent_ticks = self.launch(), None, 0
        self.up_since = math.inf if self.heartbeat else time.monotonic()
        if self.cores:  # before it has threads, which inherit this
            os.sched_setaffinity(self.child.process.pid, self.cores)

    def event(self, kind: str, message: str, **details: object) -> ServerEvent:
        return ServerEvent(
            kind=kind,
            service=self.name.lower().removesuffix(" server"),
            replica=self.replica,
            pid=self.child.process.pid if self.child else None,
            message=message,
            details=details,
        )


class SupervisedProcesses:
    """Keeps a server's processes up. Call `poll` on the main thread, at each tick or exit."""

    def __init__(
        self,
        processes: list[SupervisedProcess],
        redis_url: str,
        silence_seconds: float,
        decoders: set[str],
        tell: Callable[[ServerEvent], None] = lambda _: None,
    ) -> None:
        """The server goes on while one of the replicas in `decoders` is left.

        `tell` gets each end and each restart.
        """
        self._tell = tell
        self.processes = processes
        self._decoders = decoders
        self._silence_seconds = silence_seconds
        self._redis_url = redis_url
        self._redis: redis.Redis | None = None
        self._next_look = 0.0

    def start(self) -> None:
        for supervised in self.processes:
            if supervised.child is None and supervised.after is None:
                supervised.start()

    def poll(self, has_served: Callable[[], bool]) -> None:
        for supervised in list(self.processes):  # Redis is first, and its end explains any other
            if supervised in self.processes and (child := supervised.child) and not child.running:
                code, why = child.process.returncode, child.why_it_ended()
                # At the start, an error is in the command, and a kill is for lack of memory.
                if (code > 0 or supervised.name == "worker") and not has_served():
                    raise SluiceError(why)
                if code or supervised.name != "gateway":  # which tells of its own stop
                    self._tell(supervised.event("death" if code else "stop", why, **_ending(code)))
                self._schedule_restart(
                    supervised, why, failed=code != 0 or not supervised.heartbeat
                )
        now = time.monotonic()
        for supervised in list(self.processes):
            is_due = (
                supervised.child is None and supervised.due <= now and supervised in self.processes
            )
            if is_due and self._may_start(supervised):
                try:
                    supervised.start()
                    if supervised.has_ended:
                        message = f"The {supervised.name} was started again."
                        self._tell(supervised.event("restart", message))
                except (SluiceError, OSError) as error:
                    self._tell(supervised.event("death", str(error)))
                    self._schedule_restart(supervised, str(error), failed=True)
        if now >= self._next_look:
            self._next_look = now + TICK_SECONDS
            self._check_heartbeats()

    def _schedule_restart(self, supervised: SupervisedProcess, why: str, failed: bool) -> None:
        now = time.monotonic()
        if now - supervised.up_since >= supervised.steady_seconds:
            supervised.failures = 0
        supervised.child, supervised.up_since, supervised.has_ended = None, math.inf, True
        supervised.failures += failed
        if supervised.failures > len(BACKOFF_SECONDS):
            self._give_up(supervised, why)
            return
        delay = BACKOFF_SECONDS[supervised.failures - 1] if failed else 0
        supervised.due = now + delay
        log.warning("%s Starting it again%s.", why, f" in {delay:g} s" if delay else "")

    def _give_up(self, supervised: SupervisedProcess, why: str) -> None:
        whose = f" of replica {supervised.replica}" if supervised.replica else ""
        problem = (
            f"The {supervised.name}{whose} is in a crash loop: it ended {supervised.failures} "
            f"times in a row, within {supervised.steady_seconds:g} s of being up or before. "
            f"The last time: {why}"
        )
        self._tell(supervised.event("crash_loop", problem))
        if supervised.optional:
            log.error("%s Going on without it.", problem)
            return self.processes.remove(supervised)
        self._decoders.discard(supervised.replica or "")
        if supervised.replica is None or not self._decoders:
            raise SluiceError(problem)
        log.error("%s Going on without that replica.", problem)
        for other in self.processes:
            if other.replica == supervised.replica and other.child:
                other.child.process.kill()
                other.child.process.wait()
        self.processes = [other for other in self.processes if other.replica != supervised.replica]

    def _may_start(self, supervised: SupervisedProcess) -> bool:
        """True if Redis and the process that goes before this one are up."""
        if (
            supervised.after in self.processes
            and supervised.after
            and supervised.after.up_since == math.inf
        ):
            return False
        return not supervised.needs_redis or bool(self._ask(redis.Redis.ping))

    def _check_heartbeats(self) -> None:
        """Kill processes whose heartbeat has stopped. Only ticks on which Redis answers count."""
        for supervised in self.processes:
            if supervised.child is None or supervised.heartbeat is None:
                continue
            if (beats := self._ask(supervised.heartbeat)) is None:
                return
            if beats:
                supervised.up_since, supervised.silent_ticks = (
                    min(supervised.up_since, time.monotonic()),
                    0,
                )
            elif supervised.up_since < math.inf:
                supervised.silent_ticks += 1
            if supervised.silent_ticks * TICK_SECONDS > self._silence_seconds:
                supervised.child.end(
                    f"had no heartbeat for {self._silence_seconds:g} s, and was killed"
                )

    def _ask(self, question: Callable[[redis.Redis], object]) -> bool | None:
        """Run a yes-or-no query on Redis. Return None if Redis could take no heartbeat."""
        try:
            self._redis = self._redis or open_client(self._redis_url, timeout=1)
            check_writable(self._redis)
            return bool(question(self._redis))
        except (redis.RedisError, ValueError):
            return None


def _ending(code: int) -> dict[str, object]:
    """How a process ended, from its return code."""
    if code >= 0:
        return {"exit_status": code}
    return {"signal": next((one.name for one in signal.Signals if one == -code), str(-code))}
