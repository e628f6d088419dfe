"""One replica's scheduler with no I/O: it takes messages, and gives those that are to be sent."""

import math
import uuid

from sluice.services.scheduler.batching.scheduler import Scheduler
from sluice.services.scheduler.cache.costs import Costs
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.cache.transfers import Transfers
from sluice.services.scheduler.control import ControlFollower
from sluice.services.scheduler.events import SchedulerObserver
from sluice.services.scheduler.handoff.decode_side import DecodeSide
from sluice.services.scheduler.handoff.prefill_side import PrefillSide
from sluice.services.scheduler.incarnations import Incarnations
from sluice.services.scheduler.intake import Intake
from sluice.services.scheduler.telemetry.status import report_load, report_tiers
from sluice.shared.protocol.attachments import Loaded
from sluice.shared.protocol.messages import (
    MAX_STEPS_AHEAD,
    Abort,
    Fault,
    Output,
    Ready,
    Refusal,
    Result,
    Role,
    Submit,
    ToScheduler,
    ToWorker,
    WeightsStaged,
)
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Release, Released, Transferred

QUEUED_SECONDS = 0.003  # work to keep behind the running step, to hide the trip through Redis


class Replica:
    """Passes each message to the part that it is for, and keeps a few steps planned ahead."""

    def __init__(
        self,
        replica: str,
        max_waiting: int,
        prefix_caching: bool,
        always_fetch: bool = False,
        role: Role = "mixed",
        observer: SchedulerObserver | None = None,
    ) -> None:
        status = self._status = ReplicaStatus(replica, uuid.uuid4().hex, False, None, role=role)
        self.intake = Intake(max_waiting, observer or SchedulerObserver())
        self.transfers = Transfers()
        self.tiers = Tiers(self.transfers, Costs(always_fetch))
        self.prefill_side = PrefillSide(replica, self.transfers, self.intake)
        self.decode_side = DecodeSide(replica, self.tiers, self.intake)
        parts = self.intake, self.tiers, self.prefill_side
        self.incarnations = Incarnations(status, *parts, prefix_caching)
        self.control = ControlFollower(status.control, self.incarnations, *parts)
        self.to_replicas: list[tuple[str, Release | Released]] = []  # for the caller to send
        self.draining = False
        self._step_seconds = 1.0

    @property
    def scheduler(self) -> Scheduler | None:
        return self.intake.scheduler

    @property
    def is_idle(self) -> bool:
        return not self.intake.requests and not self.prefill_side.held

    def handle(self, message: ToScheduler) -> None:
        match message:
            case Result():
                self._commit(message)
            case Submit():
                self._submit(message)
            case Abort() if request := self.intake.requests.get(message.request):
                self.intake.drop(request)
            case Abort():
                self.prefill_side.release(message.request)
            case Transferred():
                self._end_transfer(message)
            case Release():
                answer = Released(message.request, self.prefill_side.release(message.request))
                self.to_replicas.append((message.replica, answer))
            case Released():
                self.decode_side.confirm(message)
            case Loaded() if self.scheduler:
                for request, problem, code in self.scheduler.attachments.see_loaded(message):
                    self.intake.end(request, "error", problem).code = code
            case WeightsStaged():
                self.incarnations.staged = message.prepared
            case Ready():
                self.incarnations.see_ready(message)
            case Fault() if self.scheduler:
                self.incarnations.reset(message.message)

    def take_messages(self) -> tuple[list[ToWorker], dict[str, Output]]:
        """Plan as far ahead as is useful. Return what is to go to the worker and the gateways."""
        self.control.apply_if_due()
        self.incarnations.send_reset_if_due()
        self.to_replicas += self.decode_side.advance(self.incarnations.root_key)
        self.prefill_side.advance()
        to_worker, self.incarnations.outbox = self.incarnations.outbox, []
        if self.scheduler:
            to_worker += self._plan_ahead(self.scheduler)
        self.prefill_side.offer_settled()
        self.control.acknowledge()
        return to_worker, self.intake.take_outputs()

    def abort(self, names: list[str] | None) -> int:
        """End the requests that have any of these names, or all. Return how many there were.

        One in the midst of a handoff is ended here too, and counted where it is going.
        """
        self.prefill_side.abort(names)
        return self.intake.abort(names)

    def forget_gateway(self, gateway: str) -> None:
        for request in [r for r in self.intake.requests.values() if r.gateway == gateway]:
            self.intake.drop(request)
        self.prefill_side.forget_gateway(gateway)

    def start_over(self) -> None:
        """Drop every request, as outputs may be lost. The gateways resubmit to the new instance."""
        self.incarnations.end()
        self.prefill_side.held.clear()
        self.intake.clear()
        self._status.instance = uuid.uuid4().hex
        self.incarnations.see_worker(None)

    def status(self) -> ReplicaStatus:
        report_load(status := self._status, self.intake)
        report_tiers(status, self.tiers)
        status.draining, status.stats.handoffs = self.draining, dict(self.decode_side.outcomes)
        return status

    @property
    def awaited_status(self) -> tuple[object, ...]:
        """The part of the status that others wait for, and so is published as it changes."""
        status, progress = self._status, self._status.control
        control = progress.follows, progress.revision, progress.prepared
        return status.ready, self.draining, *control, self.transfers.assignment.id

    def _plan_ahead(self, scheduler: Scheduler) -> list[ToWorker]:
        messages: list[ToWorker] = [*scheduler.attachments.take_orders()]
        first, control = scheduler.next_step, self.control.current
        if control.paused or control.asleep:
            scheduler.rest()
        elif self.incarnations.ready and not self.control.is_changing:
            ahead = min(1 + math.ceil(QUEUED_SECONDS / self._step_seconds), MAX_STEPS_AHEAD)
            while len(scheduler.in_flight) < ahead and (plan := scheduler.plan()):
                messages.append(plan)
        messages += scheduler.attachments.take_orders()  # for the requests that were passed over
        while scheduler.attachments.rooms.wanted:
            request, wanted = scheduler.attachments.rooms.wanted.pop(0)
            self.intake.output_for(request.gateway).wanted.append(wanted)
        self.tiers.offloader.advance(scheduler.next_step - first, idle=not scheduler.in_flight)
        return messages

    def _submit(self, submit: Submit) -> None:
        status, control, accepted_at = self._status, self.control.current, submit.accepted_at
        if submit.instance not in ("", status.instance):
            return  # its gateway will see the new instance, and send it again
        if control.asleep and accepted_at is None:
            self.intake.refuse(submit, Refusal(submit.request, "asleep", "The model is asleep."))
        elif status.capacity is None or not status.ready or self.draining:
            refusal = Refusal(submit.request, "not_ready", "The model is not ready.")
            self.intake.refuse(submit, refusal)
        else:
            self.intake.submit(submit, status.capacity)
        if (request := self.intake.requests.get(submit.request)) and accepted_at is not None:
            if submit.offer:
                self.decode_side.add(request, submit.offer)
            if accepted_at < control.aborted:  # it was between replicas when all were aborted
                self.intake.end(request, "abort")

    def _end_transfer(self, result: Transferred) -> None:
        if (pending := self.transfers.end(result)) is None:
            return
        self.intake.observer.transferred(pending.transfer, result, pending.awaited)
        if pending.transfer.kind == "export":
            self.prefill_side.end_export(pending, result)
        elif pending.transfer.kind in ("pull", "import"):
            self.decode_side.end_copy(pending, result)
        else:
            self.tiers.end_transfer(pending, result)
        pending.release()

    def _commit(self, result: Result) -> None:
        if (scheduler := self.scheduler) is None:
            return  # from before the last Reset
        if not scheduler.expects(result):
            problem = f"the result of step {result.step} is out of order or of another incarnation"
            self.incarnations.reset(problem)
            return
        if scheduler.in_flight[0].tokens:  # and not only snapshots
            self._step_seconds = max(result.gpu_time, 1e-6)
        committed = scheduler.commit(result)
        self.intake.deliver(committed)
        for request, blocks in committed.prefilled:
            self.prefill_side.offer(request, blocks, scheduler, self.incarnations.root_key)
