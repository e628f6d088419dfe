"""The routes that read the record: requests, events, usage, the plots and the server's state."""

import asyncio
import datetime
import time
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.routes import PRINTABLE
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute, json_reply, query
from sluice.services.gateway.record.entries import RequestFilter
from sluice.services.gateway.record.events import read_events
from sluice.services.gateway.record.history import Point, read_points
from sluice.services.gateway.record.record import Record
from sluice.services.gateway.record.report import RequestReport
from sluice.services.gateway.tenants.usage import report
from sluice.shared.settings import split_list
from sluice.shared.telemetry.events import ServerEvent

T = TypeVar("T")
Name = Annotated[str, Meta(min_length=1, max_length=1024)]
KeyName = Annotated[str, Meta(min_length=1, max_length=1024, pattern=PRINTABLE)]
Limit = Annotated[int, Meta(ge=1, le=1000)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
KINDS = (
    "death", "restart", "start", "stop", "crash_loop", "failover", "redis_down", "redis_up",
    "operation",
)  # fmt: skip

SLOW_WORDS = {"true": 1.0, "false": 0.0}  # in seconds
LONG_POLL_SECONDS = 20
LOOK_SECONDS = 0.05  # a gateway with no requests is gone 0.1 s after its signal


class Listing(Struct, Generic[T]):
    """Rows of the record, newest first."""

    data: list[T]


class UsageRow(Struct):
    """What one key used on one day, in UTC."""

    day: str
    key: str
    key_id: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    total_tokens: int


class ServerState(Struct):
    """Whether the server serves, or why not."""

    at: float
    state: str


class RecordRoutes:
    """The handlers of the routes that read the record."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("GET", "/admin/requests", self.requests, reply=Listing[RequestReport]),
            HttpRoute("GET", "/admin/events", self.events, reply=Listing[ServerEvent]),
            HttpRoute("GET", "/admin/usage", self.usage, reply=Listing[UsageRow]),
            HttpRoute("GET", "/admin/history", self.history, reply=Listing[Point]),
            HttpRoute("GET", "/admin/state", self.state, reply=Listing[ServerState]),
        ]

    async def requests(self, request: Request) -> Response:
        """Recent requests, by `id`, `request_id`, `key`, `slow`, `failed`, `running`, `before`."""
        _only(request, "id", "request_id", "key", "slow", "failed", "running", "before", "limit")
        seconds = SLOW_WORDS.get(request.query_params.get("slow", "false").lower())
        wanted = RequestFilter(
            id=query(request, "id", Name, None),
            name=query(request, "request_id", Name, None),
            seconds=query(request, "slow", Seconds, 0.0) if seconds is None else seconds,
            failed=query(request, "failed", bool, None),
            running=query(request, "running", bool, None),
            before=query(request, "before", Seconds, None),
            limit=query(request, "limit", Limit, 100),
        )
        key = query(request, "key", KeyName, None)
        return json_reply(Listing(await self._record.requests(wanted, key)))

    async def events(self, request: Request) -> Response:
        """Deaths, restarts, failovers, outages and admin operations, by `kind` and `before`."""
        _only(request, "kind", "before", "limit")
        record, kinds = self._record, split_list(",".join(request.query_params.getlist("kind")))
        for kind in set(kinds) - set(KINDS):
            raise ApiError(f"There is no kind {kind!r}. Use {', '.join(KINDS)}.", "kind")
        before, limit = query(request, "before", Seconds, None), query(request, "limit", Limit, 100)
        return json_reply(
            Listing(await record.read(read_events, record.engine, kinds, before, limit))
        )

    async def usage(self, request: Request) -> Response:
        """Usage by day and key, for one `key` or all, from `since` to `until`."""
        _only(request, "key", "since", "until")
        record, key = self._record, query(request, "key", KeyName, None)
        days = [query(request, name, datetime.date, None) for name in ("since", "until")]
        rows = msgspec.convert(await record.read(report, record.engine, key, *days), list[UsageRow])
        return json_reply(Listing(sorted(rows, key=lambda row: row.day, reverse=True)))

    async def history(self, request: Request) -> Response:
        """The last hour of the console's plots, or the points after `since`."""
        _only(request, "since")
        record, since = self._record, query(request, "since", Seconds, 0.0)
        return json_reply(Listing(await record.read(read_points, record.engine, since)))

    async def state(self, request: Request) -> Response:
        """Whether the server serves. If that is still as `seen`, wait a while for a change."""
        _only(request, "seen")
        seen, deadline = query(request, "seen", str, None), time.monotonic() + LONG_POLL_SECONDS
        while self._record.state == seen != "shutting_down" and time.monotonic() < deadline:
            await asyncio.sleep(LOOK_SECONDS)
        return json_reply(Listing([ServerState(time.time(), self._record.state)]))


def _only(request: Request, *names: str) -> None:
    """Refuse any other parameter, as a misspelt filter would list everything."""
    for name in request.query_params.keys() - set(names):
        raise ApiError(f"There is no parameter {name!r}. Use {', '.join(names)}.", name)
