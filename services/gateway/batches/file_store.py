"""Files in SQL, in parts, so that none is ever in memory whole."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import IO, Literal

import sqlalchemy as sql
from msgspec import Struct

from sluice.services.gateway.admin.database import (
    API_KEYS,
    BATCHES,
    FILE_PARTS,
    FILES,
    durably,
    reading,
)
from sluice.services.gateway.batches import ids
from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.tenants.callers import BUILT_IN

PAGE_BYTES = 2**20
PAGE_PARTS = 1000
UPLOAD_SECONDS = 3600  # after which one that has not ended counts as abandoned
UNFINISHED = ("validating", "in_progress", "cancelling")  # a batch, whose input must stay


class FileObject(Struct):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]


class FileStore:
    def __init__(self, engine: sql.Engine, quota_bytes: int) -> None:
        self._engine = engine
        self._quota = quota_bytes

    def add(
        self, owner: str, filename: str, source: IO[bytes], size: int, seconds: int | None
    ) -> FileObject:
        """A transaction a part, or SQLite's other writers would wait for the whole file."""
        id, now = ids.new_id(ids.FILE), int(time.time())
        row = {"id": id, "owner": owner, "filename": filename, "purpose": "batch", "bytes": size}
        row |= {"whole": False, "created_at": now, "expires_at": now + UPLOAD_SECONDS}
        with self._engine.begin() as connection:
            self.check_room(connection, owner, size)
            connection.execute(sql.insert(FILES), row)
        this = sql.update(FILES).where(FILES.c.id == id)
        try:
            for number, data in enumerate(iter(lambda: source.read(PAGE_BYTES), b""), 1):
                with self._engine.begin() as connection:
                    connection.execute(sql.insert(FILE_PARTS), part(id, number, data))
            with durably(self._engine) as connection:
                connection.execute(this.values(whole=True, expires_at=seconds and now + seconds))
                return _file(connection.execute(sql.select(FILES).where(FILES.c.id == id)).one())
        except Exception:
            with contextlib.suppress(sql.exc.SQLAlchemyError), self._engine.begin() as connection:
                connection.execute(this.values(whole=False, expires_at=0))
            raise

    def check_room(self, connection: sql.Connection, owner: str, size: int) -> None:
        total = sql.select(sql.func.sum(FILES.c.bytes)).where(FILES.c.owner == owner, _unexpired())
        if (used := int(connection.scalar(total) or 0)) + size > self._quota:
            raise ApiError(
                f"This key's files hold {used} bytes, and may hold {self._quota} (--file-quota). "
                "Delete some.",
                code="file_quota_exceeded",
            )

    def find(self, owner: str, id: str) -> FileObject:
        with reading(self._engine) as connection:
            return find_file(connection, owner, id, "file_id")

    def listed(
        self, owner: str, purpose: str | None, after: str | None, count: int, ascending: bool
    ) -> list[FileObject]:
        query = _visible(owner).order_by(FILES.c.id if ascending else FILES.c.id.desc())
        if purpose:
            query = query.where(FILES.c.purpose == purpose)
        if after:
            query = query.where(FILES.c.id > after if ascending else FILES.c.id < after)
        with reading(self._engine) as connection:
            return [_file(row) for row in connection.execute(query.limit(count))]

    def pages(self, id: str) -> Iterator[bytes]:
        """Holds no connection between pages, so a slow reader costs the database nothing."""
        last, parts = 0, FILE_PARTS.c
        while True:
            with reading(self._engine) as connection:
                if (end := _end_of_page(connection, id, last)) is None:
                    return
                page = sql.select(parts.data).where(parts.file == id).order_by(parts.number)
                data = b"".join(connection.scalars(page.where(parts.number.between(last + 1, end))))
            last = end
            yield data

    def delete(self, owner: str, id: str) -> None:
        """It is gone for its owner at once. `sweep` removes its bytes."""
        with durably(self._engine) as connection:
            find_file(connection, owner, id, "file_id", lock=True)
            change = sql.update(FILES).where(FILES.c.id == id)
            connection.execute(change.values(whole=False, expires_at=0))

    def sweep(self) -> bool:
        """Remove a page of a file that is deleted, expired or ownerless. Tell if there was one."""
        in_use = sql.select(BATCHES.c.input_file).where(BATCHES.c.status.in_(UNFINISHED))
        has_owner = FILES.c.owner.in_(BUILT_IN) | FILES.c.owner.in_(sql.select(API_KEYS.c.id))
        unwanted = sql.select(FILES.c.id).where(~_unexpired() | ~has_owner)
        unwanted = unwanted.where(FILES.c.id.not_in(in_use))
        with reading(self._engine) as connection:
            if (id := connection.scalar(unwanted.limit(1))) is None:
                return False
        with self._engine.begin() as connection:
            # Once the row is ours, any batch that was being made from it can be seen.
            connection.execute(sql.select(FILES.c.id).where(FILES.c.id == id).with_for_update())
            if connection.scalar(unwanted.where(FILES.c.id == id)) is None:
                return True
            if (end := _end_of_page(connection, id, 0)) is None:
                connection.execute(sql.delete(FILES).where(FILES.c.id == id))
            else:
                parts = FILE_PARTS.c
                connection.execute(
                    sql.delete(FILE_PARTS).where(parts.file == id, parts.number <= end)
                )
        return True


def find_file(
    connection: sql.Connection, owner: str, id: str, param: str, lock: bool = False
) -> FileObject:
    """Another key's file gets the same answer as one that never was."""
    query = _visible(owner).where(FILES.c.id == id)
    query = query.with_for_update() if lock else query
    if ids.is_id(id, ids.FILE) and (row := connection.execute(query).first()):
        return _file(row)
    raise ApiError(f"There is no file {id[:80]!r}.", param, status=404, code="file_not_found")


def part(file: str, number: int, data: bytes) -> dict[str, object]:
    return {"file": file, "number": number, "size": len(data), "data": data}


def _end_of_page(connection: sql.Connection, id: str, after: int) -> int | None:
    parts = FILE_PARTS.c
    query = sql.select(parts.number, parts.size).where(parts.file == id, parts.number > after)
    rows = connection.execute(query.order_by(parts.number).limit(PAGE_PARTS)).all()
    for row, total in zip(rows, itertools.accumulate(row.size for row in rows), strict=True):
        if total >= PAGE_BYTES:
            return row.number
    return rows[-1].number if rows else None


def _unexpired() -> sql.ColumnElement[bool]:
    return FILES.c.expires_at.is_(None) | (FILES.c.expires_at > int(time.time()))


def _visible(owner: str) -> sql.Select:
    return sql.select(FILES).where(FILES.c.owner == owner, FILES.c.whole, _unexpired())


def _file(row: sql.Row) -> FileObject:
    times = row.created_at, row.expires_at
    return FileObject(row.id, "file", row.bytes, *times, row.filename, row.purpose, "processed")
