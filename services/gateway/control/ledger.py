"""Control state and the log of operations, in SQL. Each method is one transaction.

    begin ──▶ preparing ──commit──▶ committed ──finish──▶ done
                  └─────roll_back──▶ failed

Each step names the state and the owner that it expects, so of two gateways only one can take it.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import asdict, replace

from sluice.services.gateway.db.schema import CONTROL, OPERATIONS
from sluice.shared.protocol.control import Control, Preparation

LOG_LENGTH = 10_000


class Operation(Struct, frozen=True):
    """One admin operation, and how far it has got."""

    id: str
    kind: str
    arguments: dict[str, Any]
    owner: str  # a gateway
    state: Literal["preparing", "committed", "done", "failed"]
    started_at: float
    finished_at: float | None = None
    error: str | None = None


class Busy(Exception):
    """Another operation is running."""

    def __init__(self, running: Operation) -> None:
        self.running = running


class Overtaken(Exception):
    """Another gateway took this one for dead, or a new server started, and ended the operation."""


class Transaction:
    """A transaction that has locked the control row, with the state and operation that it read."""

    def __init__(self, connection: sql.Connection) -> None:
        self.execute = connection.execute
        row = self.execute(sql.select(CONTROL).with_for_update()).one()
        self.run, self.control = row.run, msgspec.convert(row.state, _control_type(*row.state))
        self.running = self.find(row.operation) if row.operation else None

    def find(self, id: str) -> Operation | None:
        row = self.execute(sql.select(OPERATIONS).where(OPERATIONS.c.id == id)).first()
        return None if row is None else _operation(row)

    def expect(self, operation: Operation, state: str) -> None:
        running = self.running
        if not running or (running.id, running.owner) != (operation.id, operation.owner):
            raise Overtaken
        if running.state != state:
            raise Overtaken

    def revise(self, control: Control, **columns: object) -> Control:
        self.control = replace(control, revision=self.control.revision + 1)
        self.execute(sql.update(CONTROL).values(state=msgspec.to_builtins(self.control), **columns))
        return self.control

    def mark(self, **columns: object) -> None:
        assert self.running is not None
        self.execute(sql.update(OPERATIONS).where(OPERATIONS.c.id == self.running.id), columns)

    def end(self, state: str, error: str | None = None) -> None:
        self.mark(state=state, error=error and error.replace("\0", ""), finished_at=time.time())
        self.execute(sql.update(CONTROL).values(operation=None))


class Ledger:
    """Reads the control state from SQL, and takes operations through their states there."""

    def __init__(self, engine: sql.Engine, run: str | None) -> None:
        """Create the control row, or reset it for a new `run`: unpaused, awake, on MODEL."""
        self._engine = engine
        first = msgspec.to_builtins(Control(database=uuid.uuid4().hex, revision=1))
        with contextlib.suppress(sql.exc.IntegrityError), engine.begin() as connection:
            if connection.scalar(sql.select(CONTROL.c.id)) is None:
                connection.execute(sql.insert(CONTROL).values(id=1, run=run, state=first))
        with self._transaction() as now:
            if run and run != now.run:
                if now.running:
                    now.end("failed", "The server was started again.")
                old = now.control
                new = Control(database=old.database, epoch=old.epoch + 1, generation=old.generation)
                now.revise(replace(new, cleared=old.cleared), run=run)

    def read(self) -> tuple[Control, Operation | None]:
        with self._transaction() as now:
            return now.control, now.running

    def find(self, id: str) -> Operation | None:
        with self._transaction() as now:
            return now.find(id)

    def newest(self, count: int) -> list[Operation]:
        query = sql.select(OPERATIONS).order_by(OPERATIONS.c.number.desc()).limit(count)
        with self._transaction() as now:
            return [_operation(row) for row in now.execute(query)]

    def begin(self, operation: Operation) -> Control:
        with self._transaction() as now:
            if now.running:
                raise Busy(now.running)
            _log(now, operation)
            now.execute(sql.update(CONTROL).values(operation=operation.id))
            return now.control

    def record(self, operation: Operation) -> None:
        """Log an operation that changes no control state, and so need not wait its turn."""
        with self._transaction() as now:
            _log(now, operation)

    def set_origin(self, old: str | None, new: str) -> Control:
        """Record the first weights' digest, unless it is no longer `old` or an operation runs."""
        with self._transaction() as now:
            if now.running or now.control.origin != old:
                return now.control
            return now.revise(replace(now.control, origin=new))

    def prepare(self, operation: Operation, preparation: Preparation) -> Control:
        with self._transaction() as now:
            now.expect(operation, "preparing")
            return now.revise(replace(now.control, preparing=preparation))

    def commit(self, operation: Operation, control: Control) -> Control:
        with self._transaction() as now:
            now.expect(operation, "preparing")
            now.mark(state="committed")
            return now.revise(replace(control, preparing=None))

    def roll_back(self, operation: Operation, error: str) -> Control:
        with self._transaction() as now:
            now.expect(operation, "preparing")
            now.end("failed", error)
            return now.revise(replace(now.control, preparing=None))

    def adopt(self, operation: Operation, owner: str) -> Operation:
        with self._transaction() as now:
            now.expect(operation, "committed")
            now.mark(owner=owner)
            return replace(operation, owner=owner)

    def finish(self, operation: Operation) -> None:
        with self._transaction() as now:
            if now.running and now.running.id == operation.id:  # whoever sees it done may say so
                now.end("done")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Transaction]:
        with self._engine.begin() as connection:
            yield Transaction(connection)


@functools.cache
def _control_type(*names: str) -> type[Control]:
    """Control, with any fields that a later release has added, so that a revision keeps them."""
    added = [(name, Any, None) for name in names if name not in Control.__struct_fields__]
    later: Any = msgspec.defstruct("Control", added, bases=(Control,), kw_only=True)
    return later if added else Control


def _log(now: Transaction, operation: Operation) -> None:
    (number,) = now.execute(sql.insert(OPERATIONS), asdict(operation)).inserted_primary_key or [0]
    old = OPERATIONS.c.number <= number - LOG_LENGTH
    now.execute(sql.delete(OPERATIONS).where(old, OPERATIONS.c.finished_at.is_not(None)))


def _operation(row: sql.Row) -> Operation:
    return msgspec.convert(row, Operation, from_attributes=True)
