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

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.cache.block_keys import root_key
from sluice.services.scheduler.cache.costs import Costs
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.cache.transfers import Transfers
from sluice.services.scheduler.handoff.decode_side import DecodeSide
from sluice.services.scheduler.handoff.prefill_side import PrefillSide
from sluice.services.scheduler.incarnations import asleep_in, incarnation_of, stage_of
from sluice.services.scheduler.intake import Intake, named
from sluice.services.scheduler.telemetry.status import report_load, report_transfers
from sluice.shared.protocol.control import TIERS, Control, Prepared
from sluice.shared.protocol.messages import (
    MAX_STEPS_AHEAD,
    Abort,
    Compiled,
    Fault,
    Output,
    Ready,
    Refusal,
    Reset,
    Result,
    Role,
    Submit,
    ToScheduler,
    ToWorker,
    WeightsStaged,
)
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Release, Released, Transferred

log = logging.getLogger(__name__)

QUEUED_SECONDS = 0.003  # work to keep behind the running step, to hide the trip through Redis
MAX_RESETS = 3  # a request that was running in this many faults may be their cause, so it fails


class Replica:
    def __init__(
        self,
        replica: str,
        max_waiting: int,
        prefix_caching: bool,
        always_fetch: bool = False,
        role: Role = "mixed",
    ) -> None:
        self.prefix_caching = prefix_caching
        self.intake = Intake(max_waiting)
        self.transfers = Transfers()
        self.tiers = Tiers(self.transfers, Costs(always_fetch))
        self.offers, self.pulls = (
            PrefillSide(replica, self.transfers),
            DecodeSide(replica, self.transfers),
        )
        self.to_replicas: list[tuple[str, Release | Released]] = []  # for the caller to send
        self.draining = False
        self.control = Control()  # in effect
        self._next_control: Control | None = None
        self._status = ReplicaStatus(replica, uuid.uuid4().hex, False, None, role=role)
        self._root = b""  # of this incarnation's block keys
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
            case Abort():
                self.offers.release(message.request)
            case Transferred():
                self._settle(message)
            case Release():
                answer = Released(message.request, self.offers.release(message.request))
                self.to_replicas.append((message.replica, answer))
            case Released():
                self.pulls.confirm(message, self.intake)
            case Compiled() if self.scheduler:
                for request in self.scheduler.grammars.settle(message):
                    problem = f"The grammar cannot be used: {message.error}"
                    self.intake.end(request, "error", problem).code = "invalid_grammar"
            case WeightsStaged():
                self._staged = message.prepared
            case Ready() if self._ready:
                self.reset("the worker answered a Reset that was not due")
            case Ready() if message.incarnation == self._incarnation:
                self._resume(message)
            case Fault() if self.scheduler:
                self.reset(message.message)

    def see_worker(self, worker: bytes | None) -> None:
        """Take note of the worker's heartbeat.

        No request is blamed: this may be a stall or a drain, and the gateways count the deaths.
        """
        if worker != self._worker:
            self._worker, self._staged = worker, None
            self.transfers.assign(None)  # a dead worker's pool is freed only when nobody maps it
            reason = "the worker was replaced" if worker else "the worker's heartbeat stopped"
            self.reset(reason, blame=False)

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
        self.to_replicas += self.pulls.advance(self.intake, self._root)
        for gateway, offer in self.offers.take():
            self.intake.output_for(gateway).offers.append(offer)
        if scheduler := self.scheduler:
            self._to_worker += scheduler.grammars.take_messages()
            first, preemptions = scheduler.next_step, scheduler.preemptions
            if self.control.paused or self.control.asleep:
                scheduler.rest()
            elif not self._next_control:
                ahead = min(1 + math.ceil(QUEUED_SECONDS / self._step_seconds), MAX_STEPS_AHEAD)
                while len(scheduler.in_flight) < ahead and (plan := scheduler.plan()):
                    self._to_worker.append(plan)
            self._status.stats.preemptions += scheduler.preemptions - preemptions
            self._status.stats.drafts_run += scheduler.drafts.pop("run", 0)
            self._status.stats.drafts_kept += scheduler.drafts.pop("kept", 0)
            self.tiers.offloader.advance(scheduler.next_step - first, idle=not scheduler.in_flight)
        to_worker, self._to_worker = self._to_worker, []
        return to_worker, self.intake.take_outputs()

    def abort(self, names: list[str] | None) -> int:
        """One in the midst of a handoff is ended here too, and counted where it is going."""
        for request in named((held.request for held in self.offers.held.values()), names):
            self.offers.release(request.id)
            self.intake.report(request, "abort")
        return self.intake.abort(names)

    def forget_gateway(self, gateway: str) -> None:
        for request in [r for r in self.intake.requests.values() if r.gateway == gateway]:
            self.intake.drop(request)
        for name in [n for n, held in self.offers.held.items() if held.request.gateway == gateway]:
            self.offers.release(name)

    # Status

    @property
    def is_idle(self) -> bool:
        return not self.intake.requests and not self.offers.held

    def news(self) -> tuple[object, ...]:
        """The part of the status that others wait for, and so is published as it changes."""
        status = self._status
        if (self._ready or not self._worker) and self.transfers.service_is_in_step:
            status.control.revision, status.control.prepared = (
                self.control.revision,
                self._prepared(),
            )
        routing = status.ready, self.draining, self.control.revision
        return (
            *routing,
            status.control.revision,
            status.control.prepared,
            self.transfers.assignment.id,
        )

    def status(self) -> ReplicaStatus:
        self.news()
        report_load(status := self._status, self.intake)
        report_transfers(status, self.transfers)
        status.control.paused, status.control.sleeping = (
            self.control.paused,
            bool(self.control.asleep),
        )
        status.draining, status.control.follows = self.draining, self.control.revision
        status.stats.lost_blocks = self.tiers.offloader.lost_blocks
        status.stats.handoffs = dict(self.pulls.outcomes)
        return status

    def _prepared(self) -> Prepared | None:
        wanted = self.control.preparing
        if wanted is None or (wanted.drain and (self.offers.held or not self.intake.is_drained)):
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
        self.intake.revision = new.revision
        if old.database == new.database:  # what was asked before this process began is done
            if new.aborted != old.aborted:
                self.abort(None)
            self._drop({tier for tier in TIERS if new.cleared.get(tier) != old.cleared.get(tier)})
        self.intake.set_draining(bool(new.preparing and new.preparing.drain))
        is_held_back = self._ready and not self.scheduler and new.origin != old.origin
        if incarnation_of(new) != incarnation_of(old) or is_held_back:
            self._end_incarnation()
        elif self._incarnation and stage_of(new) != stage_of(old):
            self._to_worker.append(stage_of(new))

    def _drop(self, tiers: set[str]) -> None:
        if tiers:
            self.transfers.disown()
            self.tiers.offloader.forget()
            self.offers.withdraw()
        if "device" in tiers and self.scheduler:
            self.scheduler.clear_prefixes()
        if "host" in tiers:
            self.transfers.host.forget()
        if "store" in tiers:
            self.transfers.purge_store(self.control.revision)

    # Incarnations

    def reset(self, reason: str, blame: bool = True) -> None:
        """Something went wrong. The replica takes no request until its worker has answered."""
        if scheduler := self.scheduler:
            log.warning("Resetting the replica: %s", reason)
            for request in list(scheduler.running.values()) if blame else []:
                request.resets += 1
                if request.resets == MAX_RESETS:
                    problem = f"The replica was reset {MAX_RESETS} times; last, {reason}."
                    self.intake.end(request, "error", problem)
        self._status.ready, self._status.stats.pids["worker"] = False, None
        self._end_incarnation()

    def start_over(self) -> None:
        """Outputs may be lost. The gateways see a new instance, and resubmit this one's work."""
        self._end_incarnation()
        self.offers.held.clear()
        self.intake = Intake(self.intake.max_waiting)
        self.intake.revision = self.control.revision
        self.intake.set_draining(bool(self.control.preparing and self.control.preparing.drain))
        self._status.instance = uuid.uuid4().hex
        self.see_worker(None)

    def _end_incarnation(self) -> None:
        self.intake.scheduler = self._incarnation = self._ready = None
        self._to_worker = []
        self.transfers.disown()
        self.offers.withdraw()
        if asleep_in(self.control):
            self.transfers.assign(None)

    def _send_reset(self) -> None:
        control, asleep = self.control, asleep_in(self.control)
        if asleep and not self.transfers.service_is_in_step:
            return  # the pool cannot be freed while it is mapped
        self._incarnation = uuid.uuid4().hex
        self._to_worker.append(
            Reset(self._incarnation, control.weights, asleep, control.sleep_level)
        )
        if control.revision:
            self._to_worker.append(stage_of(control))

    def _resume(self, ready: Ready) -> None:
        control, status = self.control, self._status
        self._ready, status.capacity, status.stats.pids["worker"] = ready, ready.capacity, ready.pid
        status.ready = bool(control.asleep) or not ready.wake_error
        weights = control.weights
        self.intake.weight_version = weights.version if weights else ready.weights_digest
        status.model, status.origin = ready.model, None if weights else ready.weights_digest
        status.deterministic = ready.deterministic
        has_wrong_weights = status.origin and control.origin not in (None, status.origin)
        if asleep_in(control) or ready.wake_error or has_wrong_weights:
            return
        root = self._root = root_key(ready.weights_digest, ready.cache_layout, control.generation)
        scheduler = Scheduler(
            ready.incarnation, ready.capacity, root if self.prefix_caching else None, self.tiers
        )
        self.transfers.assign(ready.pool if self.prefix_caching else None)
        self.tiers.bind(scheduler.pool, ready.capacity.block_size, ready.pool)
        self.intake.hand_to(scheduler)

    # Requests

    def _submit(self, submit: Submit) -> None:
        capacity, accepted_at = self._status.capacity, submit.accepted_at
        if submit.instance not in ("", self._status.instance):
            return  # its gateway will see the new instance, and send it again
        if self.control.asleep and accepted_at is None:
            self.intake.refuse(submit, Refusal(submit.request, "asleep", "The model is asleep."))
        elif capacity is None or not self._status.ready or self.draining:
            refusal = Refusal(submit.request, "not_ready", "The model is not ready.")
            self.intake.refuse(submit, refusal)
        else:
            self.intake.submit(submit, capacity)
        if (request := self.intake.requests.get(submit.request)) and accepted_at is not None:
            if submit.offer:
                self.pulls.add(request, submit.offer, self.scheduler)
            if accepted_at < self.control.aborted:  # it was between replicas when all were aborted
                self.intake.end(request, "abort")

    def _settle(self, result: Transferred) -> None:
        pending = self.transfers.pending.get(result.ticket)
        if pending is None or pending.transfer.kind not in ("pull", "export", "import"):
            self.tiers.settle(result)
            return
        self.transfers.end(result)
        self.offers.settle(pending, result)
        self.pulls.settle(pending, result, self.intake)
        pending.release()

    def _commit(self, result: Result) -> None:
        if self.scheduler is None:
            return  # from before the last Reset
        if not self.scheduler.expects(result):
            self.reset(
                f"the result of step {result.step} is out of order or of another incarnation"
            )
            return
        self._step_seconds = max(result.gpu_time, 1e-6)
        self._status.stats.gpu_time += result.gpu_time
        self._status.stats.starved_time += result.starved_time
        kept = self.offers.keep(self.scheduler) if self._status.role == "prefill" else []
        due = self.intake.commit(result)
        self.offers.make(kept, due, self._root, self.scheduler.capacity.block_size)
