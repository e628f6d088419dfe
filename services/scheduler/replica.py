"""A replica's protocol around the scheduler's core: running ahead, resets and control. No I/O.

    no worker ──heartbeat──▶ Reset sent ──Ready──▶ running, or asleep
        ▲                        ▲                    │
        │                        ├─ gap, fault, new worker
        │                        └─ new weights, a clear, sleep, wake
        └──── heartbeat gone ─────────────────────────┘

A reset forgets the pool but not the requests: they resume from their committed tokens. A new
control state takes effect between steps, and is acknowledged once the worker and the transfer
service have followed.
"""

import logging
import math
import uuid

from sluice.services.scheduler.block_keys import root_key
from sluice.services.scheduler.core import Scheduler
from sluice.services.scheduler.costs import Costs
from sluice.services.scheduler.intake import Intake
from sluice.services.scheduler.tiers import Tiers
from sluice.services.scheduler.transfers import Transfers
from sluice.shared.control import TIERS, Control, Part, Prepared
from sluice.shared.messages import (
    MAX_STEPS_AHEAD,
    Abort,
    Compiled,
    Fault,
    Output,
    Ready,
    Refusal,
    ReplicaStatus,
    Reset,
    Result,
    Stage,
    Staged,
    Submit,
    ToScheduler,
    ToWorker,
)
from sluice.shared.transfers import Transferred

log = logging.getLogger(__name__)

QUEUED_SECONDS = 0.003  # work to keep behind the running step, to hide the trip through Redis
MAX_RESETS = 3  # a request that was running in this many may be their cause, so it fails


