"""The worker process: one thread launches plans, one reports results, one keeps the heartbeat."""

import contextlib
import gc
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

import msgspec
import redis

from sluice.kernels.rows import PlanError
from sluice.kernels.runtime.select import select_runtime
from sluice.services.worker.engine import Engine
from sluice.services.worker.runner import Launched
from sluice.services.worker.startup import start
from sluice.shared import keys
from sluice.shared.connection import REDIS_DOWN, connect
from sluice.shared.control import decode_control
from sluice.shared.mailbox import Mailbox
from sluice.shared.messages import (
    Compile,
    Compiled,
    Fault,
    Forget,
    Plan,
    Ready,
    Reset,
    Stage,
    Staged,
    ToWorker,
)
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

Reply = Launched | Ready | Staged | Compiled | Fault


class Worker:
    """Holds plans to the order of their incarnation. It does no I/O."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._incarnation: str | None = None  # None: run nothing until the next Reset
        self._next_step = 0

    def handle(self, message: ToWorker) -> Reply | Future[Any] | None:
        engine = self.engine
        if isinstance(message, Reset):
            self._incarnation, self._next_step = message.incarnation, 0
            return engine.reset(message)
        if isinstance(message, Stage):
            return engine.keeper.stage(message)
        if self._incarnation is None:
            return None
        if isinstance(message, Compile):
            return engine.grammars.compile(message)
        if isinstance(message, Forget):
            engine.grammars.forget(message.grammar)
            return None
        try:
            return self._launch(message)
        except PlanError as error:
            self._incarnation = None
            return Fault(f"the worker refused step {message.step}: {error}")

    def _launch(self, plan: Plan) -> Launched:
        if plan.incarnation != self._incarnation:
            raise PlanError("it belongs to another incarnation")
        if plan.step != self._next_step:
            raise PlanError(f"step {self._next_step} comes first")
        self._next_step += 1
        return self.engine.runner.launch(plan)


class WorkerService:
    def __init__(self, client: redis.Redis, replica: str, worker: Worker) -> None:
        self.client = client
        self.replica = replica
        self.worker = worker
        self._replies: SimpleQueue[Reply | Event] = SimpleQueue()
        self._failure: Exception | None = None
        self._id = uuid.uuid4().hex

    def run(self) -> None:
        mailbox = Mailbox(self.client, keys.worker_inbox(self.replica), ToWorker)
        for loop in (self._report, self._beat):
            Thread(target=self._guard, args=[loop], daemon=True).start()
        while self._failure is None:
            try:
                messages = mailbox.exchange(keys.HEARTBEAT_INTERVAL)
            except REDIS_DOWN:
                self._lost_messages()
                continue
            for message in messages:
                if isinstance(message, Reset):
                    self._wait_for_results()
                reply = self.worker.handle(message)
                if isinstance(reply, Future):
                    reply.add_done_callback(lambda done: self._replies.put(done.result()))
                elif reply:
                    self._replies.put(reply)
        raise self._failure

    def _wait_for_results(self) -> None:
        """A Reset may overwrite or free what the steps before it use."""
        self._replies.put(reported := Event())
        while not reported.wait(keys.HEARTBEAT_INTERVAL):
            if self._failure:
                raise self._failure

    def _report(self) -> None:
        """One queue for all replies, so a Ready follows every result of the last incarnation."""
        inbox = keys.scheduler_inbox(self.replica)
        while True:
            if isinstance(reply := self._replies.get(), Event):
                reply.set()
                continue
            message = (
                self.worker.engine.runner.collect(reply) if isinstance(reply, Launched) else reply
            )
            try:
                self.client.rpush(inbox, msgspec.msgpack.encode(message))
            except REDIS_DOWN:
                self._lost_messages()

    def _beat(self) -> None:
        while True:
            with contextlib.suppress(*REDIS_DOWN):
                self.client.set(keys.worker_heartbeat(self.replica), self._id, keys.HEARTBEAT_TTL)
            time.sleep(keys.HEARTBEAT_INTERVAL)

    def _lost_messages(self) -> None:
        """A plan or a result may be gone. To the scheduler, a new id is a new worker: it resets."""
        log.warning("Redis does not answer")
        self._id = uuid.uuid4().hex
        time.sleep(1)

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self._failure = error


def run(settings: Settings) -> None:
    client = connect(settings.redis_url)
    runtime = select_runtime(settings.runtime, settings.device)
    log.info("Running %s on %s", runtime.name, runtime.device.description)
    control = decode_control(client.get(keys.CONTROL))  # type: ignore[arg-type]
    committed = control.weights if control else None
    engine = start(settings, runtime, runtime.device.kind == "cuda", committed)
    gc.freeze()  # a full collection over the framework's objects would stall a step
    WorkerService(client, settings.replica_id, Worker(engine)).run()
