"""The table of events, which has each once however many processes saw it.

Nothing names an outage or a failover for all who see it. So a sighting joins the nearest like event
that its witness has not seen yet, and is a new event if there is none.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator

import msgspec
import sqlalchemy as sql

from sluice.services.gateway.db.engine import read_transaction
from sluice.services.gateway.db.schema import EVENTS, OPERATIONS
from sluice.shared.telemetry.events import ServerEvent

KEPT = 10_000
SAME_SECONDS = 15  # the most that two witnesses differ on when something happened
RECORD_LOCK = 0x51_01CE + 1  # PostgreSQL's advisory locks have numbers for names
OUTCOMES = {"preparing": "has begun", "committed": "is being applied", "done": "was done"}


@contextlib.contextmanager
def record_transaction(engine: sql.Engine) -> Iterator[sql.Connection]:
    """Begin a transaction that writes to the record, which one process does at a time."""
    with engine.begin() as connection:
        if connection.dialect.name == "postgresql":  # SQLite has one writer anyway
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(RECORD_LOCK)))
        yield connection


def write_events(engine: sql.Engine, witness: str, events: Iterable[ServerEvent]) -> None:
    """Store what one process has seen. To repeat a call does no harm."""
    with record_transaction(engine) as connection:
        number = connection.scalar(sql.select(sql.func.max(EVENTS.c.number))) or 0
        for event in events:
            name = event.id or f"{event.kind} {event.replica} {event.details.get('cause')}"
            if not _join(connection, name, witness, event):
                number += 1
                row = {"number": number, "name": name, "at": event.at, "kind": event.kind}
                row |= {"event": msgspec.to_builtins(event), "witnesses": {witness: event.at}}
                connection.execute(sql.insert(EVENTS), row)
        connection.execute(sql.delete(EVENTS).where(EVENTS.c.number <= number - KEPT))


def _join(connection: sql.Connection, name: str, witness: str, event: ServerEvent) -> bool:
    """Add a sighting to its event. False if that is not stored yet."""
    query = sql.select(EVENTS).where(EVENTS.c.name == name)
    if event.id:
        return connection.execute(query).first() is not None
    near = EVENTS.c.at.between(event.at - SAME_SECONDS, event.at + SAME_SECONDS)
    rows = connection.execute(query.where(near)).all()
    if any(row.witnesses.get(witness) == event.at for row in rows):
        return True
    if not (unseen := [row for row in rows if witness not in row.witnesses]):
        return False
    row = min(unseen, key=lambda row: abs(row.at - event.at))
    if "requests" in event.details:  # each gateway counts its own
        row.event["details"]["requests"] += event.details["requests"]
    changes = {"event": row.event, "witnesses": row.witnesses | {witness: event.at}}
    connection.execute(sql.update(EVENTS).where(EVENTS.c.number == row.number), changes)
    return True


def read_events(
    engine: sql.Engine, kinds: Collection[str], before: float | None, limit: int
) -> list[ServerEvent]:
    """The newest events of these kinds, or of all. Admin operations have a table of their own."""
    stored, operations = sql.select(EVENTS), sql.select(OPERATIONS)
    if kinds:
        stored = stored.where(EVENTS.c.kind.in_(kinds))
    if before is not None:
        stored = stored.where(EVENTS.c.at < before)
        operations = operations.where(OPERATIONS.c.started_at < before)
    with read_transaction(engine) as connection:
        rows = connection.execute(stored.order_by(EVENTS.c.at.desc()).limit(limit))
        events = [msgspec.convert(row.event | {"id": str(row.number)}, ServerEvent) for row in rows]
        if not kinds or "operation" in kinds:
            operations = operations.order_by(OPERATIONS.c.number.desc()).limit(limit)
            events += map(_operation_event, connection.execute(operations))
    return sorted(events, key=lambda event: -event.at)[:limit]


def _operation_event(row: sql.Row) -> ServerEvent:
    outcome = f"{OUTCOMES[row.state]}." if row.state in OUTCOMES else f"failed. {row.error}"
    seconds = row.finished_at and round(row.finished_at - row.started_at, 6)
    details = {"operation": row.kind, "state": row.state, "seconds": seconds}
    subject = row.arguments.get("name") or row.arguments.get("version")  # an adapter, or weights
    what = row.kind.replace("_", " ") + (f" ({subject})" if subject else "")
    return ServerEvent(
        id=row.id,
        at=row.started_at,
        kind="operation",
        message=f"An admin's {what} {outcome}",
        details=details | {"arguments": row.arguments},
    )