class Replica:
    def __init__(
        self, replica: str, max_waiting: int, prefix_caching: bool, always_fetch: bool = False
    ) -> None:
        self.prefix_caching = prefix_caching
        self.intake = Intake(max_waiting)
        self.transfers = Transfers()
        self.tiers = Tiers(self.transfers, Costs(always_fetch))
        self.control = Control()  # in effect
        self._next_control: Control | None = None
        self._status = ReplicaStatus(replica, uuid.uuid4().hex, ready=False, capacity=None)
        self._worker: bytes | None = None
        self._incarnation: str | None = None  # None while a Reset is due
        self._ready: Ready | None = None  # the worker's answer to the last Reset
        self._staged: Prepared | None = None
        self._step_seconds = 1.0
        self._to_worker: list[ToWorker] = []

    @property
    def scheduler(self) -> Scheduler | None:
        return self.intake.scheduler

    def handle(self, message: ToScheduler) -> None:
        match message:
            case Result():
                self._commit(message)
            case Submit():
                self._submit(message)
            case Abort() if request := self.intake.requests.get(message.request):
                self.intake.drop(request)
            case Transferred():
                self.tiers.settle(message)
            case Compiled() if self.scheduler:
                for request in self.scheduler.grammars.settle(message):
                    problem = f"The grammar cannot be used: {message.error}"
                    self.intake.end(request, "error", problem)
            case Staged():
                self._staged = message.prepared
            case Ready() if self._ready:
                self.reset("the worker answered a Reset that was not due")
            case Ready() if message.incarnation == self._incarnation:
                self._resume(message)
            case Fault() if self.scheduler:
                self.reset(message.message)

    def see_worker(self, worker: bytes | None) -> None:
        """Take note of the worker's heartbeat."""
        if worker != self._worker:
            self._worker, self._staged = worker, None
            self.transfers.assign(None)  # a dead worker's pool is freed only when nobody maps it
            self.reset("the worker was replaced" if worker else "the worker's heartbeat stopped")

    def see_control(self, control: Control | None) -> None:
        known = self._next_control or self.control
        if control and (control.database != known.database or control.revision > known.revision):
            self._next_control = control

    def take_messages(self) -> tuple[list[ToWorker], dict[str, Output]]:
        """Plan as far ahead as is useful, and hand over all that is to be sent."""
        if self._next_control and self._is_between_steps:
            self._apply(self._next_control)
        if self._incarnation is None and self._worker:
            self._send_reset()
        if scheduler := self.scheduler:
            self._to_worker += scheduler.grammars.take_messages()
            first, preemptions = scheduler.next_step, scheduler.preemptions
            if self.control.paused or self.control.asleep:
                scheduler.rest()
            elif not self._next_control:
                ahead = min(1 + math.ceil(QUEUED_SECONDS / self._step_seconds), MAX_STEPS_AHEAD)
                while len(scheduler.in_flight) < ahead and (plan := scheduler.plan()):
                    self._to_worker.append(plan)
            self._status.preemptions += scheduler.preemptions - preemptions
            self.tiers.write_down(scheduler.next_step - first, idle=not scheduler.in_flight)
        to_worker, self._to_worker = self._to_worker, []
        return to_worker, self.intake.take_outputs()

    # Status

    def news(self) -> tuple[object, ...]:
        """The part of the status that others wait for, and so is published as it changes."""
        status = self._status
        if (self._ready or not self._worker) and self.transfers.service_is_in_step:
            status.revision, status.prepared = self.control.revision, self._prepared()
        return status.ready, status.revision, status.prepared, self.transfers.assignment.id

    def status(self) -> ReplicaStatus:
        self.news()
        status, scheduler, transfers = self._status, self.scheduler, self.transfers
        status.running = len(scheduler.running) if scheduler else 0
        status.waiting = len(self.intake.requests) - status.running
        status.used_blocks = scheduler.pool.num_used if scheduler else 0
        status.cached_blocks = scheduler.pool.num_cached if scheduler else 0
        status.paused, status.sleeping = self.control.paused, bool(self.control.asleep)
        status.weight_version = self.intake.weight_version or None
        status.pids["cache_transfer"] = transfers.service.process.pid if transfers.service else None
        status.assignment, status.moved = transfers.assignment, transfers.moved
        status.outcomes, host = dict(transfers.outcomes), transfers.host
        status.host_blocks = host.num_blocks, host.num_used, host.num_cached
        return status

    def _prepared(self) -> Prepared | None:
        wanted = self.control.preparing
        if wanted is None or (wanted.drain and not self.intake.is_drained):
            return None
        if wanted.stage and self._ready:
            staged = self._staged
            return staged if staged and staged.operation == wanted.operation else None
        error = self._ready.wake_error if self._ready and wanted.asleep is not None else None
        return Prepared(wanted.operation, error=error)

    # Control

    @property
    def _is_between_steps(self) -> bool:
        if self.scheduler:
            return not self.scheduler.in_flight
        return self._ready is not None or self._incarnation is None

    def _apply(self, new: Control) -> None:
        old, self.control, self._next_control = self.control, new, None
        self.transfers.epoch = new.epoch if new.gate_is_open else None
        if old.database == new.database:  # what was asked before this process began is done
            if new.aborted != old.aborted:
                self.intake.abort(None)
            self._drop({tier for tier in TIERS if new.cleared.get(tier) != old.cleared.get(tier)})
        self.intake.set_draining(bool(new.preparing and new.preparing.drain))
        if _incarnation_of(new) != _incarnation_of(old):
            self._end_incarnation()
        elif self._incarnation and _stage_of(new) != _stage_of(old):
            self._to_worker.append(_stage_of(new))

    def _drop(self, tiers: set[str]) -> None:
        if tiers:
            self.transfers.disown()
            self.tiers.forget_backlog()
        if "device" in tiers and self.scheduler:
            self.scheduler.forget_prefixes()
        if "host" in tiers:
            self.transfers.host.forget()
        if "store" in tiers:
            self.transfers.purge_store(self.control.revision)

    # Incarnations

    def reset(self, reason: str) -> None:
        """Something went wrong. The replica takes no request until its worker has answered."""
        if scheduler := self.scheduler:
            log.warning("Resetting the replica: %s", reason)
            for request in list(scheduler.running.values()):
                request.resets += 1
                if request.resets == MAX_RESETS:
                    problem = f"The replica was reset {MAX_RESETS} times; last, {reason}."
                    self.intake.end(request, "error", problem)
        self._status.ready, self._status.pids["worker"] = False, None
        self._end_incarnation()

    def start_over(self) -> None:
        """Outputs may be lost. The gateways see a new instance, and end this one's requests."""
        self._end_incarnation()
        self.intake = Intake(self.intake.max_waiting)
        self.intake.set_draining(bool(self.control.preparing and self.control.preparing.drain))
        self._status.instance = uuid.uuid4().hex
        self.see_worker(None)

    def _end_incarnation(self) -> None:
        self.intake.scheduler = self._incarnation = self._ready = None
        self._to_worker = []
        self.transfers.disown()
        if _asleep_in(self.control):
            self.transfers.assign(None)

    def _send_reset(self) -> None:
        control, asleep = self.control, _asleep_in(self.control)
        if asleep and not self.transfers.service_is_in_step:
            return  # the pool cannot be freed while it is mapped
        self._incarnation = uuid.uuid4().hex
        self._to_worker.append(
            Reset(self._incarnation, control.weights, asleep, control.sleep_level)
        )
        if control.revision:
            self._to_worker.append(_stage_of(control))

    def _resume(self, ready: Ready) -> None:
        control, status = self.control, self._status
        self._ready, status.capacity, status.pids["worker"] = ready, ready.capacity, ready.pid
        status.ready = bool(control.asleep) or not ready.wake_error
        weights = control.weights
        self.intake.weight_version = weights.version if weights else ready.weights_digest
        if _asleep_in(control) or ready.wake_error:
            return
        root = root_key(ready.weights_digest, ready.cache_layout, control.generation)
        scheduler = Scheduler(
            ready.incarnation, ready.capacity, root if self.prefix_caching else None, self.tiers
        )
        self.transfers.assign(ready.pool if self.prefix_caching else None)
        self.tiers.bind(scheduler.pool, ready.capacity.block_size, ready.pool)
        self.intake.hand_to(scheduler)

    # Requests

    def _submit(self, submit: Submit) -> None:
        capacity = self._status.capacity
        if self.control.asleep:
            self.intake.refuse(submit, Refusal(submit.request, "asleep", "The model is asleep."))
        elif capacity is None or not self._status.ready:
            refusal = Refusal(submit.request, "not_ready", "The model is not ready.")
            self.intake.refuse(submit, refusal)
        else:
            self.intake.submit(submit, capacity)

    def _commit(self, result: Result) -> None:
        if self.scheduler is None:
            return  # from before the last Reset
        if not self.scheduler.expects(result):
            self.reset(
                f"the result of step {result.step} is out of order or of another incarnation"
            )
            return
        self._step_seconds = max(result.gpu_time, 1e-6)
        self._status.gpu_time += result.gpu_time
        self._status.starved_time += result.starved_time
        self.intake.commit(result)


def _asleep_in(control: Control) -> tuple[Part, ...]:
    """A worker takes its memory back before the wake commits, as that is what may fail."""
    waking = control.preparing.asleep if control.preparing else None
    return control.asleep if waking is None else waking


def _incarnation_of(control: Control) -> tuple[object, ...]:
    """All that cannot change within an incarnation."""
    wanted = control.preparing
    attempt_to_wake = wanted.operation if wanted and wanted.asleep is not None else None
    sleep = _asleep_in(control), control.sleep_level, attempt_to_wake
    return control.weights, control.generation, control.recomputed, sleep


def _stage_of(control: Control) -> Stage:
    wanted = control.preparing
    return Stage(wanted.operation, wanted.stage) if wanted and wanted.stage else Stage("", None)
