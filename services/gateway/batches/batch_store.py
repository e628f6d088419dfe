"""Batches in SQL. Each method is one transaction.

    validating ──▶ in_progress ──▶ completed, or expired
        ├─▶ failed ◀────┤
        └───────────────┴──▶ cancelling ──▶ cancelled

One run at a time holds a batch's lease, and every write checks the holder. A line's answer, the
counts and its usage are written together, so a line that ran twice is still answered once.
"""

import logging
import time
import uuid
from typing import Any

import msgspec
import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import replace

from sluice.services.gateway.api.responses.body import ResponseUsage
from sluice.services.gateway.batches import ids
from sluice.services.gateway.batches.batch_objects import (
    BatchBody,
    BatchObject,
    LineResult,
    Problem,
    Problems,
    RequestCounts,
)
from sluice.services.gateway.batches.crashes import Crashes
from sluice.services.gateway.batches.file_store import UNFINISHED, FileStore, find_file, part
from sluice.services.gateway.db.engine import durable_transaction, read_transaction
from sluice.services.gateway.db.schema import BATCHES, FILE_PARTS, FILES
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.usage import UsageCounts, add_usage

log = logging.getLogger(__name__)

WINDOW_SECONDS = 24 * 3600
LEASE_SECONDS = 10
MAX_UNFINISHED = 1000  # of one key
MAX_KEPT = 100_000  # of one key. Then the oldest that has ended is dropped, though not its files
MAX_LISTED_ERRORS = 100


class LeaseLost(Exception):
    """This gateway stalled, and another took the batch over."""


class OutOfRoom(Exception):
    """The disk or the key's quota has no room for further answers."""

    def __init__(self, refusal: ApiError) -> None:
        self.problem = Problem(refusal.code or "", str(refusal))


class Unheld(Struct):
    """An unfinished batch whose lease no gateway holds."""

    id: str
    owner: str
    status: str
    expires_at: int


class Lease(Struct, frozen=True):
    """One run's exclusive right to write to a batch, with what it needs to know of the batch."""

    id: str
    holder: str
    owner: str
    endpoint: str
    input_file: str
    output_file: str
    error_file: str
    total: int  # 0 until its lines are counted
    crashes: Crashes


