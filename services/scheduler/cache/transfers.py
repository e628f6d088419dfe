"""The scheduler's account of its transfer service, and of every transfer that has not ended.

A transfer holds its host slots, and all but a save its device blocks too, from its issue to its
result, however long that takes and whatever is cleared or reset meanwhile. So a late copy lands in
memory that nobody else has.
"""

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.request import Request
from sluice.shared.process import Process
from sluice.shared.protocol.transfers import (
    PATIENCE_SECONDS,
    Assignment,
    PoolHandle,
    Transfer,
    TransferKind,
    Transferred,
    TransferStatus,
)

DEVICE_KINDS = ("save", "load", "pull")  # the others need a store
HOLDING_KINDS = ("load", "pull", "export", "import")


@dataclass
class Pending:
    """A transfer that has been issued and has no result yet, with what it holds."""

    transfer: Transfer
    deadline: float
    host: BlockPool
    device: BlockPool
    uses: list[int]  # of its device blocks, at its issue
    awaited: bytes | None  # the key by which requests wait for it
    parents: Sequence[bytes]  # the key before each of its keys
    wanted: bool = True  # False after a clear or a reset: what it copied is thrown away
    request: Request | None = None  # of a probe: the one that asked...
    prefix: list[bytes] = field(default_factory=list)  # ...and the keys that it could skip
    promised: int = 0  # of a load: the further free blocks that its request will need

    def release(self) -> None:
        self.host.release(self.transfer.slots)
        if self.transfer.kind in HOLDING_KINDS:
            self.device.release(self.transfer.blocks)


class Transfers:
    """Issues transfers, and keeps their deadlines and the state of the transfer service."""

    def __init__(self) -> None:
        self.assignment = Assignment(uuid.uuid4().hex)
        self.service: TransferStatus | None = None
        self.epoch: int | None = None  # None while the gate is shut
        self.device, self.host = BlockPool(0), BlockPool(0)
        self.pending: dict[str, Pending] = {}
        self.awaited: dict[bytes, Pending] = {}
        self.overdue: list[Transfer] = []
        self.moved: dict[str, tuple[int, float]] = {}
        self.outcomes: Counter[str] = Counter()
        self.now = 0.0
        self.patience: float = PATIENCE_SECONDS
        self._host_owner: object = None
        self._issued: list[Transfer] = []

    # The service

    def assign(self, pool: PoolHandle | None) -> None:
        if pool != self.assignment.pool:
            self.assignment = Assignment(uuid.uuid4().hex, pool, self.assignment.purge)

    def purge_store(self, revision: int) -> None:
        if self.service is None or self.service.has_store:
            self.assignment = Assignment(uuid.uuid4().hex, self.assignment.pool, revision)

    def see_service(self, status: TransferStatus | None) -> None:
        """Take the service's status. A silent one keeps its host pool; a new one starts empty."""
        self.service = status
        if status is None:
            return
        if (owner := (status.process, status.slot_bytes)) != self._host_owner:
            self._host_owner, self.host = owner, BlockPool(0)
            self.disown()
        self.host.grow_to(status.slots)
        if self.assignment.purge and self.service_is_in_step:
            self.assignment = Assignment(self.assignment.id, self.assignment.pool)

    @property
    def service_is_in_step(self) -> bool:
        """True once the transfer service has followed its assignment, or if there is none."""
        return self.service is None or self.service.assignment == self.assignment.id

    def can_issue(self, kind: TransferKind) -> bool:
        service, pool = self.service, self.assignment.pool
        if self.epoch is None or service is None or pool is None or service.pool != pool.id:
            return False
        if kind not in DEVICE_KINDS and not service.has_store:
            return False
        # Nothing queues behind a stuck transfer, but a stuck store does not stop the host tier.
        return self.service_is_in_step and not any(
            late.holder == service.process and (late.kind in DEVICE_KINDS) == (kind in DEVICE_KINDS)
            for late in self.overdue
        )

    # The transfers

    def bind(self, device: BlockPool, pool: PoolHandle | None) -> None:
        """Take a new incarnation's blocks, less those that an old load may still write to."""
        self.device = device
        for pending in self.pending.values():
            if pending.transfer.kind in HOLDING_KINDS and pool and pending.transfer.pool == pool.id:
                pending.device = device
                device.reserve(pending.transfer.blocks)

    def disown(self) -> None:
        self.awaited.clear()
        for pending in self.pending.values():
            pending.wanted = False

    def is_running(self, kind: TransferKind) -> bool:
        return any(p.wanted and p.transfer.kind == kind for p in self.pending.values())

    def issue(
        self,
        kind: TransferKind,
        keys: list[bytes],
        blocks: list[int],
        slots: list[int],
        awaited: bytes | None = None,
        source: tuple[PoolHandle, list[int]] | None = None,
        trace: str = "",
        parents: Sequence[bytes] = (),
        used: Sequence[bytes] = (),
        samples: Sequence[bytes] = (),
    ) -> str:
        """Queue a transfer, and return its ticket. The caller has taken the holds for it."""
        assert self.epoch is not None and self.service and self.assignment.pool
        ticket, pool, holder = uuid.uuid4().hex, self.assignment.pool.id, self.service.process
        transfer = Transfer(
            ticket, kind, self.epoch, pool, holder, keys, blocks, slots, source, trace, list(used),
            list(samples),
        )  # fmt: skip
        uses = [self.device.uses[block] for block in blocks]
        deadline = self.now + self.patience
        pending = Pending(transfer, deadline, self.host, self.device, uses, awaited, parents)
        self.pending[ticket] = pending
        if awaited:
            self.awaited[awaited] = pending
        self._issued.append(transfer)
        return ticket

    def take_issued(self) -> list[Transfer]:
        issued, self._issued = self._issued, []
        return issued

    def end(self, result: Transferred) -> Pending | None:
        """Close the account of a transfer, which the caller must release. None for a repeat."""
        if (pending := self.pending.pop(result.ticket, None)) is None:
            return None
        self._stop_waiting(pending)
        self.overdue = [late for late in self.overdue if late.ticket != result.ticket]
        self.outcomes[result.outcome] += 1
        if result.count and self.service and (kind := pending.transfer.kind) != "probe":
            nbytes, seconds = self.moved.get(kind, (0, 0.0))
            nbytes += result.count * self.service.slot_bytes
            self.moved[kind] = nbytes, seconds + result.seconds
        return pending

    def give_up_on(self, holder: Process) -> None:
        """Make a dead service's transfers overdue now, so that no request waits for them."""
        for pending in self.pending.values():
            if pending.transfer.holder == holder:
                pending.deadline = min(pending.deadline, self.now)
        self.tick(self.now)

    def tick(self, now: float) -> None:
        self.now = now
        if self.pending:
            late = [pending for pending in self.pending.values() if pending.deadline <= now]
            self.overdue = [pending.transfer for pending in late]
            for pending in late:
                self._stop_waiting(pending)

    def _stop_waiting(self, pending: Pending) -> None:
        if pending.awaited and self.awaited.get(pending.awaited) is pending:
            del self.awaited[pending.awaited]
