"""The scheduler process: the loop that joins a Replica to Redis."""

import logging
import math
import os
import time

import msgspec
import redis

from sluice.services.scheduler.cache.task_publisher import TaskPublisher
from sluice.services.scheduler.replica import Replica
from sluice.services.scheduler.telemetry.spans import RequestTracer
from sluice.services.scheduler.worker_liveness import WorkerLiveness
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import RECONNECT_SECONDS, REDIS_DOWN, connect, open_client
from sluice.shared.bus.gate import NOW, Gate
from sluice.shared.bus.heartbeats import (
    decode_status,
    decode_worker_beat,
    live_scheduler,
    read_header,
)
from sluice.shared.bus.mailbox import Mailbox
from sluice.shared.bus.presence import Presence, is_present, taken, wait_for_vacancy
from sluice.shared.drain import Drain
from sluice.shared.garbage import collect_as_usual
from sluice.shared.protocol.control import CheckpointId, decode_control
from sluice.shared.protocol.messages import AbortNamed, Nudge, Plan, Submit, ToScheduler
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import TransferStatus
from sluice.shared.protocol.version import PROTOCOL_VERSION, version_problem
from sluice.shared.settings import Settings
from sluice.shared.telemetry.setup import start_tracing

log = logging.getLogger(__name__)

STORE_WAIT_SECONDS = 15  # at the start, for the transfer service, lest the first requests miss
# The gateways with a heartbeat, and those whose heartbeat lapsed no more than ARGV[1] seconds ago.
GATEWAYS = """
local function between(low, high) return redis.call('ZRANGEBYSCORE', KEYS[1], low, high) end
return {between(now, '+inf'), between(now - ARGV[1], now)}
"""


