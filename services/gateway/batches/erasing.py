"""Removing what SQLite keeps of deleted rows: copies in its log, and scraps in pages still in use.

`secure_delete` overwrites a row where it lies, but not where it lay before its page was rebalanced.
Only a VACUUM removes those scraps. That holds up every writer, so it is kept short and rare.
"""

import contextlib
import shutil
import sqlite3
import threading
import time
from typing import Any

import sqlalchemy as sql

from sluice.services.gateway.db.engine import TIMEOUT_SECONDS

MAX_VACUUM_BYTES = 128 * 2**20
VACUUM_SHARE = 0.1  # of the time
PATIENCE_MILLISECONDS = 500  # writers wait while a checkpoint waits for readers


class Eraser:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._needs_vacuum = self._needs_checkpoint = True  # an earlier process may have left some
        self._next_vacuum = 0.0

    def note_deletion(self) -> None:
        with self._lock:
            self._needs_vacuum = self._needs_checkpoint = True

    def erase(self) -> None:
        """Remove the traces of the deletions so far. What cannot go now waits for the next call."""
        if self._engine.dialect.name != "sqlite":
            return
        with self._lock, self._engine.connect() as pooled:
            connection: Any = pooled.connection.driver_connection  # outside any transaction
            connection.execute(f"PRAGMA busy_timeout = {PATIENCE_MILLISECONDS}")
            try:
                if self._needs_vacuum and time.monotonic() >= self._next_vacuum:
                    with contextlib.suppress(sqlite3.OperationalError):  # busy, or a full disk
                        self._vacuum(connection)
                if self._needs_checkpoint:
                    with contextlib.suppress(sqlite3.OperationalError):
                        outcome = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                        self._needs_checkpoint = bool(outcome[0])  # a reader was in the way
            finally:
                connection.execute(f"PRAGMA busy_timeout = {TIMEOUT_SECONDS * 1000}")

    def _vacuum(self, connection: sqlite3.Connection) -> None:
        page, pages, free_pages = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_size", "page_count", "freelist_count")
        )
        room = shutil.disk_usage(str(self._engine.url.database)).free
        if (pages - free_pages) * page > min(MAX_VACUUM_BYTES, room / 4):
            return
        began = time.monotonic()
        connection.execute("PRAGMA auto_vacuum = FULL")  # a database made without it gains it here
        connection.execute("VACUUM")
        self._next_vacuum = began + (time.monotonic() - began) / VACUUM_SHARE
        self._needs_vacuum, self._needs_checkpoint = False, True
