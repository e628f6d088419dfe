"""A gateway's part in the record: it gathers in memory, writes to SQL in a thread, and searches.

No request waits for any of this. While the database is down, the newest of each kind is kept.
"""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import chain

import redis.asyncio
import sqlalchemy as sql
from msgspec.structs import replace

from sluice.services.gateway.db.engine import read_transaction
from sluice.services.gateway.db.schema import API_KEYS
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.record.entries import RequestEntry, RequestFilter, entry_of
from sluice.services.gateway.record.events import record_transaction, write_events
from sluice.services.gateway.record.history import (
    KEPT_POINTS,
    POINT_SECONDS,
    Point,
    PointMaker,
    write_points,
)
from sluice.services.gateway.record.pages import (
    Shelves,
    UnwrittenEntries,
    forget_written,
    search_pages,
    write_pages,
)
from sluice.services.gateway.record.peers import Peers
from sluice.services.gateway.record.report import RequestReport, report_of
from sluice.services.gateway.record.roll_call import RollCall
from sluice.services.gateway.record.sightings import Sightings
from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.scheduler_link import SchedulerLink
from sluice.services.gateway.telemetry.choice_observer import TokenMeter
from sluice.services.gateway.telemetry.counters import FLUSH_INTERVAL, sleep_until_next
from sluice.services.gateway.telemetry.middleware import RequestRecorder
from sluice.shared.telemetry.events import ServerEvent

log = logging.getLogger(__name__)

WATCH_SECONDS = 1
LAST_WRITE_SECONDS = 2
MAX_UNWRITTEN_EVENTS = 1000


class Record:
    """Keeps this gateway's requests, the events that it sees and the plots, and finds requests."""

    def __init__(
        self,
        engine: sql.Engine,
        client: redis.asyncio.Redis,
        link: SchedulerLink,
        fleet: Fleet,
        drain: GatewayDrain,
        meter: TokenMeter,
        recorder: RequestRecorder,
    ) -> None:
        self.engine = engine
        self.read = SqlThreads("reading the record", 2)
        self._write = SqlThreads("the record")
        self._client = client
        self._gateway = link.gateway
        self._fleet = fleet
        self._drain = drain
        self._running = recorder.open
        self._entries = entries = UnwrittenEntries()
        self._events: deque[ServerEvent] = deque(maxlen=MAX_UNWRITTEN_EVENTS)
        self._points: deque[Point] = deque(maxlen=KEPT_POINTS)
        self._write_wanted = asyncio.Event()
        self._peers = Peers(client, link.gateway, self._search_memory)
        self._point_maker = PointMaker(fleet, meter.counters)
        self._roll_call = RollCall(client, self._tell)
        self.sightings = Sightings(self._tell, lambda: link.primary)
        self._closing = False
        recorder.on_end = lambda trace: entries.add(entry_of(trace, has_ended=True))
        meter.on_failover = self.sightings.see_failover

    @property
    def state(self) -> str:
        """In a word, whether this gateway serves, or why not."""
        if self._drain.has_begun:
            return "shutting_down"
        if self._fleet.redis_problem:
            return "redis_down"
        if not (serving := self._fleet.serving):
            return "no_replica"
        if all(status.control.sleeping for status in serving):
            return "asleep"
        return "paused" if any(status.control.paused for status in serving) else "serving"

    # Searching

    async def requests(self, wanted: RequestFilter, key: str | None) -> list[RequestReport]:
        """The newest requests that match, of all gateways. `key` is a name or an id."""
        names = await self.read(self._key_names)
        if key is not None:
            wanted = replace(wanted, key_id=next((i for i in names if names[i] == key), key))
        # Memory first: an entry leaves it only once SQL has it.
        found = await self._peers.ask(wanted) if not self._fleet.redis_problem else []
        found += self._search_memory(wanted)
        if not wanted.running:
            found += await self.read(search_pages, self.engine, wanted)
        return await asyncio.to_thread(lambda: [report_of(e, names) for e in wanted.newest(found)])

    def _key_names(self) -> dict[str, str]:
        with read_transaction(self.engine) as connection:
            rows = connection.execute(sql.select(API_KEYS.c.id, API_KEYS.c.name))
            return {row.id: row.name for row in rows}

    def _search_memory(self, wanted: RequestFilter) -> list[RequestEntry]:
        running = (entry_of(trace, has_ended=False) for trace in self._running.values())
        return wanted.newest(running if wanted.running else chain(running, self._entries))

    # Gathering and writing

    @contextlib.asynccontextmanager
    async def running(self, run_id: str | None) -> AsyncIterator[None]:
        """Run the loops. The gateways of one `run_id` start together, and tell of that once."""
        if run_id:
            self._tell(
                ServerEvent(id=f"start {run_id}", kind="start", message="The server started.")
            )
        else:
            self._tell_of_self("start", "started.")
        steps = self._add_point, self._watch, self._write_when_wanted, self._peers.answer_one
        tasks = [asyncio.create_task(self._repeat(step)) for step in steps]
        try:
            yield
            self._tell_of_self("stop", "was told to stop, and did.")
        finally:
            self._closing = True  # redis-py can swallow a cancellation
            for task in tasks:
                task.cancel()
            self.sightings.tell_of_ended()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._write_all(), LAST_WRITE_SECONDS)
            await self._client.aclose()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while not self._closing:
            try:
                await step()
            except Exception:  # the record is never worth a gateway
                log.exception("The record has missed something.")
                await asyncio.sleep(POINT_SECONDS)

    def _tell(self, event: ServerEvent) -> None:
        self._events.append(event)
        self._write_wanted.set()

    def _tell_of_self(self, kind: str, what: str) -> None:
        id, pid = f"{kind} {self._gateway}", os.getpid()
        message = f"The gateway (pid {pid} on {socket.gethostname()}) {what}"
        self._tell(ServerEvent(id=id, kind=kind, service="gateway", pid=pid, message=message))

    async def _add_point(self) -> None:
        await sleep_until_next(POINT_SECONDS, offset=FLUSH_INTERVAL / 2)  # between two flushes
        at = int(time.time() // POINT_SECONDS) * POINT_SECONDS
        point = await self._point_maker.make(at, self.state)
        if point.output_tokens_per_second is None or self._drain.has_begun:
            await asyncio.sleep(POINT_SECONDS / 4)  # another gateway may have a better one
        self._points.append(point)
        self._write_wanted.set()

    async def _watch(self) -> None:
        await asyncio.sleep(WATCH_SECONDS)
        if self.sightings.is_redis_down:
            self._roll_call.doubt()
        self.sightings.tell_of_ended()
        if self._roll_call.is_due and not self._fleet.redis_problem:
            await self._roll_call.call()

    async def _write_when_wanted(self) -> None:
        await self._write_wanted.wait()
        self._write_wanted.clear()
        await self._write_all()

    async def _write_all(self) -> None:
        """Write all that has gathered. If the database fails, it is kept for the next call."""
        events, points, shelves = list(self._events), list(self._points), self._entries.copy()
        with contextlib.suppress(ApiError):
            if events:
                await self._write(write_events, self.engine, self._gateway, events)
                forget_written(self._events, events)
            if points or shelves:
                await self._write(self._store, points, shelves)
                if points:
                    forget_written(self._points, points)
                self._entries.forget(shelves)

    def _store(self, points: list[Point], shelves: Shelves) -> None:
        with record_transaction(self.engine) as connection:
            if shelves:
                write_pages(connection, shelves)
            if points:
                write_points(connection, points)