class SchedulerService:
    """Feeds a Replica from Redis, sends what it has to say, and keeps its heartbeat."""

    def __init__(self, client: redis.Redis, settings: Settings) -> None:
        assert settings.redis_url is not None
        self.client = client
        self.name = settings.replica_id
        always_fetch = settings.kv_fetch == "always"
        caching, role = settings.enable_prefix_caching, settings.replica_role
        self.tracer = tracer = start_tracing("scheduler", settings)
        self._spans = RequestTracer(tracer, self.name) if tracer.enabled else None
        self.replica = Replica(
            self.name, settings.max_waiting, caching, always_fetch, role, self._spans
        )
        self.drain = Drain(settings.drain_timeout)
        self.replica.transfers.patience = settings.kv_transfer_timeout
        self.gate = Gate(open_client(settings.redis_url, strict=True), self.name)
        self.publisher = TaskPublisher(self.gate, settings.redis_url, self.name)
        self._store_deadline = math.inf if settings.kv_store else 0.0
        self._assignment = ""
        self._presence = Presence(client)
        self._is_announced = False
        self._worker = WorkerLiveness(client)
        self._checkpoint: CheckpointId | None = None  # of the last worker
        self._problem: str | None = None
        self._gateways: set[str] = set()  # those that have sent requests, and keep a heartbeat

    def run(self) -> None:
        """Serve until SIGTERM, and return once the replica has drained."""
        wait_for_vacancy(
            lambda: bool(live_scheduler(self.client, self.name)), "scheduler", self.name
        )
        # An earlier scheduler's transfer could write to blocks that this one takes for free.
        while not self.gate.revoke_all() and not self.drain.has_begun:
            log.warning("Waiting for the last scheduler's transfers to end")
            time.sleep(1)
        collect_as_usual()
        while not (self.drain.has_begun and self.replica.is_idle):
            try:
                self._serve(
                    Mailbox(self.client, redis_keys.scheduler_inbox(self.name), ToScheduler)
                )
                return
            except REDIS_DOWN as error:
                self._start_over(f"Lost Redis: {str(error).rstrip('.')}")
                self._worker.forget()
                time.sleep(RECONNECT_SECONDS)

    def _start_over(self, reason: str) -> None:
        if self._is_announced:
            log.warning("%s. The gateways resubmit this replica's requests.", reason)
        self._is_announced = False
        self.replica.start_over()

    def _serve(self, mailbox: Mailbox) -> None:
        replica, next_beat, announced = self.replica, 0.0, None
        while True:
            replica.transfers.tick(now := time.monotonic())
            if now >= next_beat:
                self._read_heartbeats()
                next_beat, announced = now + redis_keys.HEARTBEAT_INTERVAL, None
            self._send(mailbox)
            if (news := replica.awaited_status) != announced:
                announced = news
                self._announce(mailbox, replica.status())
            if self.drain.has_begun and (replica.is_idle or self.drain.is_overdue):
                mailbox.flush()
                log.info("Left, with %d requests to move on.", len(replica.intake.requests))
                return
            messages = mailbox.exchange(redis_keys.HEARTBEAT_INTERVAL)
            self._is_announced = True
            for received in messages:
                if type(received) is Nudge:
                    next_beat = 0.0
                elif type(received) is AbortNamed:
                    mailbox.send(
                        redis_keys.abort_counts(received.call), replica.abort(received.names)
                    )
                    next_beat = 0.0
                else:
                    if type(received) is Submit and received.instance:
                        self._gateways.add(received.gateway)
                    replica.handle(received)

    def _send(self, mailbox: Mailbox) -> None:
        """Let the replica plan, and queue all that it has to say."""
        replica, spans = self.replica, self._spans
        to_worker, outputs = replica.take_messages()
        for message in to_worker:
            packed = message.packed() if isinstance(message, Plan) else message
            mailbox.send_first(redis_keys.worker_inbox(self.name), packed)
        for gateway, output in outputs.items():  # second, so that a Content follows its Load
            mailbox.send(redis_keys.gateway_inbox(gateway), output)
        while replica.to_replicas:
            peer, note = replica.to_replicas.pop(0)
            mailbox.send(redis_keys.scheduler_inbox(peer), note)
        for transfer in replica.transfers.take_issued():
            self.publisher.publish(spans.with_wait_span(transfer) if spans else transfer)

    def _read_heartbeats(self) -> None:
        """Read the control state, and the heartbeats of the other services and its own."""
        self._presence.keep()
        beats = redis_keys.replica_status, redis_keys.worker_heartbeat, redis_keys.transfer_status
        pipeline = self.client.pipeline(transaction=False)
        pipeline.eval(
            NOW + GATEWAYS,
            1,
            redis_keys.GATEWAYS,
            redis_keys.GATEWAY_STALL_SECONDS - redis_keys.HEARTBEAT_TTL,
        )
        pipeline.mget(redis_keys.CONTROL, *(key(self.name) for key in beats))
        gateways, (control, own, worker, service) = pipeline.execute()
        self._see_own(decode_status(own) if own else None)
        if self._see_versions({"worker": worker, "cache_transfer": service}):
            worker = service = None
        self.replica.control.see(decode_control(control))
        self._see_worker(worker)
        self._see_gateways(*({name.decode() for name in names} for names in gateways))
        transfers = self.replica.transfers
        status = service and msgspec.msgpack.decode(service, type=TransferStatus)
        if status and status.process.has_exited():  # its heartbeat would last for seconds yet
            transfers.give_up_on(status.process)
            status = None
        transfers.see_service(status)
        for transfer in transfers.overdue:
            self.publisher.revoke(transfer)

    def _see_own(self, status: ReplicaStatus | None) -> None:
        """Start over if this scheduler's heartbeat lapsed in a stall, or exit for a successor."""
        other = status.presence if status and status.presence != self._presence.channel else ""
        if other and is_present(self.client, other):
            raise taken("scheduler", self.name)
        if self._is_announced and (status is None or other):
            self._start_over("The heartbeat has lapsed")

    def _see_versions(self, beats: dict[str, bytes | None]) -> bool:
        """True if one of the replica's services speaks another protocol version."""
        versions = {name: read_header(beat).protocol for name, beat in beats.items() if beat}
        others = (item for item in versions.items() if item[1] != PROTOCOL_VERSION)
        problem = next((version_problem(*other, "scheduler") for other in others), None)
        if problem and problem != self._problem:
            log.warning("Replica %s cannot serve. %s", self.name, problem)
        self._problem = problem
        return problem is not None

    def _see_gateways(self, beating: set[str], silent: set[str]) -> None:
        """Drop the requests of dead gateways. One that is silent but subscribed is only stalled."""
        for gateway in self._gateways - beating:
            if gateway not in silent or not is_present(self.client, redis_keys.presence(gateway)):
                self._gateways.remove(gateway)
                self.replica.forget_gateway(gateway)

    def _see_worker(self, beat: bytes | None) -> None:
        new = self._worker.see(decode_worker_beat(beat) if beat else None)
        self._checkpoint = new.checkpoint if new else self._checkpoint
        self.replica.incarnations.see_worker(
            f"{new.process} {new.losses}".encode() if new else None
        )
        self.replica.draining = self.drain.has_begun or bool(new and new.leaving)

    def _announce(self, mailbox: Mailbox, status: ReplicaStatus) -> None:
        status.stats.pids["scheduler"] = os.getpid()
        status.process, status.presence = self._presence.process, self._presence.channel
        status.deaths, status.problem = self._worker.deaths, self._problem
        if status.ready:  # until then, `origin` is still the last worker's
            status.checkpoint = self._checkpoint
        if status.ready and self._awaits_store():
            status = msgspec.structs.replace(status, ready=False)
        mailbox.publish(redis_keys.replica_status(self.name), status, redis_keys.HEARTBEAT_TTL)
        mailbox.enrol(redis_keys.REPLICAS, self.name)
        if status.transfers.assignment.id != self._assignment:
            self._assignment = status.transfers.assignment.id
            mailbox.send(redis_keys.transfer_inbox(self.name), Nudge())

    def _awaits_store(self) -> bool:
        transfers = self.replica.transfers
        self._store_deadline = min(self._store_deadline, transfers.now + STORE_WAIT_SECONDS)
        if transfers.service and transfers.service_is_in_step:
            self._store_deadline = 0.0
        return transfers.now < self._store_deadline


def run(settings: Settings) -> None:
    service = SchedulerService(connect(settings.redis_url, strict=True), settings)
    service.drain.on_sigterm()
    service.run()
    service.tracer.flush()
