"""The scheduler process: the loop that joins a Replica to Redis."""

import gc
import logging
import time

import msgspec
import redis

from sluice.services.scheduler.replica import Replica
from sluice.shared import keys
from sluice.shared.connection import REDIS_DOWN, connect
from sluice.shared.mailbox import Mailbox
from sluice.shared.messages import ToScheduler
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    client = connect(settings.redis_url)
    gc.freeze()
    while True:
        try:
            _serve(client, settings)
        except REDIS_DOWN:
            # Outputs may be lost, so start over as a new instance: the gateways see that, and end
            # this one's requests with an error.
            log.warning("Redis does not answer")
            time.sleep(1)


def _serve(client: redis.Redis, settings: Settings) -> None:
    name = settings.replica_id
    replica = Replica(name, settings.max_waiting, settings.enable_prefix_caching)
    mailbox = Mailbox(client, keys.scheduler_inbox(name), ToScheduler)
    next_beat, announced = 0.0, False
    while True:
        if time.monotonic() >= next_beat or announced != (replica.scheduler is not None):
            announced = _beat(client, name, replica)
            next_beat = time.monotonic() + keys.HEARTBEAT_INTERVAL
        to_worker, outputs = replica.take_messages()
        for message in to_worker:
            mailbox.send(keys.worker_inbox(name), message)
        for gateway, output in outputs.items():
            mailbox.send(keys.gateway_inbox(gateway), output)
        for message in mailbox.exchange(keys.HEARTBEAT_INTERVAL):
            replica.handle(message)


def _beat(client: redis.Redis, name: str, replica: Replica) -> bool:
    """Publish the replica's status and look at the worker's. Return the readiness announced."""
    status = replica.status()
    pipeline = client.pipeline(transaction=False)
    pipeline.sadd(keys.REPLICAS, name)
    pipeline.set(keys.replica_status(name), msgspec.msgpack.encode(status), keys.HEARTBEAT_TTL)
    pipeline.get(keys.worker_heartbeat(name))
    replica.see_worker(pipeline.execute()[-1])
    return status.ready
