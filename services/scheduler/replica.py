"""A replica's protocol around the scheduler's core: acceptance, running ahead, and resets. No I/O.

    no worker ──heartbeat──▶ Reset sent ──Ready──▶ running
        ▲                        ▲                    │
        └──── heartbeat gone ────┴─ gap, fault, new worker

A reset forgets the pool but not the requests: they resume from their committed tokens.
"""

import logging
import math
import uuid
from collections import defaultdict

from sluice.services.scheduler.block_keys import root_key
from sluice.services.scheduler.core import Scheduler
from sluice.services.scheduler.request import Request
from sluice.shared.messages import (
    MAX_STEPS_AHEAD,
    Abort,
    Capacity,
    Compiled,
    Delta,
    Fault,
    Output,
    Ready,
    Refusal,
    ReplicaStatus,
    Reset,
    Result,
    Submit,
    ToScheduler,
    ToWorker,
)

log = logging.getLogger(__name__)

QUEUED_SECONDS = 0.003  # work to keep behind the running step, to hide the trip through Redis
MAX_RESETS = 3  # a request that was running in this many may be their cause, so it fails


class Replica:
    def __init__(self, replica: str, max_waiting: int, prefix_caching: bool) -> None:
        self.max_waiting = max_waiting
        self.prefix_caching = prefix_caching
        self.requests: dict[str, Request] = {}  # accepted and not ended, oldest first
        self.scheduler: Scheduler | None = None  # None unless a worker has answered the last Reset
        self._status = ReplicaStatus(replica, uuid.uuid4().hex, ready=False, capacity=None)
        self._worker: bytes | None = None
        self._incarnation = ""
        self._step_seconds = 1.0
        self._to_worker: list[ToWorker] = []
        self._outputs: defaultdict[str, Output] = defaultdict(Output)

    def handle(self, message: ToScheduler) -> None:
        match message:
            case Result():
                self._commit(message)
            case Submit():
                self._submit(message)
            case Abort():
                if (request := self.requests.pop(message.request, None)) and self.scheduler:
                    self.scheduler.remove(request)
            case Compiled() if self.scheduler:
                for request in self.scheduler.grammars.settle(message):
                    self.scheduler.remove(request)
                    self._fail(request, f"The grammar cannot be used: {message.error}")
            case Ready() if self.scheduler is None:
                if message.incarnation == self._incarnation:
                    self._resume(message)
            case Ready():
                self.reset("the worker answered a Reset that was not due")
            case Fault() if self.scheduler:
                self.reset(message.message)

    def see_worker(self, worker: bytes | None) -> None:
        """Take note of the worker's heartbeat."""
        if worker != self._worker:
            self._worker = worker
            self.reset("the worker was replaced" if worker else "the worker's heartbeat stopped")

    def take_messages(self) -> tuple[list[ToWorker], dict[str, Output]]:
        """Plan as far ahead as is useful, and hand over all that is to be sent."""
        ahead = min(1 + math.ceil(QUEUED_SECONDS / self._step_seconds), MAX_STEPS_AHEAD)
        if scheduler := self.scheduler:
            self._to_worker += scheduler.grammars.take_messages()
            preemptions = scheduler.preemptions
            while len(scheduler.in_flight) < ahead and (plan := scheduler.plan()):
                self._to_worker.append(plan)
            self._status.preemptions += scheduler.preemptions - preemptions
        messages = self._to_worker, self._outputs
        self._to_worker, self._outputs = [], defaultdict(Output)
        return messages

    def status(self) -> ReplicaStatus:
        status, scheduler = self._status, self.scheduler
        status.ready = scheduler is not None
        status.running = len(scheduler.running) if scheduler else 0
        status.waiting = len(self.requests) - status.running
        status.used_blocks = scheduler.pool.num_blocks - scheduler.pool.num_free if scheduler else 0
        status.cached_blocks = scheduler.pool.num_cached if scheduler else 0
        return status

    def reset(self, reason: str) -> None:
        if scheduler := self.scheduler:
            log.warning("Resetting the replica: %s", reason)
            for request in scheduler.running.values():
                request.resets += 1
                if request.resets == MAX_RESETS:
                    self._fail(
                        request, f"The replica was reset {MAX_RESETS} times; last, {reason}."
                    )
        self.scheduler, self._incarnation = None, uuid.uuid4().hex
        self._to_worker = [Reset(self._incarnation)] if self._worker else []

    def _resume(self, ready: Ready) -> None:
        root = root_key(ready.weights_digest, ready.cache_layout, generation=0)
        self.scheduler = Scheduler(
            self._incarnation, ready.capacity, root if self.prefix_caching else None
        )
        self._status.capacity = ready.capacity
        for request in list(self.requests.values()):
            request.restart()
            if message := _too_long(request, ready.capacity):
                self._fail(request, message)
            else:
                self.scheduler.add(request)

    def _submit(self, submit: Submit) -> None:
        request, output = Request(submit), self._outputs[submit.gateway]
        if self.scheduler is None:
            output.refused.append(Refusal(request.id, "not_ready", "The model is not ready."))
        elif message := _too_long(request, self.scheduler.capacity):
            output.refused.append(Refusal(request.id, "too_long", message))
        elif self._queue_is_full(self.scheduler):
            message = f"The queue is full: --max-waiting is {self.max_waiting}."
            output.refused.append(Refusal(request.id, "queue_full", message))
        else:
            self.requests[request.id] = request
            self.scheduler.add(request)
            output.accepted.append(request.id)

    def _queue_is_full(self, scheduler: Scheduler) -> bool:
        """A request for which a row is free does not count as waiting, even within a burst."""
        return len(self.requests) >= scheduler.capacity.max_rows + self.max_waiting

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
        for request, delta in self.scheduler.commit(result):
            self._outputs[request.gateway].deltas.append(delta)
            if delta.finish:
                del self.requests[request.id]

    def _fail(self, request: Request, message: str) -> None:
        del self.requests[request.id]
        delta = Delta(request.id, request.num_output, [], [], None, 0, "error", message)
        self._outputs[request.gateway].deltas.append(delta)


def _too_long(request: Request, capacity: Capacity) -> str | None:
    if request.limit <= capacity.max_request_tokens:
        return None
    return (
        f"{request.prompt_length} prompt tokens and {request.params.max_tokens} output tokens are "
        f"more than the {capacity.max_request_tokens} that fit in the context and the KV pool."
    )
