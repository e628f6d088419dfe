"""Stored responses in SQL: each key's newest, for as long as they are kept.

A key's responses lie end to end, as in a log. Those that start more than the quota before its end
are removed, so storing one never has to add up the others.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import time
from collections.abc import AsyncIterator, Sequence
from enum import IntEnum

import sqlalchemy as sql

from sluice.services.gateway.db.disk_space import check_database_disk
from sluice.services.gateway.db.engine import durable_transaction, read_transaction
from sluice.services.gateway.db.erasing import Eraser
from sluice.services.gateway.db.schema import FILE_PARTS, RESPONSES
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.owners import has_owner
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

RESPONSE_ID = re.compile("resp_[0-9a-f]{32}")
ROW_BYTES = 512  # what a response takes besides its JSON: three rows and their indexes
SWEEP_SECONDS = 10
SWEEP_GAP_SECONDS = 0.01  # between pages, for SQLite's other writers
PAGE_ROWS, PAGE_BYTES = 200, 4 * 2**20


class StoredPart(IntEnum):
    """The two JSON documents of a stored response, by their numbers in `file_parts`."""

    OBJECT = 1
    ITEMS = 2


class ResponseStore:
    """Saves, loads and erases responses. A key finds only its own."""

    def __init__(self, engine: sql.Engine, settings: Settings) -> None:
        self.quota = int(settings.response_quota * 2**30)
        self._seconds = settings.response_retention_days * 86400
        self._engine = engine
        self._eraser = Eraser(engine)
        self._has_deleted = self._is_failing = False
        self._writing = SqlThreads("storing responses")
        self._reading = SqlThreads("reading responses", 2)
        self._erasing = SqlThreads("erasing responses")

    async def save(self, owner: str, id: str, response: bytes, items: bytes) -> bool:
        """Store a response, and tell whether that worked. Its caller gets it either way."""
        try:
            await self._writing(self._save, owner, id, response, items)
        except ApiError as error:
            if not self._is_failing:
                log.warning("Responses are not being stored. %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing

    async def load(self, owner: str, id: str, part: StoredPart, field: str) -> bytes:
        """Read one part of a response, or raise a 404 that blames `field`."""
        if not RESPONSE_ID.fullmatch(id):
            raise _not_found(id, field)
        if (found := await self._reading(self._load, owner, id, part)) is None:
            raise _not_found(id, field)
        return found

    async def delete(self, owner: str, id: str) -> None:
        if not RESPONSE_ID.fullmatch(id) or not await self._erasing(self._delete, owner, id):
            raise _not_found(id, "response_id")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            sweeping = group.create_task(self._keep_swept())
            yield
            sweeping.cancel()

    def sweep(self) -> bool:
        """Remove some expired or ownerless responses. Return True if there may be more."""
        with read_transaction(self._engine) as connection:
            ownerless = _page(connection, RESPONSES.c.owner.in_(_forgotten_owners(connection)))
            expired = _page(connection, RESPONSES.c.expires_at <= int(time.time()))
        if ownerless:
            with self._eraser.deleting() as connection:
                _remove(connection, ownerless)
            self._has_deleted = True
        elif expired:  # only overwritten: some expire all the time, and a vacuum holds up writers
            with self._engine.begin() as connection:
                _remove(connection, expired)
        elif self._has_deleted:
            self._eraser.erase()
        return bool(ownerless or expired)

    async def _keep_swept(self) -> None:
        while True:
            with contextlib.suppress(ApiError):
                while await self._erasing(self.sweep):
                    await asyncio.sleep(SWEEP_GAP_SECONDS)
            await asyncio.sleep(SWEEP_SECONDS)

    def _save(self, owner: str, id: str, response: bytes, items: bytes) -> None:
        if (size := ROW_BYTES + len(response) + len(items)) > self.quota:
            raise ApiError(f"One has {size} bytes, which is more than --response-quota.")
        own = RESPONSES.c.owner == owner
        with self._engine.begin() as connection:
            start = _end_of_newest(connection, owner)
            while old := _page(connection, own, RESPONSES.c.position < start + size - self.quota):
                _remove(connection, old)
            check_database_disk(connection, size)
            expires_at = int(time.time() + self._seconds)
            row = {"id": id, "owner": owner, "position": start, "expires_at": expires_at}
            connection.execute(sql.insert(RESPONSES), row)
            parts = [
                {"file": id, "number": number.value, "size": len(data), "data": data}
                for number, data in zip(StoredPart, (response, items), strict=True)
            ]
            connection.execute(sql.insert(FILE_PARTS), parts)

    def _load(self, owner: str, id: str, part: StoredPart) -> bytes | None:
        parts = FILE_PARTS.c
        this = parts.file == id, parts.number == part.value, _visible(owner, id).exists()
        with read_transaction(self._engine) as connection:
            return connection.scalar(sql.select(parts.data).where(*this))

    def _delete(self, owner: str, id: str) -> bool:
        with durable_transaction(self._engine) as connection:  # so that no crash brings it back
            if not connection.scalar(_visible(owner, id)):
                return False
            connection.execute(sql.update(RESPONSES).filter_by(id=id).values(expires_at=0))
        with self._eraser.deleting() as connection:
            _remove(connection, [id])
        self._has_deleted = True
        self._eraser.erase()
        return True


def _visible(owner: str, id: str) -> sql.Select:
    unexpired = RESPONSES.c.expires_at > int(time.time())
    return sql.select(RESPONSES.c.id).filter_by(id=id, owner=owner).where(unexpired)


def _sized() -> sql.Select:
    """Select each response's id and position, and the bytes of its JSON."""
    size = sql.select(sql.func.sum(FILE_PARTS.c.size)).where(FILE_PARTS.c.file == RESPONSES.c.id)
    return sql.select(RESPONSES.c.id, RESPONSES.c.position, size.scalar_subquery().label("size"))


