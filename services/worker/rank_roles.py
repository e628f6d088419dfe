"""The roles of the ranks: rank 0 passes the scheduler's messages on, and the others follow."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, NoReturn

from sluice.services.worker.lifecycle import WorkerLifecycle
from sluice.services.worker.protocol import Worker
from sluice.services.worker.push_link import PushLink
from sluice.services.worker.step.runner import LaunchedStep
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.services.worker.tensor_parallel.shard_keeper import ShardKeeper
from sluice.services.worker.tensor_parallel.token_check import SampledTokens, TokenCheck
from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL
from sluice.shared.protocol.attachments import Content, Load, Unload
from sluice.shared.protocol.messages import (
    Fault,
    KeepAdapters,
    Plan,
    Reset,
    Result,
    StageWeights,
    ToWorker,
)

log = logging.getLogger(__name__)


class Leader(Worker):
    """Rank 0's Worker, which broadcasts each message and checks the other ranks' tokens."""

    def __init__(self, lifecycle: WorkerLifecycle, copies: Path, group: RankGroup) -> None:
        super().__init__(lifecycle, copies)
        self._peers = group.peers
        self._token_check = TokenCheck()
        self._unheard = list(group.peers)

    def _pass_on(self, message: ToWorker) -> None:
        if not isinstance(message, StageWeights | KeepAdapters):  # rank 0 alone makes the copies
            for peer in self._peers:
                peer.orders.send(message)

    def collect(self, launched: LaunchedStep) -> Result | Fault:
        result = self.lifecycle.runner.collect(launched)
        others = [peer.sampled.receive(SampledTokens) for peer in self._peers]
        return self._token_check.check(result, others)

    def all_ranks_alive(self) -> bool:
        if not self._unheard:
            self._unheard = list(self._peers)
        self._unheard = [peer for peer in self._unheard if not peer.heartbeats.drain()]
        return not self._unheard


class Follower:
    """The loop of a rank other than 0. It has no watchdog: if it hangs, rank 0 does."""

    def __init__(self, lifecycle: WorkerLifecycle, group: RankGroup, pushes: PushLink) -> None:
        self._worker = Worker(lifecycle)
        self._pushes = pushes
        self._leader = group.peers[0]
        self._launched: Queue[LaunchedStep] = Queue()
        self._loading: dict[int, Future[Any]] = {}

    def run(self) -> NoReturn:
        keeper, leader = self._worker.lifecycle.keeper, os.getppid()
        assert isinstance(keeper, ShardKeeper)
        signal.signal(signal.SIGTERM, lambda *_: os.kill(leader, signal.SIGTERM))  # it drains
        for loop in (self._report, self._beat, keeper.follow_staging, self._pushes.follow):
            Thread(target=_exit_after, args=[loop], daemon=True).start()
        _exit_after(self._follow)

    def _follow(self) -> None:
        while True:
            message = self._leader.orders.receive(ToWorker)
            if isinstance(message, Plan):  # it may admit with what rank 0 was first to load
                wait([self._loading.pop(id) for id in _needed(message) if id in self._loading])
            elif isinstance(message, Unload):
                self._loading.pop(message.id, None)
            elif isinstance(message, Reset):
                if not message.keep_rows:
                    self._loading.clear()
                self._launched.join()
            reply = self._worker.handle(message)
            if isinstance(reply, LaunchedStep):
                self._launched.put(reply)
            elif isinstance(message, Load | Content) and isinstance(reply, Future):
                self._loading[message.id] = reply

    def _report(self) -> None:
        while True:
            result = self._worker.lifecycle.runner.collect(self._launched.get())
            self._leader.sampled.send(SampledTokens.of(result))
            self._launched.task_done()

    def _beat(self) -> None:
        while True:
            self._leader.heartbeats.send(None)
            time.sleep(HEARTBEAT_INTERVAL)


def _needed(plan: Plan) -> list[int]:
    """The ids of the attachments with which a plan admits requests."""
    ids = [admit.grammar for admit in plan.admit]
    ids += [id for admit in plan.admit for _, id in admit.attachments]
    return [id for id in ids if id is not None]


def _exit_after(loop: Callable[[], None]) -> NoReturn:
    """Run a loop, then exit the process at once: an orderly exit could wait for a collective."""
    try:
        with contextlib.suppress(EOFError, ConnectionError):  # rank 0 has gone
            loop()
    except Exception:
        log.exception("A rank failed")
    os._exit(1)
