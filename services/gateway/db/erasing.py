"""Removes what SQLite keeps of deleted rows: copies in its log, and scraps in pages still in use.

`secure_delete` overwrites a row where it lies, but not where it lay before its page was rebalanced.
A VACUUM removes those scraps at once, but holds up every writer. So a database that is too large
for a short one is rewritten in steps instead (rewrite.py).
"""

import contextlib
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sql

from sluice.services.gateway.db.engine import TIMEOUT_SECONDS, read_transaction
from sluice.services.gateway.db.rewrite import has_scraps, is_rewriting, note_scraps, rewrite_step

MAX_VACUUM_BYTES = 128 * 2**20
TIME_SHARE = 0.1  # for which erasing may hold up writers
PATIENCE_MILLISECONDS = 500  # writers wait while a checkpoint waits for readers


class Eraser:
    """Decides when one gateway vacuums, rewrites and checkpoints. With PostgreSQL it does none."""

    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine
        self._is_sqlite = engine.dialect.name == "sqlite"
        self._lock = threading.Lock()
        self._needs_vacuum = self._needs_checkpoint = True  # an earlier process may have left some
        self._next_vacuum = self._next_pass = 0.0

    @contextlib.contextmanager
    def deleting(self) -> Iterator[sql.Connection]:
        """A transaction whose deleted rows are to be erased afterwards."""
        with self._engine.begin() as connection:
            yield connection
            if self._is_sqlite:
                note_scraps(connection)
        with self._lock:
            self._needs_vacuum = self._needs_checkpoint = True

    def erase(self) -> None:
        """Vacuum a small database, and empty the log. What is busy waits for the next call."""
        if not self._is_sqlite:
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

    def rewrite_some(self) -> bool:
        """Take one step of rewriting a database too large to vacuum. Return True if it took one."""
        if not self._is_sqlite:
            return False
        began = time.monotonic()
        with read_transaction(self._engine) as connection:
            if not is_rewriting(connection):
                is_due = has_scraps(connection) and began >= self._next_pass
                if not is_due or self._can_vacuum(connection.connection.driver_connection):
                    return False
                self._next_pass = began
        with self._engine.begin() as connection:
            rewrite_step(connection)
            has_ended = not is_rewriting(connection)
        self._next_pass += (time.monotonic() - began) / TIME_SHARE
        if has_ended:
            with self._lock:
                self._needs_checkpoint = True
        return True

    def _can_vacuum(self, connection: Any) -> bool:
        page, pages, free_pages = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_size", "page_count", "freelist_count")
        )
        room = shutil.disk_usage(str(self._engine.url.database)).free
        return (pages - free_pages) * page <= min(MAX_VACUUM_BYTES, room / 4)

    def _vacuum(self, connection: sqlite3.Connection) -> None:
        if not self._can_vacuum(connection):
            return
        began = time.monotonic()
        connection.execute("PRAGMA auto_vacuum = FULL")  # a database made without it gains it here
        connection.execute("VACUUM")
        self._next_vacuum = began + (time.monotonic() - began) / TIME_SHARE
        self._needs_vacuum, self._needs_checkpoint = False, True
