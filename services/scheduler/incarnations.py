"""The scheduler's side of its worker: a series of incarnations, each with an empty KV pool.

    no worker ──heartbeat──▶ Reset sent ──Ready──▶ running, or asleep
        ▲                        ▲                    │
        │                        ├─ gap, fault, new worker
        │                        └─ new weights, a clear, sleep, wake
        └──── heartbeat gone ─────────────────────────┘

A reset forgets the pool but not the requests: they resume from their committed tokens. Only in a
pause that keeps their KV do new weights come within an incarnation.
"""

import logging
import uuid
from hashlib import sha256

from msgspec.structs import replace

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.cache.block_keys import root_key
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.handoff.prefill_side import PrefillSide
from sluice.services.scheduler.intake import Intake
from sluice.shared.protocol.control import Control, MemoryTag, Prepared
from sluice.shared.protocol.messages import KeepAdapters, Ready, Reset, StageWeights, ToWorker
from sluice.shared.protocol.status import ReplicaStatus

log = logging.getLogger(__name__)

MAX_RESETS = 3  # a request that was running in this many faults may be their cause, so it fails
RETRY_SECONDS = 1  # until a worker that lacks the pushed weights looks for a copy again


class Incarnations:
    """Resets the worker when that is due, and makes a Scheduler for each of its answers."""

    def __init__(
        self,
        status: ReplicaStatus,
        intake: Intake,
        tiers: Tiers,
        prefill_side: PrefillSide,
        prefix_caching: bool,
    ) -> None:
        self.control = Control()  # in effect
        self.worker: bytes | None = None  # its heartbeat
        self.ready: Ready | None = None  # its answer to the last Reset
        self.staged: Prepared | None = None  # its answer to the last StageWeights
        self.root_key = b""  # of this incarnation's block keys
        self.outbox: list[ToWorker] = []
        self._id: str | None = None  # None while a Reset is due
        self._retry_at = 0.0
        self._status = status
        self._intake = intake
        self._tiers = tiers
        self._prefill_side = prefill_side
        self._prefix_caching = prefix_caching

    @property
    def is_between_steps(self) -> bool:
        if scheduler := self._intake.scheduler:
            return not scheduler.in_flight and self.ready is not None
        return self.ready is not None or self._id is None

    def see_worker(self, worker: bytes | None) -> None:
        """Take note of the worker's heartbeat.

        No request is blamed: this may be a stall or a drain, and the gateways count the deaths.
        """
        if worker != self.worker:
            self.worker, self.staged = worker, None
            # A dead worker's pool is freed only when nobody maps it.
            self._tiers.transfers.assign(None)
            reason = "the worker was replaced" if worker else "the worker's heartbeat stopped"
            self.reset(reason, blame=False)

    def see_ready(self, ready: Ready) -> None:
        if self.ready:
            self.reset("the worker answered a Reset that was not due")
        elif ready.incarnation == self._id:
            self._begin(ready)

    def follow(self, new: Control) -> None:
        """End the incarnation if a new control state needs another, or pass its staging on."""
        old, self.control = self.control, new
        is_held_back = self.ready and not self._intake.scheduler and new.origin != old.origin
        if _fixed_in_incarnation(new) != _fixed_in_incarnation(old) or is_held_back:
            if self._can_keep_rows(old, new):
                self._swap_weights()
            else:
                self.end()
        elif self._id and _staging(new) != _staging(old):
            self.outbox.append(_staging(new))
        if self._id and (new.adapters, _new_adapter(new)) != (old.adapters, _new_adapter(old)):
            self._keep_adapters()

    def reset(self, reason: str, blame: bool = True) -> None:
        """End the incarnation after a fault. No request is taken until the worker has answered."""
        if scheduler := self._intake.scheduler:
            log.warning("Resetting the replica: %s", reason)
            for request in list(scheduler.running.values()) if blame else []:
                request.resets += 1
                if request.resets == MAX_RESETS:
                    problem = f"The replica was reset {MAX_RESETS} times; last, {reason}."
                    self._intake.end(request, "error", problem)
        self._status.ready, self._status.stats.pids["worker"] = False, None
        self.end()

    def end(self) -> None:
        self._intake.detach()
        self._id = self.ready = None
        self.outbox = []
        self._tiers.transfers.disown()
        self._prefill_side.withdraw()
        if _asleep(self.control):
            self._tiers.transfers.assign(None)

    def send_reset_if_due(self) -> None:
        if self.ready and self._status.lacks_weights and self._is_retry_due:
            self.end()
        if self._id is not None or not self.worker:
            return
        control, asleep = self.control, _asleep(self.control)
        if asleep and not self._tiers.transfers.service_is_in_step:
            return  # the pool cannot be freed while it is mapped
        self._id = uuid.uuid4().hex
        self.outbox.append(Reset(self._id, control.weights, asleep, control.sleep_level))
        if control.revision:
            self.outbox.append(_staging(control))
        if control.adapters or _new_adapter(control):
            self._keep_adapters()

    def _keep_adapters(self) -> None:
        attachments = (one for r in self._intake.requests.values() for one in r.attachments)
        in_use = {one.digest for one in attachments if one.kind == "adapter"}
        order = KeepAdapters(list(self.control.adapters.values()), sorted(in_use))
        if new := _new_adapter(self.control):
            order.operation, order.stage = new
        self.outbox.append(order)

    @property
    def _is_retry_due(self) -> bool:
        return not self.control.preparing and self._tiers.transfers.now >= self._retry_at

    def _can_keep_rows(self, old: Control, new: Control) -> bool:
        """True if only the weights have changed, and no request was asked to recompute."""
        unchanged = replace(new, weights=old.weights, generation=old.generation)
        is_update = new.database == old.database and new.updated > old.updated
        is_all = _fixed_in_incarnation(unchanged) == _fixed_in_incarnation(old)
        return is_update and is_all and self._intake.scheduler is not None

    def _swap_weights(self) -> None:
        assert self._id is not None
        self.ready = None
        self.outbox.append(Reset(self._id, self.control.weights, keep_rows=True))
        self.outbox.append(_staging(self.control))

    def _begin(self, ready: Ready) -> None:
        control, status, weights = self.control, self._status, self.control.weights
        self.ready, status.capacity, status.stats.pids["worker"] = ready, ready.capacity, ready.pid
        status.ready = bool(control.asleep) or not ready.wake_error
        status.model, status.origin = ready.model, None if weights else ready.weights_digest
        status.deterministic = ready.deterministic
        status.arithmetic = sha256(ready.cache_layout.encode()).hexdigest()[:16]
        self._intake.weight_version = weights.version if weights else ready.weights_digest
        status.lacks_weights = not ready.weights_digest
        if status.lacks_weights:
            self._retry_at = self._tiers.transfers.now + RETRY_SECONDS
            return self._intake.detach()
        has_wrong_weights = status.origin and control.origin not in (None, status.origin)
        if _asleep(control) or ready.wake_error or has_wrong_weights:
            return
        self.root_key = root_key(ready.weights_digest, ready.cache_layout, control.generation)
        caches = self._prefix_caching and not ready.capacity.pools_every_token
        root, pool = (self.root_key, ready.pool) if caches else (None, None)
        if kept := self._intake.scheduler:
            return kept.change_weights(root, self._intake.requests.values())
        scheduler = Scheduler(
            ready.incarnation,
            ready.capacity,
            root,
            self._tiers,
            status.stats,
            self._intake.observer,
        )
        self._tiers.transfers.assign(pool)
        self._tiers.bind(scheduler.pool, scheduler.cache.groups, ready.pool)
        self._intake.attach(scheduler)


def _asleep(control: Control) -> tuple[MemoryTag, ...]:
    """The memory that the worker is to be without.

    A worker takes its memory back before the wake commits, as that is what may fail.
    """
    waking = control.preparing.asleep if control.preparing else None
    return control.asleep if waking is None else waking


def _fixed_in_incarnation(control: Control) -> tuple[object, ...]:
    wanted = control.preparing
    attempt_to_wake = wanted.operation if wanted and wanted.asleep is not None else None
    sleep = _asleep(control), control.sleep_level, attempt_to_wake
    return control.weights, control.generation, control.recomputed, sleep


def _new_adapter(control: Control) -> tuple[str, str] | None:
    """The operation that is loading an adapter, and the adapter's source."""
    wanted = control.preparing
    return (wanted.operation, wanted.adapter) if wanted and wanted.adapter else None


def _staging(control: Control) -> StageWeights:
    wanted = control.preparing
    if wanted and wanted.stage:
        return StageWeights(wanted.operation, wanted.stage)
    return StageWeights("", None)
