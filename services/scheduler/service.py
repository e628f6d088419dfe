"""The scheduler process: the loop that joins a Replica to Redis."""

import gc
import logging
import math
import os
import time

import msgspec
import redis

from sluice.services.scheduler.dispatcher import Dispatcher
from sluice.services.scheduler.replica import Replica
from sluice.shared import keys
from sluice.shared.connection import REDIS_DOWN, connect
from sluice.shared.control import decode_control
from sluice.shared.gate import Gate
from sluice.shared.mailbox import Mailbox
from sluice.shared.messages import AbortNamed, Nudge, ReplicaStatus, ToScheduler
from sluice.shared.settings import Settings
from sluice.shared.transfers import TransferStatus

log = logging.getLogger(__name__)

STORE_WAIT_SECONDS = 15  # at the start, for the transfer service, lest the first requests miss


class SchedulerService:
    def __init__(self, client: redis.Redis, settings: Settings) -> None:
        assert settings.redis_url is not None
        self.client = client
        self.name = settings.replica_id
        always_fetch = settings.kv_fetch == "always"
        self.replica = Replica(
            self.name, settings.max_waiting, settings.enable_prefix_caching, always_fetch
        )
        self.replica.transfers.patience = settings.kv_transfer_timeout
        self.gate = Gate(client, self.name)
        self.dispatcher = Dispatcher(self.gate, settings.redis_url, self.name)
        self._store_deadline = math.inf if settings.kv_store else 0.0
        self._assignment = ""

    def run(self) -> None:
        # An earlier scheduler's transfer could write to blocks that this one takes for free.
        while not self.gate.revoke_all():
            log.warning("Waiting for the last scheduler's transfers to end")
            time.sleep(1)
        gc.freeze()
        while True:
            try:
                self._serve(Mailbox(self.client, keys.scheduler_inbox(self.name), ToScheduler))
            except REDIS_DOWN:
                log.warning("Redis does not answer")
                self.replica.start_over()
                time.sleep(1)

    def _serve(self, mailbox: Mailbox) -> None:
        replica, next_beat, announced = self.replica, 0.0, None
        while True:
            replica.transfers.tick(now := time.monotonic())
            if now >= next_beat:
                self._look_around()
                next_beat, announced = now + keys.HEARTBEAT_INTERVAL, None
            to_worker, outputs = replica.take_messages()
            for message in to_worker:
                mailbox.send(keys.worker_inbox(self.name), message)
            for gateway, output in outputs.items():
                mailbox.send(keys.gateway_inbox(gateway), output)
            for transfer in replica.transfers.take_issued():
                self.dispatcher.publish(transfer)
            if (news := replica.news()) != announced:
                announced = news
                self._announce(mailbox, replica.status())
            for received in mailbox.exchange(keys.HEARTBEAT_INTERVAL):
                if type(received) is Nudge:
                    next_beat = 0.0
                elif type(received) is AbortNamed:
                    count = replica.intake.abort(received.names)
                    mailbox.send(keys.abort_counts(received.call), count)
                else:
                    replica.handle(received)

    def _look_around(self) -> None:
        """Read the control state, and the heartbeats of the worker and the transfer service."""
        pipeline = self.client.pipeline(transaction=False)
        pipeline.sadd(keys.REPLICAS, self.name)
        pipeline.mget(
            keys.CONTROL, keys.worker_heartbeat(self.name), keys.transfer_status(self.name)
        )
        control, worker, service = pipeline.execute()[-1]
        self.replica.see_control(decode_control(control))
        self.replica.see_worker(worker)
        transfers = self.replica.transfers
        transfers.see_service(service and msgspec.msgpack.decode(service, type=TransferStatus))
        for transfer in transfers.overdue:
            self.dispatcher.revoke(transfer)

    def _announce(self, mailbox: Mailbox, status: ReplicaStatus) -> None:
        status.pids["scheduler"] = os.getpid()
        if status.ready and self._awaits_store():
            status = msgspec.structs.replace(status, ready=False)
        mailbox.publish(keys.replica_status(self.name), status, keys.HEARTBEAT_TTL)
        if status.assignment.id != self._assignment:
            self._assignment = status.assignment.id
            mailbox.send(keys.transfer_inbox(self.name), Nudge())

    def _awaits_store(self) -> bool:
        transfers = self.replica.transfers
        self._store_deadline = min(self._store_deadline, transfers.now + STORE_WAIT_SECONDS)
        if transfers.service and transfers.service_is_in_step:
            self._store_deadline = 0.0
        return transfers.now < self._store_deadline


def run(settings: Settings) -> None:
    SchedulerService(connect(settings.redis_url), settings).run()
