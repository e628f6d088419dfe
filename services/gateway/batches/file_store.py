"""Files in SQL, in parts, so that none is ever in memory whole."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import IO, Literal

import sqlalchemy as sql
from msgspec import Struct

from sluice.services.gateway.batches import ids
from sluice.services.gateway.db.disk_space import check_database_disk
from sluice.services.gateway.db.engine import durable_transaction, read_transaction
from sluice.services.gateway.db.erasing import Eraser
from sluice.services.gateway.db.schema import BATCHES, FILE_PARTS, FILES
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.owners import has_owner

PAGE_BYTES = 2**20
PAGE_PARTS = 1000
SLICE_BYTES = 4 * 2**20  # of one long answer
MAX_FILES = 100_000  # of one key
QUOTA_GRACE_BYTES = 2**30  # by which the answers of running batches may pass the quota
UPLOAD_SECONDS = 3600  # after which one that has not ended counts as abandoned
UNFINISHED = ("validating", "in_progress", "cancelling")  # a batch, whose input must stay


class FileObject(Struct):
    """A file, as OpenAI's API shows it."""

    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]


class FileStore:
    """Stores, reads and erases the files of /v1/files, within each key's quota."""

    def __init__(self, engine: sql.Engine, quota_bytes: int) -> None:
        self._engine = engine
        self._quota = quota_bytes
        self._eraser = Eraser(engine)

    def add(
        self, owner: str, filename: str, source: IO[bytes], size: int, seconds: int | None
    ) -> FileObject:
        """Store an upload, in a transaction a part so that SQLite's other writers get turns."""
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
                    check_database_disk(connection, len(data))  # other uploads take room too
                    connection.execute(sql.insert(FILE_PARTS), part(id, number, data))
            with durable_transaction(self._engine) as connection:
                connection.execute(this.values(whole=True, expires_at=seconds and now + seconds))
                return _file(connection.execute(sql.select(FILES).where(FILES.c.id == id)).one())
        except Exception:
            with contextlib.suppress(sql.exc.SQLAlchemyError), self._engine.begin() as connection:
                connection.execute(this.values(whole=False, expires_at=0))
            raise

    def check_room(self, connection: sql.Connection, owner: str, size: int) -> None:
        """Raise unless a key may store another file, of this size."""
        count, used = _stored_by(connection, owner)
        if count >= MAX_FILES:
            problem = f"This key has {count} files, and may have {MAX_FILES}. Delete some."
            raise ApiError(problem, code="too_many_files")
        if used + size > self._quota:
            raise self._over_quota(used)
        check_database_disk(connection, size)

    def check_room_for_answers(self, connection: sql.Connection, owner: str, size: int) -> None:
        if (used := _stored_by(connection, owner)[1]) + size > self._quota + QUOTA_GRACE_BYTES:
            raise self._over_quota(used)
        check_database_disk(connection, size, for_answers=True)

    def _over_quota(self, used: int) -> ApiError:
        return ApiError(
            f"This key's files hold {used} bytes, and may hold {self._quota} (--file-quota). "
            "Delete some.",
            code="file_quota_exceeded",
        )

    def find(self, owner: str, id: str) -> FileObject:
        with read_transaction(self._engine) as connection:
            return find_file(connection, owner, id, "file_id")

    def listed(
        self, owner: str, purpose: str | None, after: str | None, count: int, ascending: bool
    ) -> list[FileObject]:
        query = _visible(owner).order_by(FILES.c.id if ascending else FILES.c.id.desc())
        if purpose:
            query = query.where(FILES.c.purpose == purpose)
        if after:
            query = query.where(FILES.c.id > after if ascending else FILES.c.id < after)
        with read_transaction(self._engine) as connection:
            return [_file(row) for row in connection.execute(query.limit(count))]

    def pages(self, id: str) -> Iterator[bytes]:
        """Yield a file's bytes. No connection is held between pages, so a reader may be slow."""
        last, parts = 0, FILE_PARTS.c
        while True:
            with read_transaction(self._engine) as connection:
                if (end := _end_of_page(connection, id, last)) is None:
                    return
                page = sql.select(_slice(0), parts.size).where(parts.file == id)
                page = page.where(parts.number.between(last + 1, end)).order_by(parts.number)
                rows = connection.execute(page).all()
            last, size, data = end, rows[-1].size if rows else 0, b"".join(row[0] for row in rows)
            del rows
            yield data
            for start in range(SLICE_BYTES, size, SLICE_BYTES):  # only a page's last part is long
                with read_transaction(self._engine) as connection:
                    this = parts.file == id, parts.number == last
                    data = connection.scalar(sql.select(_slice(start)).where(*this)) or b""
                yield data

    def delete(self, owner: str, id: str) -> None:
        """Hide a file from its owner at once. `sweep` removes its bytes."""
        with durable_transaction(self._engine) as connection:
            find_file(connection, owner, id, "file_id", lock=True)
            change = sql.update(FILES).where(FILES.c.id == id)
            connection.execute(change.values(whole=False, expires_at=0))

    def sweep(self, only: str | None = None) -> bool:
        """Erase a page of a deleted, expired or ownerless file. Return True if there is more to do.

        With `only`, look at that file alone.
        """
        unwanted = sql.select(FILES.c.id).where(~_unexpired() | ~has_owner(FILES), ~_in_use())
        unwanted = unwanted.where(FILES.c.id == only) if only else unwanted
        with read_transaction(self._engine) as connection:
            id = connection.scalar(unwanted.limit(1))
        if id is None:
            self._eraser.erase()
            return not only and self._eraser.rewrite_some()  # too long for a reply to wait for
        with self._eraser.deleting() as connection:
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

    def sweep_batches(self) -> None:
        """Erase the ended batches of forgotten keys, with their metadata and errors."""
        unwanted = ~has_owner(BATCHES), BATCHES.c.status.not_in(UNFINISHED)
        some = sql.select(BATCHES.c.id).where(*unwanted).limit(PAGE_PARTS)
        with read_transaction(self._engine) as connection:
            found = connection.scalars(some).all()
        if found:
            with self._eraser.deleting() as connection:
                connection.execute(sql.delete(BATCHES).where(BATCHES.c.id.in_(found)))


