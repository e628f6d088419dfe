"""Runs each transfer through the gate, and keeps the leases of those that are running."""

import logging
import time
from threading import Condition, Lock

from msgspec.structs import replace

from sluice.services.cache_transfer.mover import BlockMover
from sluice.shared.bus.connection import REDIS_DOWN
from sluice.shared.bus.gate import Gate
from sluice.shared.process import Process
from sluice.shared.protocol.transfers import Assignment, Transfer, Transferred, TransferStatus
from sluice.shared.telemetry.logs import about
from sluice.shared.telemetry.spans import Tracer

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
QUIET_SECONDS = 10  # between warnings: a full disk fails every write


class TransferTasks:
    """The body of the Celery task, and the service's state that its threads share."""

    def __init__(self, gate: Gate, mover: BlockMover, tracer: Tracer) -> None:
        self._tracer = tracer
        self._gate = gate
        self._mover = mover
        self._status = TransferStatus(Process.current(), has_store=mover.store is not None)
        self._purged = 0
        # Held around each call to the gate, so that no renewal brings back a lease that has ended.
        self._gate_lock = Lock()
        self._leases: set[str] = set()
        self._pool_changed = Condition()
        self._moving = 0
        self._next_warning = 0.0

    def run(self, transfer: Transfer) -> None:
        """Enter the gate, copy the blocks, and report the outcome to the scheduler."""
        if transfer.holder != self._status.process:
            self._gate.revoke(transfer.ticket, transfer.holder)  # its slots are not ours
            return
        with self._gate_lock:
            if transfer.ticket in self._leases:
                return
            try:
                if not self._gate.enter(transfer):
                    return
                entered = True
            except REDIS_DOWN:
                entered = False  # but it may have been counted in, so it must still leave
            self._leases.add(transfer.ticket)
        with self._tracer.span(f"transfer {transfer.kind}", transfer.trace, "consumer") as span:
            result = self._move(transfer) if entered else Transferred(transfer.ticket, "failed")
            nbytes = 0 if transfer.kind == "probe" else result.count * self._heartbeat().slot_bytes
            span.set({"sluice.blocks": result.count, "sluice.bytes": nbytes})
            span.set({"messaging.system": "celery", "sluice.transfer.outcome": result.outcome})
            span.error = "transfer_failed" if result.outcome == "failed" else ""
        self._leave(result)

    def renew(self) -> None:
        """Send the heartbeat, and renew the running transfers' leases."""
        with self._gate_lock:
            self._gate.renew(self._heartbeat(), self._leases)

    def _heartbeat(self) -> TransferStatus:
        host = self._mover.host
        slots, slot_bytes = (host.slots, host.slot_bytes) if host else (0, 0)
        return replace(self._status, slots=slots, slot_bytes=slot_bytes)

    def follow(self, assignment: Assignment) -> bool:
        """Attach the pool and purge the store as an assignment says. Return True if it is new."""
        mover = self._mover
        if not self._moving:
            mover.peers.unmap_idle()
        if assignment.id == self._status.assignment:
            return False
        try:
            if assignment.pool != mover.pool:
                with self._pool_changed:
                    self._status = replace(self._status, pool=None)
                    self._pool_changed.wait_for(lambda: not self._moving)
                mover.attach(assignment.pool)
        except (OSError, RuntimeError, MemoryError) as error:
            log.warning("No host tier or store, as the pools cannot be set up: %s", error)
        try:
            if mover.store and assignment.purge not in (0, self._purged):
                self._purged = assignment.purge
                mover.store.clear()
        except Exception as error:
            log.warning("Could not empty the store: %s", error)
        pool = mover.pool.id if mover.pool else None
        self._status = replace(self._status, assignment=assignment.id, pool=pool)
        return True

    def _move(self, transfer: Transfer) -> Transferred:
        with self._pool_changed:
            if transfer.pool != self._status.pool:
                return Transferred(transfer.ticket, "skipped")
            self._moving += 1
        began = time.perf_counter()
        try:
            count = self._mover.move(transfer)
            found = self._mover.find_samples(transfer) if transfer.samples else []
            return Transferred(transfer.ticket, "done", count, time.perf_counter() - began, found)
        except Exception as error:
            if began >= self._next_warning:
                self._next_warning = began + QUIET_SECONDS
                problem = "A %s failed, which is a cache miss: %s"
                log.warning(problem, transfer.kind, error, extra=about("", transfer.trace))
            return Transferred(transfer.ticket, "failed")
        finally:
            with self._pool_changed:
                self._moving -= 1
                self._pool_changed.notify_all()

    def _leave(self, result: Transferred) -> None:
        """Leave the gate, retrying while Redis is down, as the scheduler holds the blocks."""
        while True:
            try:
                with self._gate_lock:
                    self._gate.leave(result)
                    self._leases.remove(result.ticket)
                return
            except REDIS_DOWN:
                time.sleep(RETRY_SECONDS)
