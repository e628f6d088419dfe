"""Rewrites SQLite's pages of files and batches in short transactions, in place of a long VACUUM.

Scraps of deleted rows lie in the unused middle of pages that still hold other rows. Such a page is
zeroed once it is empty (`secure_delete`), so a pass moves every row to the end of its table:

    rowid ──▶   [ rows yet to move, on pages with scraps ][ fence ][ moved and new rows ]

The fence is a row that fills a whole page. SQLite shifts rows between neighbouring pages, but it
cannot pass a page from one side to the other without writing the fence over it. All of a pass's
state is in the database, so any gateway continues it, also after a crash.
"""

import itertools
from enum import IntEnum

import sqlalchemy as sql

from sluice.services.gateway.db.schema import API_KEYS, BATCHES, FILE_PARTS, FILES

STEP_BYTES = 2**20
STEP_ROWS = 1000
NO_FILE = ""  # the `file` of the fence, whose number is 0, and of the rows that fill free pages
# A page keeps a record of its size less 35 bytes without overflow. The fence's header takes 6.
FENCE_MARGIN = 35 + 6
ROWID = sql.literal_column("rowid", sql.BigInteger)


class Scraps(IntEnum):
    """Where a database may have scraps that no pass has begun on. Kept in its `user_version`."""

    ANYWHERE = 0  # in free pages too, as it may have been written without `secure_delete`
    IN_USED_PAGES = 1
    NOWHERE = 2


def note_scraps(connection: sql.Connection) -> None:
    """Ask for a pass, within the transaction that deletes rows."""
    if _pragma(connection, "user_version") == Scraps.NOWHERE:
        _set_scraps(connection, Scraps.IN_USED_PAGES)


def has_scraps(connection: sql.Connection) -> bool:
    """True if rows were deleted since the last pass began."""
    return _pragma(connection, "user_version") != Scraps.NOWHERE


def is_rewriting(connection: sql.Connection) -> bool:
    """True from the first step of a pass until its last."""
    return bool(connection.scalar(sql.select(sql.exists().where(FILE_PARTS.c.file == NO_FILE))))


def rewrite_step(connection: sql.Connection) -> None:
    """Continue the pass that is under way, or begin one if rows were deleted."""
    fence = sql.select(ROWID).where(FILE_PARTS.c.file == NO_FILE, FILE_PARTS.c.number == 0)
    scraps = _pragma(connection, "user_version")
    if (fence_rowid := connection.scalar(fence)) is not None:
        _move_first_parts(connection, fence_rowid)
    elif scraps == Scraps.ANYWHERE and _pragma(connection, "freelist_count"):
        _add_zeros(connection, _last_rowid(connection) + 1, STEP_BYTES)
    elif scraps != Scraps.NOWHERE:
        for table in (API_KEYS, FILES, BATCHES):
            _rewrite_at_once(connection, table.name)
        _add_zeros(connection, 0, _pragma(connection, "page_size") - FENCE_MARGIN)
        _set_scraps(connection, Scraps.NOWHERE)


def _move_first_parts(connection: sql.Connection, fence_rowid: int) -> None:
    query = sql.select(ROWID, sql.func.length(FILE_PARTS.c.data)).where(fence_rowid >= ROWID)
    rowids, sizes = zip(*connection.execute(query.order_by(ROWID).limit(STEP_ROWS)), strict=True)
    count = max(1, sum(total <= STEP_BYTES for total in itertools.accumulate(sizes)))
    if rowids[0] == fence_rowid:
        connection.execute(sql.delete(FILE_PARTS).where(FILE_PARTS.c.file == NO_FILE))
        return
    last = min(rowids[count - 1], fence_rowid - 1)
    connection.execute(sql.delete(FILE_PARTS).where(last >= ROWID, FILE_PARTS.c.file == NO_FILE))
    shift = _last_rowid(connection) + 1 - rowids[0]
    move = "UPDATE file_parts SET rowid = rowid + ? WHERE rowid <= ?"
    connection.exec_driver_sql(move, (shift, last))


def _rewrite_at_once(connection: sql.Connection, table: str) -> None:
    """Empty a table and fill it again. These have a row a file or batch, not a row a line."""
    connection.exec_driver_sql(f"CREATE TEMP TABLE live AS SELECT * FROM {table}")
    connection.exec_driver_sql(f"DELETE FROM {table}")
    connection.exec_driver_sql(f"INSERT INTO {table} SELECT * FROM live")
    connection.exec_driver_sql("DROP TABLE live")


def _add_zeros(connection: sql.Connection, number: int, size: int) -> None:
    row = {"file": NO_FILE, "number": number, "size": 0, "data": bytes(size)}
    connection.execute(sql.insert(FILE_PARTS), row)


def _last_rowid(connection: sql.Connection) -> int:
    return connection.scalar(sql.select(sql.func.max(ROWID)).select_from(FILE_PARTS)) or 0


def _pragma(connection: sql.Connection, name: str) -> int:
    return int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _set_scraps(connection: sql.Connection, scraps: Scraps) -> None:
    connection.exec_driver_sql(f"PRAGMA user_version = {scraps:d}")