def find_file(
    connection: sql.Connection, owner: str, id: str, param: str, lock: bool = False
) -> FileObject:
    """Find a key's file. Another key's gets the same 404 as one that never was."""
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


def _stored_by(connection: sql.Connection, owner: str) -> tuple[int, int]:
    """A key's files and bytes, with the deleted inputs and the answers of its running batches."""
    files = sql.select(sql.func.count(), sql.func.sum(FILES.c.bytes))
    count, size = connection.execute(
        files.where(FILES.c.owner == owner, _unexpired() | _in_use())
    ).one()
    running = BATCHES.c.owner == owner, BATCHES.c.status.in_(UNFINISHED)
    answers = connection.scalar(sql.select(sql.func.sum(BATCHES.c.bytes)).where(*running))
    return count, int(size or 0) + int(answers or 0)


def _slice(start: int) -> sql.ColumnElement[bytes]:
    return sql.func.substr(FILE_PARTS.c.data, start + 1, SLICE_BYTES, type_=sql.LargeBinary)


def _in_use() -> sql.ColumnElement[bool]:
    return FILES.c.id.in_(sql.select(BATCHES.c.input_file).where(BATCHES.c.status.in_(UNFINISHED)))


def _unexpired() -> sql.ColumnElement[bool]:
    return FILES.c.expires_at.is_(None) | (FILES.c.expires_at > int(time.time()))


def _visible(owner: str) -> sql.Select:
    return sql.select(FILES).where(FILES.c.owner == owner, FILES.c.whole, _unexpired())


def _file(row: sql.Row) -> FileObject:
    times = row.created_at, row.expires_at
    return FileObject(row.id, "file", row.bytes, *times, row.filename, row.purpose, "processed")
