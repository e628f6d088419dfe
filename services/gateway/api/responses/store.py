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
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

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
SAVE_SECONDS = 10  # for which a reply waits to be stored

# Built once, since that costs more than running them.
ADD_ROWS, ADD_PARTS = sql.insert(RESPONSES), sql.insert(FILE_PARTS)
SIZE = sql.select(sql.func.sum(FILE_PARTS.c.size)).where(FILE_PARTS.c.file == RESPONSES.c.id)
SIZED = sql.select(RESPONSES, SIZE.scalar_subquery().label("size")).limit(PAGE_ROWS)
OWN = SIZED.where(RESPONSES.c.owner == sql.bindparam("owner"))
NEWEST = OWN.order_by(RESPONSES.c.position.desc()).limit(1)
PAST_QUOTA = OWN.where(RESPONSES.c.position < sql.bindparam("start"))


@dataclass(slots=True, eq=False)
class NewResponse:
    """A response that waits to be stored."""

    owner: str
    id: str
    parts: tuple[bytes, bytes]
    size: int
    is_saved: bool = False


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
        self._unsaved = deque[NewResponse]()
        self._writing = SqlThreads("storing responses")
        self._reading = SqlThreads("reading responses", 2)
        self._erasing = SqlThreads("erasing responses")

    async def save(self, owner: str, id: str, response: bytes, items: bytes) -> bool:
        """Store a response, and tell whether that worked. Its caller gets it either way."""
        new = NewResponse(owner, id, (response, items), ROW_BYTES + len(response) + len(items))
        if new.size > self.quota:
            return False
        self._unsaved.append(new)
        try:
            async with asyncio.timeout(SAVE_SECONDS):
                await self._writing(self._save_waiting)
        except (ApiError, TimeoutError) as error:
            if not self._is_failing:
                log.warning("Responses are not stored. %s", str(error) or "The database is slow.")
        finally:
            if not new.is_saved:
                with contextlib.suppress(ValueError):
                    self._unsaved.remove(new)
        self._is_failing = not new.is_saved
        return new.is_saved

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
            owners = _forgotten_owners(connection)
            ownerless = _page(connection, SIZED.where(RESPONSES.c.owner.in_(owners)))
            expired = _page(connection, SIZED.where(RESPONSES.c.expires_at <= int(time.time())))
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

    def _save_waiting(self) -> None:
        """Store the responses that wait, in one transaction. An earlier call may have taken all."""
        taken, size = list[NewResponse](), 0
        with contextlib.suppress(IndexError):
            while size < PAGE_BYTES:
                taken.append(self._unsaved.popleft())
                size += taken[-1].size
        if not taken:
            return
        expires_at, rows, parts = int(time.time() + self._seconds), [], []
        with self._engine.begin() as connection:
            check_database_disk(connection, size)
            ends = {owner: _end_of(connection, owner) for owner in {new.owner for new in taken}}
            for new in taken:
                rows.append({"id": new.id, "owner": new.owner, "position": ends[new.owner]})
                ends[new.owner] += new.size
                parts += [
                    {"file": new.id, "number": number.value, "size": len(data), "data": data}
                    for number, data in zip(StoredPart, new.parts, strict=True)
                ]
            connection.execute(ADD_ROWS, [row | {"expires_at": expires_at} for row in rows])
            connection.execute(ADD_PARTS, parts)
            for owner, end in ends.items():
                values = {"owner": owner, "start": end - self.quota}
                while end > self.quota and (old := _page(connection, PAST_QUOTA, values)):
                    _remove(connection, old)
        for new in taken:
            new.is_saved = True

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


def _end_of(connection: sql.Connection, owner: str) -> int:
    """The position at which a key's next response starts."""
    newest = connection.execute(NEWEST, {"owner": owner}).first()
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


def _page(connection: sql.Connection, sized: sql.Select, values: Any = None) -> list[str]:
    """The ids of as many of these responses as one short transaction can remove."""
    rows = connection.execute(sized, values).all()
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
