"""The worker process: one thread launches plans, one reports results, one keeps the heartbeat."""

import contextlib
import gc
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event, Thread

import msgspec
import redis

from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.select import select_runtime
from sluice.services.worker.lifecycle import WorkerLifecycle
from sluice.services.worker.protocol import Worker, WorkerReply
from sluice.services.worker.push_link import PushLink
from sluice.services.worker.pushes.receivers import Receivers
from sluice.services.worker.rank_roles import Follower, Leader
from sluice.services.worker.self_check import prove_runtime
from sluice.services.worker.startup import start
from sluice.services.worker.step.runner import LaunchedStep
from sluice.services.worker.tensor_parallel.group import ALONE, RankGroup
from sluice.services.worker.watchdog import RESET_FACTOR, STEP_SECONDS, Watchdog
from sluice.services.worker.weights.siblings import link_sibling_copy
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import RECONNECT_SECONDS, REDIS_DOWN, connect, open_client
from sluice.shared.bus.heartbeats import live_scheduler, live_worker
from sluice.shared.bus.mailbox import Mailbox
from sluice.shared.bus.presence import Presence, taken, wait_for_vacancy
from sluice.shared.drain import Drain
from sluice.shared.garbage import collect_as_usual
from sluice.shared.lora import read_lora_modules
from sluice.shared.model.checkpoint_id import identify_checkpoint
from sluice.shared.protocol.control import CheckpointId, Weights, decode_control
from sluice.shared.protocol.messages import Reset, ToWorker, WorkerBeat
from sluice.shared.settings import Settings
from sluice.shared.telemetry.roster import sign_off

log = logging.getLogger(__name__)


class WorkerService:
    """Connects a Worker to Redis: reads its inbox, sends its replies and keeps its heartbeat."""

    def __init__(
        self,
        client: redis.Redis,
        replica: str,
        worker: Worker,
        step_timeout: float = STEP_SECONDS["cpu"],
        drain_timeout: float = 0,
        checkpoint: CheckpointId | None = None,
        reader: redis.Redis | None = None,
        pushes: PushLink | None = None,
    ) -> None:
        """`reader` is a strict client for the inbox alone. Without one, `client` reads it."""
        self.client = client
        self._reader = reader or client
        self.replica = replica
        self.worker = worker
        self._pushes = pushes
        self._replies: SimpleQueue[WorkerReply | Event] = SimpleQueue()
        self._failure: Exception | None = None
        self.drain = Drain(drain_timeout)
        self._checkpoint = checkpoint
        self._step_timeout = step_timeout
        self._launching, self._collecting = Watchdog(step_timeout), Watchdog(step_timeout)
        self._presence = Presence(client)
        self._losses = 0
        self._is_connected = True
        self._has_left = False

    def run(self) -> None:
        """Handle the scheduler's messages until the replica has drained."""
        mailbox = Mailbox(self._reader, redis_keys.worker_inbox(self.replica), ToWorker)
        with contextlib.suppress(*REDIS_DOWN):
            self._announce()  # before it could take another worker's messages
        for loop in (self._report, self._beat, self._take_pushes):
            Thread(target=self._guard, args=[loop], daemon=True).start()
        while self._failure is None and not self._has_left:
            try:
                messages = mailbox.exchange(redis_keys.HEARTBEAT_INTERVAL)
            except REDIS_DOWN as error:
                self._empty_inbox(error)
                continue
            for message in messages:
                if isinstance(message, Reset):
                    self._wait_for_results()
                self._launching.begin(RESET_FACTOR if isinstance(message, Reset) else 1)
                reply = self.worker.handle(message)
                self._launching.end()
                if isinstance(reply, Future):
                    reply.add_done_callback(lambda done: self._replies.put(done.result()))
                elif reply:
                    self._replies.put(reply)
        if self._failure:
            raise self._failure

    def _wait_for_results(self) -> None:
        """Wait until all launched steps are reported, as a Reset may overwrite what they use."""
        self._replies.put(reported := Event())
        while not reported.wait(redis_keys.HEARTBEAT_INTERVAL):
            if self._failure:
                raise self._failure

    def _report(self) -> None:
        """Collect steps and send replies to the scheduler, forever.

        They share one queue, so a Ready follows every result of the last incarnation.
        """
        inbox = redis_keys.scheduler_inbox(self.replica)
        while True:
            if isinstance(reply := self._replies.get(), Event):
                reply.set()
                continue
            self._collecting.begin()
            message = self.worker.collect(reply) if isinstance(reply, LaunchedStep) else reply
            self._collecting.end()
            try:
                self.client.rpush(inbox, msgspec.msgpack.encode(message))
            except REDIS_DOWN as error:
                self._lost_messages(error)

    def _take_pushes(self) -> None:
        if self._pushes:
            self._pushes.lead(self.client, self._presence.process)

    def _beat(self) -> None:
        """Send heartbeats forever, and exit the process if a step hangs."""
        while True:
            if self._launching.is_overdue() or self._collecting.is_overdue():
                log.error(
                    "The worker hangs: a step has taken over --step-timeout, %g s. It exits.",
                    self._step_timeout,
                )
                sign_off(self.client, f"A step took over --step-timeout, {self._step_timeout:g} s.")
                os._exit(1)  # an orderly exit would wait for the thread that hangs
            with contextlib.suppress(*REDIS_DOWN):
                if self.worker.all_ranks_alive():  # so a stalled rank is taken for a stalled worker
                    self._announce()
            self._has_left |= self.drain.is_overdue
            time.sleep(redis_keys.HEARTBEAT_INTERVAL)

    def _announce(self) -> None:
        """Send one heartbeat, and note if the replica has drained."""
        presence, leaving = self._presence, self.drain.has_begun
        presence.keep()
        if (last := live_worker(self.client, self.replica)) and last.process != presence.process:
            raise taken("worker", self.replica)  # while this one was stalled
        beat = WorkerBeat(
            presence.process, presence.channel, self._losses, leaving, self._checkpoint
        )
        key = redis_keys.worker_heartbeat(self.replica)
        self.client.set(key, msgspec.msgpack.encode(beat), redis_keys.HEARTBEAT_TTL)
        self._is_connected = True
        if leaving:
            status = live_scheduler(self.client, self.replica)
            self._has_left = not status or (
                status.draining and not status.load.running + status.load.waiting
            )

    def _empty_inbox(self, error: Exception) -> None:
        """Wait for Redis, and drop what waits there, as a failover may have put old orders back."""
        while self._failure is None and not self._has_left:
            self._lost_messages(error)
            with contextlib.suppress(*REDIS_DOWN):
                self._reader.delete(redis_keys.worker_inbox(self.replica))
                self._losses += 1  # a Reset may have been among them
                return

    def _lost_messages(self, error: Exception) -> None:
        """Count a Redis failure, which may have lost a plan or a result.

        The count goes into the heartbeat, and the scheduler resets when it changes.
        """
        if self._is_connected:
            log.warning("Lost Redis: %s", error)
        self._is_connected = False
        self._losses += 1
        time.sleep(RECONNECT_SECONDS)

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self._failure = error


