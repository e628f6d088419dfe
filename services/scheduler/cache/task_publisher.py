"""A thread that publishes transfers to Celery, so that the scheduler's loop never waits for it."""

import logging
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Thread

import msgspec

from sluice.shared.bus.gate import Gate
from sluice.shared.protocol.transfers import Transfer

log = logging.getLogger(__name__)


class TaskPublisher:
    """Issues and revokes the gate's tickets, and sends each transfer as a Celery task."""

    def __init__(self, gate: Gate, redis_url: str, replica: str) -> None:
        self._gate = gate
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        Thread(target=self._run, args=[redis_url, replica], daemon=True).start()

    def publish(self, transfer: Transfer) -> None:
        self._jobs.put(partial(self._publish, transfer))

    def revoke(self, transfer: Transfer) -> None:
        self._jobs.put(partial(self._gate.revoke, transfer.ticket, transfer.holder))

    def _run(self, redis_url: str, replica: str) -> None:
        from sluice.shared.bus.celery import TRANSFER_TASK, celery_app  # a slow import

        app = celery_app(redis_url, replica)
        # Without argsrepr, Celery would spend longer describing a task than sending it.
        self._send = partial(app.send_task, TRANSFER_TASK, argsrepr="...", ignore_result=True)
        self._jobs.put(lambda: app.producer_pool.acquire().release())  # before the first is due
        is_failing = False
        while True:
            try:
                self._jobs.get()()
                is_failing = False
            except Exception as error:  # the transfer falls overdue, and is then revoked
                if not is_failing:
                    log.warning("Could not publish or revoke a transfer: %s", error)
                is_failing = True

    def _publish(self, transfer: Transfer) -> None:
        self._gate.issue(transfer.ticket)
        self._send([msgspec.json.encode(transfer).decode()])
