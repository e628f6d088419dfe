"""The cache_transfer process.

It runs a Celery worker, a thread that renews leases, and a loop that follows the scheduler's
assignments.
"""

import contextlib
import time
from pathlib import Path
from threading import Event, Thread

import msgspec
import redis

from sluice.services.cache_transfer.folder_store import FolderStore
from sluice.services.cache_transfer.host_pool import GIB, HostSize
from sluice.services.cache_transfer.mover import BlockMover
from sluice.services.cache_transfer.redis_store import RedisStore
from sluice.services.cache_transfer.store import Store
from sluice.services.cache_transfer.tasks import TransferTasks
from sluice.shared.bus import redis_keys
from sluice.shared.bus.celery import TRANSFER_TASK, celery_app
from sluice.shared.bus.connection import REDIS_DOWN, connect
from sluice.shared.bus.gate import Gate
from sluice.shared.bus.heartbeats import live_scheduler
from sluice.shared.bus.mailbox import Mailbox
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.messages import Nudge
from sluice.shared.protocol.transfers import Assignment, Transfer
from sluice.shared.settings import Settings
from sluice.shared.telemetry.setup import start_tracing

TASK_THREADS = 32  # more than a scheduler has in flight, so that a slow store holds up no swap


def run(settings: Settings) -> None:
    client, replica = connect(settings.redis_url), settings.replica_id
    gate = Gate(connect(settings.redis_url, strict=True), replica)
    gate.reap()  # a scheduler in another container cannot see that the last service has exited
    tracer = start_tracing("cache-transfer", settings)
    tasks = TransferTasks(
        gate, BlockMover(HostSize.on_this_machine(settings), open_store(settings)), tracer
    )
    consuming = Event()
    threads = [
        Thread(target=_consume, args=[settings, tasks, consuming], daemon=True),
        Thread(target=_keep_leases, args=[tasks, consuming], daemon=True),
    ]
    for thread in threads:
        thread.start()
    mailbox = Mailbox(client, redis_keys.transfer_inbox(replica), Nudge)
    while all(thread.is_alive() for thread in threads):
        try:
            if consuming.wait(redis_keys.HEARTBEAT_INTERVAL):
                if tasks.follow(_assignment(client, replica)):
                    tasks.renew()
                    mailbox.send(redis_keys.scheduler_inbox(replica), Nudge())
                mailbox.exchange(redis_keys.HEARTBEAT_INTERVAL)
        except REDIS_DOWN:
            time.sleep(redis_keys.HEARTBEAT_INTERVAL)
    raise SluiceError("The transfer service's Celery worker stopped. The log above has the cause.")


def open_store(settings: Settings) -> Store | None:
    """Return the store that --kv-store names, if any."""
    place, size = settings.kv_store, int(settings.kv_store_size * GIB)
    if not place:
        return None
    if "://" not in place:
        return FolderStore(Path(place).expanduser().absolute(), size)
    if place == settings.redis_url:
        raise SluiceError("--kv-store needs a Redis of its own: KV would hold up --redis-url's.")
    return RedisStore(connect(place, "--kv-store"), size)


def _assignment(client: redis.Redis, replica: str) -> Assignment:
    status = live_scheduler(client, replica)
    return status.transfers.assignment if status else Assignment()


def _consume(settings: Settings, tasks: TransferTasks, consuming: Event) -> None:
    assert settings.redis_url is not None
    app = celery_app(settings.redis_url, settings.replica_id)

    @app.task(name=TRANSFER_TASK)
    def transfer(text: str) -> None:
        with contextlib.suppress(*REDIS_DOWN):
            tasks.run(msgspec.json.decode(text, type=Transfer))

    # Threads, because a forked child cannot use its parent's CUDA context.
    app.WorkController(
        pool_cls="threads",
        concurrency=TASK_THREADS,
        ready_callback=lambda consumer: consuming.set(),
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    ).start()


def _keep_leases(tasks: TransferTasks, consuming: Event) -> None:
    consuming.wait()
    while True:
        with contextlib.suppress(*REDIS_DOWN):
            tasks.renew()
        time.sleep(redis_keys.HEARTBEAT_INTERVAL)
