"""The parts of a server: each a child process that is started again when it ends or hangs."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sluice.services.cli.serve.children import Child
from sluice.shared.errors import SluiceError

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
BACKOFF_SECONDS = (0, 0.25, 1, 4)  # after each failure in a row. One more is a crash loop
STEADY_SECONDS = 10  # a part that was up for this long has put its failures behind it


@dataclass(eq=False)
class SupervisedProcess:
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

    def start(self) -> None:
        self.child, self.after, self.silent_ticks = self.launch(), None, 0
        self.up_since = math.inf if self.heartbeat else time.monotonic()
        if self.cores:  # before it has threads, which inherit this
            os.sched_setaffinity(self.child.process.pid, self.cores)


class SupervisedProcesses:
    """Call `tend` on the main thread, at each tick and when a child ends."""

    def __init__(
        self,
        parts: list[SupervisedProcess],
        redis_url: str,
        silence_seconds: float,
        decoders: set[str],
    ) -> None:
        """The server goes on while one of the replicas in `decoders` is left."""
        self.parts = parts
        self._decoders = decoders
        self._silence_seconds = silence_seconds
        self._redis_url = redis_url
        self._redis: redis.Redis | None = None
        self._next_look = 0.0

    def start(self) -> None:
        for part in self.parts:
            if part.child is None and part.after is None:
                part.start()

    def tend(self, has_served: Callable[[], bool]) -> None:
        for part in list(self.parts):  # Redis is first, and its end explains any other
            if part in self.parts and (child := part.child) and not child.running:
                code, why = child.process.returncode, child.why_it_ended()
                # At the start, an error is in the command, and a kill is for lack of memory.
                if (code > 0 or part.name == "worker") and not has_served():
                    raise SluiceError(why)
                self._bury(part, why, failed=code != 0 or not part.heartbeat)
        now = time.monotonic()
        for part in list(self.parts):
            is_due = part.child is None and part.due <= now and part in self.parts
            if is_due and self._may_start(part):
                try:
                    part.start()
                except (SluiceError, OSError) as error:
                    self._bury(part, str(error), failed=True)
        if now >= self._next_look:
            self._next_look = now + TICK_SECONDS
            self._listen()

    def _bury(self, part: SupervisedProcess, why: str, failed: bool) -> None:
        now = time.monotonic()
        if now - part.up_since >= part.steady_seconds:
            part.failures = 0
        part.child, part.up_since = None, math.inf
        part.failures += failed
        if part.failures > len(BACKOFF_SECONDS):
            self._give_up(part, why)
            return
        delay = BACKOFF_SECONDS[part.failures - 1] if failed else 0
        part.due = now + delay
        log.warning("%s Starting it again%s.", why, f" in {delay:g} s" if delay else "")

    def _give_up(self, part: SupervisedProcess, why: str) -> None:
        whose = f" of replica {part.replica}" if part.replica else ""
        problem = (
            f"The {part.name}{whose} is in a crash loop: it ended {part.failures} times in a row, "
            f"within {part.steady_seconds:g} s of being up or before. The last time: {why}"
        )
        if part.optional:
            log.error("%s Going on without it.", problem)
            return self.parts.remove(part)
        self._decoders.discard(part.replica or "")
        if part.replica is None or not self._decoders:
            raise SluiceError(problem)
        log.error("%s Going on without that replica.", problem)
        for other in self.parts:
            if other.replica == part.replica and other.child:
                other.child.process.kill()
                other.child.process.wait()
        self.parts = [other for other in self.parts if other.replica != part.replica]

    def _may_start(self, part: SupervisedProcess) -> bool:
        """Starting without Redis would be a failure that is not the part's own."""
        if part.after in self.parts and part.after and part.after.up_since == math.inf:
            return False
        return not part.needs_redis or bool(self._ask(redis.Redis.ping))

    def _listen(self) -> None:
        """Kill what has been up and has fallen silent. Only ticks on which Redis answers count."""
        for part in self.parts:
            if part.child is None or part.heartbeat is None:
                continue
            if (beats := self._ask(part.heartbeat)) is None:
                return
            if beats:
                part.up_since, part.silent_ticks = min(part.up_since, time.monotonic()), 0
            elif part.up_since < math.inf:
                part.silent_ticks += 1
            if part.silent_ticks * TICK_SECONDS > self._silence_seconds:
                part.child.end(f"had no heartbeat for {self._silence_seconds:g} s, and was killed")

    def _ask(self, question: Callable[[redis.Redis], object]) -> bool | None:
        """None if Redis does not answer."""
        try:
            self._redis = self._redis or redis.Redis.from_url(
                self._redis_url, socket_timeout=1, retry=Retry(NoBackoff(), 0)
            )
            return bool(question(self._redis))
        except (redis.RedisError, ValueError):
            return None