def run(settings: Settings, group: RankGroup = ALONE) -> None:
    """Run the worker process, as the only rank or as rank 0."""
    client, replica = connect(settings.redis_url), settings.replica_id
    wait_for_vacancy(lambda: bool(live_worker(client, replica)), "worker", replica)
    control = decode_control(client.get(redis_keys.CONTROL))  # type: ignore[arg-type]
    runtime = select_runtime(settings.runtime, settings.device)
    log.info("Running %s on %s", runtime.name, runtime.device.description)
    with contextlib.suppress(*REDIS_DOWN):  # the import was slow, so there may be newer weights
        control = decode_control(client.get(redis_keys.CONTROL)) or control  # type: ignore[arg-type]
    committed = control.weights if control else None
    # A start on MODEL hashes that as it loads. One on an update has to read it beside the start.
    hashing = ThreadPoolExecutor(1).submit(identify_checkpoint, settings) if committed else None
    link_sibling_copy(settings.weights_folder, committed)
    lifecycle, copies = _start(settings, runtime, group, committed), settings.weights_folder
    for name, source in read_lora_modules(settings.lora_modules).items():
        if lifecycle.adapters and not (control and control.preloaded.get(name) == source):
            lifecycle.adapters.copies.stage(source)  # a gateway loads it; a bad one ends the start
    worker = Worker(lifecycle, copies) if group.size == 1 else Leader(lifecycle, copies, group)
    step_timeout = settings.step_timeout or STEP_SECONDS[runtime.device.kind]
    known = lifecycle.keeper.first_hashes
    checkpoint = hashing.result() if hashing else identify_checkpoint(settings, known)
    assert settings.redis_url is not None
    reader = open_client(settings.redis_url, strict=True)
    receivers = Receivers(runtime, group.rank)
    pushes = PushLink(receivers, group, lifecycle.pushes)
    service = WorkerService(
        client, replica, worker, step_timeout, settings.drain_timeout, checkpoint, reader, pushes
    )
    service.drain.on_sigterm()
    service.run()
    receivers.close()
    lifecycle.keeper.wait_for_disk()
    log.info("Left.")
    sign_off(client)
    os._exit(0)  # steps may still be running, on memory that an orderly exit would free


def follow(settings: Settings, group: RankGroup) -> None:
    """Run the process of a rank other than 0."""
    runtime = select_runtime(settings.runtime, settings.device)
    lifecycle = _start(settings, runtime, group, None)
    Follower(lifecycle, group, PushLink(Receivers(runtime, group.rank), group, None)).run()


def _start(
    settings: Settings, runtime: Runtime, group: RankGroup, committed: Weights | None
) -> WorkerLifecycle:
    collect_as_usual()  # the framework has been imported
    committed = group.gather(committed, Weights | None)[0]
    triton = runtime.device.kind == "cuda"
    lifecycle = start(prove_runtime(settings, runtime, triton), runtime, triton, committed, group)
    gc.freeze()  # a full collection over the framework's objects would stall a step
    return lifecycle
