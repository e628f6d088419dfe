"""Refusing to store more for callers once a disk is nearly full.

The rest is the operator's: SQLite needs free space to revoke a key, to delete a file and to start.
"""

import shutil
import tempfile
from pathlib import Path

import sqlalchemy as sql

from sluice.services.gateway.http.errors import ApiError

LEAST_RESERVE = 256 * 2**20  # or a third of a small disk
FULL_RESERVE_SHARE = 0.1  # of the disk


def check_database_disk(connection: sql.Connection, size: int, for_answers: bool = False) -> None:
    """Raise unless SQLite's disk keeps its reserve after `size` more bytes.

    The reserve grows with the database, so a few files still fit on a large disk that is nearly
    full. Answers may use half of it, so that one key's uploads do not end another's batch.
    """
    if connection.dialect.name != "sqlite":
        return
    file = Path(str(connection.engine.url.database))
    page, pages, free_pages = (
        connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
        for name in ("page_size", "page_count", "freelist_count")
    )
    disk, stored = shutil.disk_usage(file), (pages - free_pages) * page + size
    reserve = max(_least_reserve(disk.total), min(disk.total * FULL_RESERVE_SHARE, stored))
    # The file may have free pages, or may have yet to take some from the log.
    left = disk.free + file.stat().st_size - stored
    if for_answers:  # one transaction writes them, so they all pass through the log as well
        left, reserve = left - size, reserve / 2
    if left < reserve or disk.free < _least_reserve(disk.total) / 4:
        raise disk_full()


def check_temporary_disk() -> None:
    """Raise unless the temporary folder, which uploads pass through, has room."""
    disk = shutil.disk_usage(tempfile.gettempdir())
    if disk.free < _least_reserve(disk.total) / 2:
        raise disk_full()


def disk_full() -> ApiError:
    problem = "The server's disk is nearly full, so it stores no more. Delete some files."
    return ApiError(problem, status=507, code="disk_full")


def _least_reserve(disk_bytes: int) -> int:
    return min(LEAST_RESERVE, disk_bytes // 3)