def _end_of_newest(connection: sql.Connection, owner: str) -> int:
    own = _sized().where(RESPONSES.c.owner == owner)
    newest = connection.execute(own.order_by(RESPONSES.c.position.desc()).limit(1)).first()
    return int(newest.position + ROW_BYTES + newest.size) if newest else 0


def _forgotten_owners(connection: sql.Connection) -> list[str]:
    """The owners of responses that are keys no more. It reads one row an owner."""
    owners, owner = [], RESPONSES.c.owner
    following = sql.select(owner, has_owner(RESPONSES)).order_by(owner).limit(1)
    row = connection.execute(following).first()
    while row:
        owners += [] if row[1] else [row[0]]
        row = connection.execute(following.where(owner > row[0])).first()
    return owners


def _page(connection: sql.Connection, *conditions: sql.ColumnElement[bool]) -> list[str]:
    """The ids of as many of these responses as one short transaction can remove."""
    rows = connection.execute(_sized().where(*conditions).limit(PAGE_ROWS)).all()
    before = itertools.accumulate((row.size for row in rows), initial=0)
    return [row.id for row, total in zip(rows, before, strict=False) if total < PAGE_BYTES]


def _remove(connection: sql.Connection, ids: Sequence[str]) -> None:
    connection.execute(sql.delete(RESPONSES).where(RESPONSES.c.id.in_(ids)))
    connection.execute(sql.delete(FILE_PARTS).where(FILE_PARTS.c.file.in_(ids)))


def _not_found(id: str, field: str) -> ApiError:
    """The 404 for a response that is missing. Another key's gets the same."""
    code = (
        "previous_response_not_found" if field == "previous_response_id" else "response_not_found"
    )
    problem = f"Response with id {id[:80]!r} not found. It was not stored, or is kept no longer."
    return ApiError(problem, field, status=404, code=code)
