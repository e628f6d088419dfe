"""The stage process: the loop that joins a scheduler and a runner to Redis."""

import contextlib
import inspect
import logging
import os
import signal
import threading
import time
import uuid

import msgspec
import redis

from sluice.services.stages.model import StageModel
from sluice.services.stages.runner import StageRunner
from sluice.services.stages.scheduler import StageScheduler
from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.connection import REDIS_DOWN, connect
from sluice.shared.bus.mailbox import BATCH
from sluice.shared.bus.presence import Presence
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import StageConfig, choose_stage, resolve
from sluice.shared.protocol import stages
from sluice.shared.protocol.control import decode_control
from sluice.shared.protocol.stages import StageStatus, ToStage
from sluice.shared.settings import Settings
from sluice.shared.telemetry.logs import about
from sluice.shared.telemetry.roster import sign_off
from sluice.shared.telemetry.setup import start_tracing
from sluice.shared.telemetry.spans import Tracer

log = logging.getLogger(__name__)

HUNG_SECONDS = 600  # of one step
SWEEP_SECONDS = 1
RETRY_SECONDS = 0.2
NOTICE_SECONDS = 3 * redis_keys.HEARTBEAT_INTERVAL  # for the gateways to hear that it leaves


class StageService:
    """The main loop of one stage: receives chunks from Redis, runs a step, sends results."""

    def __init__(
        self, url: str | None, name: str, replica: str, model: StageModel, tracer: Tracer
    ) -> None:
        self._client, self._beat_client = connect(url, strict=True), connect(url)
        self._name, self._replica = name, replica
        self._runner = StageRunner(model)
        self._scheduler = StageScheduler(name, takes_prewarm=self._runner.takes_prewarm)
        self._status = StageStatus(uuid.uuid4().hex, uuid.uuid4().hex, os.getpid(), 0, model.voices)
        self._presence = Presence(self._beat_client)
        self._decode = msgspec.msgpack.Decoder(ToStage).decode
        self._tracer = tracer
        self._redis_was_emptied = False
        self._progress = time.monotonic()
        self._next_sweep = 0.0

    def run(self) -> None:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        while True:
            self._progress = time.monotonic()
            try:
                self._send_and_receive()
                self._sweep()
            except REDIS_DOWN:
                self._start_over()
            if self._redis_was_emptied:
                self._start_over()
            self._step()

    def leave(self) -> None:
        """End on SIGTERM, once the gateways know that this is no death."""
        self._status.leaving = True
        time.sleep(NOTICE_SECONDS)
        sign_off(self._beat_client)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def _step(self) -> None:
        scheduler = self._scheduler
        step = scheduler.schedule()
        if (chunk := step.chunk) is None:
            self._runner.run(step)
            return
        trace, began = scheduler.requests[chunk.request].placeholder.trace, time.monotonic()
        try:
            with self._tracer.span(self._name, trace, "consumer") as span:
                span.set({"sluice.chunk": chunk.index, "sluice.attempt": chunk.attempt})
                if isinstance(made := self._runner.run(step), bytes):
                    scheduler.commit(chunk, made)
                else:
                    scheduler.put_back(chunk, made)
        except Exception as error:
            expected, subject = isinstance(error, SluiceError), about(chunk.request, trace)
            log.error("A chunk failed: %s", error, exc_info=not expected, extra=subject)
            scheduler.fail(chunk, str(error) if expected else "Its log has the cause.")
        scheduler.charge(step, time.monotonic() - began)

    def _send_and_receive(self) -> None:
        """Send the answers, and take what has come. Block only if there is nothing to do."""
        scheduler, inbox = self._scheduler, stages.inbox_key(self._status.incarnation)
        pipeline = self._client.pipeline(transaction=False)
        for gateway, answer in scheduler.take_answers():
            inboxes.push(pipeline, stages.answers_key(gateway), msgspec.msgpack.encode(answer))
        if scheduler.has_step or (self._runner.wants_idle_steps and not scheduler.paused):
            pipeline.echo("")
        else:
            pipeline.blpop([inbox], redis_keys.HEARTBEAT_INTERVAL)
        pipeline.lpop(inbox, BATCH)
        pipeline.get(redis_keys.CONTROL)
        *_, first, rest, control = pipeline.execute()
        if control := decode_control(control):
            scheduler.paused, scheduler.drained = control.paused, control.drained
        for data in ([first[1]] if first else []) + (rest or []):
            try:
                scheduler.handle(self._decode(data))
            except msgspec.DecodeError as error:
                log.error("Dropped a message that this version cannot read: %s", error)

    def _sweep(self) -> None:
        """Let go of the requests of dead gateways."""
        requests = self._scheduler.requests
        if not requests or time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + SWEEP_SECONDS
        gateways = {queued.placeholder.gateway for queued in requests.values()}
        dead = {name for name in gateways if not self._client.exists(stages.lease_key(name))}
        for request, queued in list(requests.items()):
            if queued.placeholder.gateway in dead:
                self._scheduler.lose(request)

    def _start_over(self) -> None:
        """A message may be lost, so forget every request, and say so by a new incarnation."""
        self._redis_was_emptied = False
        if self._scheduler.requests:
            log.warning("Lost Redis. Gateways will send their requests again.")
        for request in list(self._scheduler.requests):
            self._scheduler.lose(request)
        self._scheduler.take_answers()
        self._status.incarnation = uuid.uuid4().hex
        time.sleep(RETRY_SECONDS)

    def _beat(self) -> None:
        """Send heartbeats from a thread, as one step may take longer than a heartbeat lasts."""
        key = stages.status_key(self._name, self._replica)
        has_joined = False
        while time.monotonic() - self._progress < HUNG_SECONDS:
            with contextlib.suppress(redis.RedisError):
                self._presence.keep()
            self._status.presence = self._presence.channel
            self._status.requests = len(self._scheduler.requests)
            pipeline = self._beat_client.pipeline(transaction=False)
            pipeline.set(key, msgspec.msgpack.encode(self._status), redis_keys.HEARTBEAT_TTL)
            inboxes.keep(pipeline, stages.inbox_key(self._status.incarnation))
            pipeline.sadd(stages.members_key(self._name), self._replica)
            with contextlib.suppress(redis.RedisError):
                if pipeline.execute()[-1] and has_joined:
                    self._redis_was_emptied = True  # the loop, if busy, saw no error
                has_joined = True
            time.sleep(redis_keys.HEARTBEAT_INTERVAL)
        log.error("One step has taken %d s, so the stage counts as hung, and exits.", HUNG_SECONDS)
        os._exit(1)


def build_model(stage: StageConfig) -> StageModel:
    kind = resolve(stage.model, stage)
    if not (isinstance(kind, type) and issubclass(kind, StageModel)):
        raise SluiceError(f"The stage {stage.name} names {stage.model}, which is no StageModel.")
    try:
        inspect.signature(kind).bind(**stage.options)
    except TypeError as error:
        raise SluiceError(f"The stage {stage.name} has bad options: {error}.") from error
    return kind(**stage.options)


def run(settings: Settings, name: str | None = None) -> None:
    stage = choose_stage(settings, name)
    model = build_model(stage)
    log.info("The %s stage is ready", stage.name)
    tracer = start_tracing("stage", settings)
    service = StageService(settings.redis_url, stage.name, settings.replica_id, model, tracer)
    signal.signal(signal.SIGTERM, lambda *_: service.leave())
    service.run()