class BatchStore:
    """Reads and changes batches in SQL, for the routes and for the gateway that runs one."""

    def __init__(self, engine: sql.Engine, files: FileStore) -> None:
        self._engine = engine
        self._files = files

    # For the routes

    def create(self, owner: str, body: BatchBody) -> BatchObject:
        id, now, expiry = ids.new_id(ids.BATCH), int(time.time()), body.output_expires_after
        row: dict[str, Any] = {"id": id, "owner": owner, "status": "validating"}
        row |= {"endpoint": body.endpoint, "input_file": body.input_file_id}
        row |= {"output_file": ids.new_id(ids.FILE), "error_file": ids.new_id(ids.FILE)}
        row |= {"output_seconds": expiry and expiry.seconds, "metadata": body.metadata}
        row |= {"errors": [], "times": {"created_at": now}, "expires_at": now + WINDOW_SECONDS}
        unfinished = BATCHES.c.owner == owner, BATCHES.c.status.in_(UNFINISHED)
        with durable_transaction(self._engine) as connection:
            file = find_file(connection, owner, body.input_file_id, "input_file_id", lock=True)
            if file.purpose != "batch":
                raise ApiError(f"{file.id} is the output of a batch.", "input_file_id")
            self._files.check_room(connection, owner, 0)
            count = connection.execute(sql.select(sql.func.count()).where(*unfinished)).scalar_one()
            if count >= MAX_UNFINISHED:
                problem = f"This key has {count} unfinished batches, which is the most."
                raise ApiError(problem, status=429, code="too_many_batches")
            connection.execute(sql.insert(BATCHES), row | {"held_until": 0})
            _drop_oldest(connection, owner)
            return _batch(_find(connection, owner, id))

    def find(self, owner: str, id: str) -> BatchObject:
        with read_transaction(self._engine) as connection:
            return _batch(_find(connection, owner, id))

    def listed(self, owner: str, after: str | None, count: int) -> list[BatchObject]:
        query = sql.select(BATCHES).where(BATCHES.c.owner == owner).order_by(BATCHES.c.id.desc())
        if after:
            query = query.where(BATCHES.c.id < after)
        with read_transaction(self._engine) as connection:
            return [_batch(row) for row in connection.execute(query.limit(count))]

    def cancel(self, owner: str, id: str) -> BatchObject:
        with durable_transaction(self._engine) as connection:
            row = _find(connection, owner, id, lock=True)
            if row.status in ("validating", "in_progress"):
                _update(connection, row, **_reach(row, "cancelling"))
            elif row.status not in ("cancelling", "cancelled"):
                problem = f"The batch cannot be cancelled: its status is {row.status}."
                raise ApiError(problem, status=409, code="batch_ended")
            return _batch(_find(connection, owner, id))

    # For the gateway that runs it

    def unheld(self) -> list[Unheld]:
        columns = BATCHES.c[Unheld.__struct_fields__]
        with read_transaction(self._engine) as connection:
            query = sql.select(*columns).where(_is_free(connection)).order_by(BATCHES.c.id)
            return [Unheld(*row) for row in connection.execute(query)]

    def claim(self, id: str) -> Lease | None:
        with self._engine.begin() as connection:
            query = sql.select(BATCHES).where(BATCHES.c.id == id, _is_free(connection))
            if (row := connection.execute(query.with_for_update()).first()) is None:
                return None
            crashes = _crashes(row).after_claim(row.holder)
            new = {"holder": uuid.uuid4().hex, "crashes": msgspec.to_builtins(crashes)}
            _update(connection, row, held_until=_lease_end(connection), **new)
        if row.holder:
            log.warning("The gateway of %s was lost. Its open lines run again, one by one.", id)
        fields = {name: getattr(row, name) for name in Lease.__struct_fields__}
        return msgspec.convert(fields | new, Lease)

    def answered(self, lease: Lease) -> set[int]:
        """The numbers of the lines that need not run again."""
        either = FILE_PARTS.c.file.in_([lease.output_file, lease.error_file])
        with read_transaction(self._engine) as connection:
            return set(connection.scalars(sql.select(FILE_PARTS.c.number).where(either)))

    def begin(self, lease: Lease, total: int) -> None:
        with self._engine.begin() as connection:
            row = _held(connection, lease)
            started = _reach(row, "in_progress") if row.status == "validating" else {}
            _update(connection, row, total=total, **started)

    def note_started(self, lease: Lease, through: int) -> None:
        with self._engine.begin() as connection:
            row = _held(connection, lease)
            _set_crashes(connection, row, replace(_crashes(row), started_through=through))

    def note_alone(self, lease: Lease, number: int) -> int:
        """Record the suspect that runs now, or 0 for none. Return the last line that is one."""
        with self._engine.begin() as connection:
            crashes = _crashes(row := _held(connection, lease))
            alone = number if number <= crashes.suspects_through else 0
            _set_crashes(connection, row, replace(crashes, alone=alone))
            return crashes.suspects_through

    def save(self, lease: Lease, answers: list[LineResult]) -> str | None:
        """Store results and usage, and renew the lease. Return how the batch must end, if so."""
        problems = [answer.problem for answer in answers if answer.problem]
        usage = sum((answer.usage for answer in answers if answer.usage), UsageCounts())
        parts = [
            part(lease.error_file if a.problem else lease.output_file, a.number, a.data)
            for a in answers
        ]
        with self._engine.begin() as connection:
            row = _held(connection, lease)
            changes: dict[str, Any] = {"held_until": _lease_end(connection)}
            if answers:
                size = sum(len(answer.data) for answer in answers)
                try:
                    self._files.check_room_for_answers(connection, lease.owner, size)
                except ApiError as refusal:
                    raise OutOfRoom(refusal) from refusal
                changes["bytes"] = row.bytes + size
                connection.execute(sql.insert(FILE_PARTS), parts)
                changes["completed"] = row.completed + len(answers) - len(problems)
                changes["failed"] = row.failed + len(problems)
            if usage.requests:
                add_usage(connection, lease.owner, lease.id, usage)
                for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                    changes[name] = getattr(row, name) + getattr(usage, name)
                reasoning = sum(answer.reasoning_tokens for answer in answers)
                changes["reasoning_tokens"] = row.reasoning_tokens + reasoning
            if listed := [p for p in problems if not p.code.startswith("batch_")]:
                errors = sorted(row.errors + msgspec.to_builtins(listed), key=lambda e: e["line"])
                changes["errors"] = errors[:MAX_LISTED_ERRORS]
            _update(connection, row, **changes)
        if row.status == "cancelling":
            return "cancelled"
        return "expired" if row.expires_at <= time.time() else None

    def finish(self, lease: Lease, status: str, problem: Problem | None = None) -> None:
        """End a batch, and list its output and error files, whose parts are stored already."""
        with durable_transaction(self._engine) as connection:
            row = _held(connection, lease)
            assert problem or row.completed + row.failed == row.total, "every line has one answer"
            changes = _reach(row, "cancelled" if row.status == "cancelling" else status)
            if changes["status"] == "completed":
                changes["times"]["finalizing_at"] = changes["times"]["completed_at"]
            if problem:
                changes["errors"] = [msgspec.to_builtins(problem), *row.errors][:MAX_LISTED_ERRORS]
            _update(connection, row, holder=None, **changes)
            if row.completed:
                _show_file(connection, row, row.output_file, "output")
            if row.failed:
                _show_file(connection, row, row.error_file, "error")

    def release(self, lease: Lease) -> None:
        with self._engine.begin() as connection:
            _update(connection, _held(connection, lease), holder=None, held_until=0)

    def report_alive(self, lease: Lease) -> None:
        """Record that a run ended in an error, so that its lapsed lease counts as no death."""
        query = sql.select(BATCHES).where(BATCHES.c.id == lease.id).with_for_update()
        with self._engine.begin() as connection:
            if (row := connection.execute(query).first()) is None:
                return
            if row.holder == lease.holder:
                _update(connection, row, holder=None)
            else:
                _set_crashes(connection, row, _crashes(row).without_death_of(lease.holder))


