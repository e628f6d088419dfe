"""Usage by key and day: summed in memory as tokens are made, and written to SQL once a second.

Each writer has rows of its own. A gateway writes its running totals there, not increments, so a
write that is repeated after a lost answer counts nothing twice.
"""

import asyncio
import contextlib
import datetime
import uuid
from collections import defaultdict
from importlib import import_module
from typing import Any

import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import asdict

from sluice.services.gateway.db.engine import read_transaction
from sluice.services.gateway.db.schema import API_KEYS, USAGE
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.http.errors import ApiError

WRITE_SECONDS = 1


class UsageCounts(Struct, frozen=True):
    """The requests and tokens that a key has used."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those
    completion_tokens: int = 0

    def __add__(self, other: "UsageCounts") -> "UsageCounts":
        return UsageCounts(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
        )


UsageKey = tuple[datetime.date, str, str]  # the day, the owner and the writer
COUNTS = UsageCounts.__struct_fields__
REPORT_COLUMNS = ("day", "key", "key_id", *COUNTS, "total_tokens")


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


class UsageBook:
    """This gateway's running totals of usage, by day and key, which it writes to SQL."""

    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine
        self._sql = SqlThreads("usage")
        self._writer = uuid.uuid4().hex
        self._totals: defaultdict[UsageKey, UsageCounts] = defaultdict(UsageCounts)
        self._unwritten: set[UsageKey] = set()
        self.changed = asyncio.Event()

    def add(self, owner: str, counts: UsageCounts) -> None:
        row = today(), owner, self._writer
        self._totals[row] += counts
        self._unwritten.add(row)
        self.changed.set()

    def unwritten(self) -> dict[UsageKey, UsageCounts]:
        return {row: self._totals[row] for row in self._unwritten}

    async def keep_written(self) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            await self.write()

    async def write(self) -> None:
        """Write the changed totals to SQL. If that fails, they are kept for the next call."""
        if not (totals := self.unwritten()):
            return
        with contextlib.suppress(ApiError):
            await self.store(totals)
            self._unwritten -= {
                row for row, counts in totals.items() if self._totals[row] is counts
            }
            yesterday = today() - datetime.timedelta(1)  # kept, for a clock that steps back
            for row in [row for row in self._totals if row[0] < yesterday]:
                if row not in self._unwritten:
                    del self._totals[row]

    async def store(self, totals: dict[UsageKey, UsageCounts]) -> None:
        """Write any writer's totals. One order for all gateways keeps them from a deadlock."""
        rows = [
            dict(zip(("day", "owner", "writer"), row, strict=True)) | asdict(totals[row])
            for row in sorted(totals)
        ]
        await self._sql(self._replace, rows)

    def _replace(self, rows: list[dict[str, Any]]) -> None:
        with self._engine.begin() as connection:
            connection.execute(_upsert(connection, adding=False), rows)


def add_usage(connection: sql.Connection, owner: str, writer: str, counts: UsageCounts) -> None:
    """Add to a batch's usage, within the transaction that saves its answers once."""
    row = {"day": today(), "owner": owner, "writer": writer} | asdict(counts)
    connection.execute(_upsert(connection, adding=True), row)


def report(
    engine: sql.Engine,
    key: str | None = None,
    since: datetime.date | None = None,
    until: datetime.date | None = None,
) -> list[dict[str, Any]]:
    """A row for each day and key, with REPORT_COLUMNS. `key` is a name or an id."""
    name = sql.func.coalesce(API_KEYS.c.name, USAGE.c.owner)
    query = (
        sql.select(USAGE.c.day, name, USAGE.c.owner, *(sql.func.sum(USAGE.c[c]) for c in COUNTS))
        .outerjoin(API_KEYS, API_KEYS.c.id == USAGE.c.owner)
        .where(USAGE.c.day.between(since or datetime.date.min, until or datetime.date.max))
        .group_by(USAGE.c.day, USAGE.c.owner, API_KEYS.c.name)
        .order_by(USAGE.c.day, name)
    )
    if key is not None:
        query = query.where((name == key) | (USAGE.c.owner == key))
    rows = []
    with read_transaction(engine) as connection:
        for day, label, owner, *sums in connection.execute(query):
            counts = UsageCounts(*map(int, sums))
            total = counts.prompt_tokens + counts.completion_tokens
            values = day.isoformat(), label, owner, *asdict(counts).values(), total
            rows.append(dict(zip(REPORT_COLUMNS, values, strict=True)))
    return rows


def _upsert(connection: sql.Connection, adding: bool) -> sql.Executable:
    insert = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(USAGE)
    pairs = {count: (insert.excluded[count], USAGE.c[count]) for count in COUNTS}
    new = {
        count: given + held if adding else sql.case((given > held, given), else_=held)
        for count, (given, held) in pairs.items()
    }
    return insert.on_conflict_do_update(index_elements=list(USAGE.primary_key), set_=new)
