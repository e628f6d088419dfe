"""Writes a supervisor's events to the database, so that they need neither Redis nor a gateway."""

import threading
import time
import uuid
from collections import deque
from typing import Self

from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from sluice.shared.telemetry.events import ServerEvent

MAX_UNWRITTEN = 1000
RETRY_SECONDS = 2
LAST_WRITE_SECONDS = 10


class EventWriter:
    """A context that writes events in a thread, which lives only while there are some to write."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._unwritten: deque[ServerEvent] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if thread := self._thread:
            thread.join(LAST_WRITE_SECONDS)

    def tell(self, event: ServerEvent) -> None:
        event.id = uuid.uuid4().hex  # so that a write may be repeated
        with self._lock:
            if len(self._unwritten) < MAX_UNWRITTEN:
                self._unwritten.append(event)
            if self._thread is None:
                self._thread = threading.Thread(target=self._write, daemon=True)
                self._thread.start()

    def _write(self) -> None:
        # Imported here, as most supervisors never have an event, and SQLAlchemy is slow to load.
        from sqlalchemy.exc import SQLAlchemyError

        from sluice.services.gateway.db.engine import open_database
        from sluice.services.gateway.record.events import write_events

        while events := self._to_write():
            try:
                engine = open_database(self._settings)
                try:
                    write_events(engine, "supervisor", events)
                finally:
                    engine.dispose()
                for _ in events:
                    self._unwritten.popleft()
            except (SluiceError, SQLAlchemyError):  # the gateways log why
                time.sleep(RETRY_SECONDS)

    def _to_write(self) -> list[ServerEvent]:
        with self._lock:
            if not self._unwritten:
                self._thread = None
            return list(self._unwritten)