def _find(connection: sql.Connection, owner: str, id: str, lock: bool = False) -> sql.Row:
    """Find a key's batch. Another key's gets the same 404 as one that never was."""
    query = sql.select(BATCHES).where(BATCHES.c.id == id, BATCHES.c.owner == owner)
    query = query.with_for_update() if lock else query
    if ids.is_id(id, ids.BATCH) and (row := connection.execute(query).first()):
        return row
    problem = f"There is no batch {id[:80]!r}."
    raise ApiError(problem, "batch_id", status=404, code="batch_not_found")


def _held(connection: sql.Connection, lease: Lease) -> sql.Row:
    if (row := _find(connection, lease.owner, lease.id, lock=True)).holder != lease.holder:
        raise LeaseLost
    return row


def _update(connection: sql.Connection, row: sql.Row, **values: Any) -> None:
    connection.execute(sql.update(BATCHES).where(BATCHES.c.id == row.id).values(values))


def _crashes(row: sql.Row) -> Crashes:
    return msgspec.convert(row.crashes or {}, Crashes)


def _set_crashes(connection: sql.Connection, row: sql.Row, crashes: Crashes) -> None:
    _update(connection, row, crashes=msgspec.to_builtins(crashes))


def _drop_oldest(connection: sql.Connection, owner: str) -> None:
    own = BATCHES.c.owner == owner
    if connection.execute(sql.select(sql.func.count()).where(own)).scalar_one() > MAX_KEPT:
        ended = BATCHES.c.status.not_in(UNFINISHED)
        oldest = connection.scalar(sql.select(sql.func.min(BATCHES.c.id)).where(own, ended))
        connection.execute(sql.delete(BATCHES).where(BATCHES.c.id == oldest))


def _reach(row: sql.Row, status: str) -> dict[str, Any]:
    return {"status": status, "times": row.times | {f"{status}_at": int(time.time())}}


def _now(connection: sql.Connection) -> Any:
    """The time for leases. Gateways on several machines go by PostgreSQL's clock."""
    if connection.dialect.name == "sqlite":
        return time.time()
    return sql.cast(sql.extract("epoch", sql.func.clock_timestamp()), sql.Double)


def _lease_end(connection: sql.Connection) -> Any:
    return _now(connection) + LEASE_SECONDS


def _is_free(connection: sql.Connection) -> sql.ColumnElement[bool]:
    return BATCHES.c.status.in_(UNFINISHED) & (BATCHES.c.held_until < _now(connection))


def _show_file(connection: sql.Connection, batch: sql.Row, id: str, kind: str) -> None:
    total = sql.select(sql.func.sum(FILE_PARTS.c.size)).where(FILE_PARTS.c.file == id)
    now = int(time.time())
    row = {"id": id, "owner": batch.owner, "filename": f"{batch.id}_{kind}.jsonl"}
    row |= {"purpose": "batch_output", "bytes": connection.scalar(total), "whole": True}
    row |= {"created_at": now, "expires_at": batch.output_seconds and now + batch.output_seconds}
    connection.execute(sql.insert(FILES), row)


def _batch(row: sql.Row) -> BatchObject:
    ended, prompt, output = row.status not in UNFINISHED, row.prompt_tokens, row.completion_tokens
    return BatchObject(
        id=row.id,
        endpoint=row.endpoint,
        status=row.status,
        input_file_id=row.input_file,
        output_file_id=row.output_file if ended and row.completed else None,
        error_file_id=row.error_file if ended and row.failed else None,
        request_counts=RequestCounts(row.total, row.completed, row.failed),
        usage=ResponseUsage.of(prompt, row.cached_tokens, output, row.reasoning_tokens),
        errors=Problems("list", msgspec.convert(row.errors, list[Problem])) if row.errors else None,
        metadata=row.metadata,
        expires_at=row.expires_at,
        **row.times,
    )
