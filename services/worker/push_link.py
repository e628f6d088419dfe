"""Carries the calls of a weight push from Redis to every rank, and their reports back.

Each call runs on a thread of its own, so the steps go on, and a new call can end one that stalls.
"""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from threading import Lock, Thread
from typing import Any

import msgspec
import redis

from sluice.services.worker.pushes.receivers import Receivers
from sluice.services.worker.tensor_parallel.group import Channel, RankGroup
from sluice.services.worker.weights.push_session import Bucket, NoPushError, PushSession
from sluice.services.worker.weights.pushed import TensorSink
from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.connection import RECONNECT_SECONDS, REDIS_DOWN
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.push_calls import PushCall, PushProgress, PushReport

log = logging.getLogger(__name__)

BLOCK_SECONDS = 5
CALLS_REMEMBERED = 256  # a failover of Redis may bring back calls that were taken


class PushLink:
    """One rank's end of the calls. Rank 0 alone has a session, and keeps the tensors."""

    def __init__(self, receivers: Receivers, group: RankGroup, session: PushSession | None) -> None:
        self._receivers = receivers
        self._group = group
        self._session = session
        self._sending = Lock()

    def lead(self, client: redis.Redis, process: str) -> None:
        """On rank 0, take calls from Redis and pass them on, forever."""
        taken: deque[str] = deque(maxlen=CALLS_REMEMBERED)
        for peer in self._group.peers:
            Thread(target=_relay, args=[peer.pushes, client], daemon=True).start()
        while True:
            try:
                item: Any = client.blpop([redis_keys.push_calls(process)], BLOCK_SECONDS)
            except REDIS_DOWN:
                time.sleep(RECONNECT_SECONDS)
                continue
            if item and (call := msgspec.msgpack.decode(item[1], type=PushCall)).id not in taken:
                taken.append(call.id)
                for peer in self._group.peers:
                    peer.pushes.send(call)
                self._start(call, lambda report: _report(client, report))

    def follow(self) -> None:
        """On another rank, take calls from rank 0, forever."""
        channel = self._group.peers[0].pushes

        def report(message: PushReport) -> None:
            with self._sending:
                channel.send(message)

        while True:
            self._start(channel.receive(PushCall), report)

    def handle(self, call: PushCall) -> PushReport:
        """Carry out one call on this rank."""
        rank, deadline = self._group.rank, time.monotonic() + call.seconds

        def receive(sink: TensorSink) -> None:
            if call.order:
                self._receivers.handle(call.order, call.first_rank + rank, sink, deadline)

        progress: PushProgress | None = None
        try:
            if self._session:
                progress = self._session.handle(call, receive)
            else:
                receive(Bucket())
        except NoPushError as error:
            return PushReport(call.id, error=str(error), code="no_push")
        except Exception as error:
            log.warning("A push failed: %s", error, exc_info=not isinstance(error, SluiceError))
            problem = str(error) or repr(error)
            return PushReport(call.id, error=f"Rank {rank}: {problem}" if rank else problem)
        return PushReport(call.id, progress)

    def _start(self, call: PushCall, report: Callable[[PushReport], None]) -> None:
        Thread(target=lambda: report(self.handle(call)), daemon=True).start()


def _relay(channel: Channel, client: redis.Redis) -> None:
    with contextlib.suppress(EOFError, OSError):  # a rank that ends takes the worker with it
        while True:
            _report(client, channel.receive(PushReport))


def _report(client: redis.Redis, report: PushReport) -> None:
    """Send a report. If Redis is away, the gateway has failed the call for that reason."""
    key = redis_keys.push_reports(report.call)
    with contextlib.suppress(*REDIS_DOWN), client.pipeline(transaction=False) as pipeline:
        inboxes.push(pipeline, key, msgspec.msgpack.encode(report))
        pipeline.execute()
