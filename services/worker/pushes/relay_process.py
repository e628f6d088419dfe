"""The relay's program: it joins trainers' groups, and receives broadcasts into a rank's buffers."""

import contextlib
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from threading import Lock, Thread
from typing import Any, NoReturn

import msgspec

from sluice.kernels.runtime.device import CpuDevice, Memory
from sluice.services.worker.pushes.groups import TrainerGroup, card_device, join_group
from sluice.services.worker.pushes.relay_messages import FillBuffer, MapBuffer, RelayOrder
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import JoinGroup, LeaveGroup

WATCH_SECONDS = 0.25


class RelayService:
    """Follows a rank's orders, until one fails or the rank is gone."""

    def __init__(self, connection: Connection, has_card: bool, parent: int) -> None:
        self._connection = connection
        self._has_card = has_card
        self._parent = parent
        self._groups: dict[str, TrainerGroup] = {}
        self._buffers: dict[int, Memory] = {}
        self._watched: Any = None  # the store of the trainer whose broadcast is awaited
        self._answering = Lock()

    def run(self) -> None:
        Thread(target=self._watch_rank, daemon=True).start()
        Thread(target=self._watch_trainer, daemon=True).start()
        try:
            while True:
                self._follow(msgspec.msgpack.decode(self._connection.recv_bytes(), type=RelayOrder))
                with self._answering:
                    self._connection.send_bytes(b"")
        except SluiceError as error:
            self._fail(str(error))
        except Exception as error:
            cause = str(error).partition("\n")[0] or repr(error)
            self._fail(f"The connection to the trainer failed: {cause}")

    def _follow(self, order: RelayOrder) -> None:
        match order:
            case JoinGroup():
                self._leave(order.group)
                self._groups[order.group] = join_group(order, self._has_card)
            case LeaveGroup():
                self._leave(order.group)
            case MapBuffer():
                self._buffers.pop(order.number, None)
                if order.handle:
                    device = card_device() if order.is_on_card else CpuDevice()
                    self._buffers[order.number] = device.attach(order.handle, order.nbytes)
            case FillBuffer():
                self._fill(self._groups[order.group], self._buffers[order.number], order)

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.abort()

    def _fill(self, group: TrainerGroup, buffer: Memory, order: FillBuffer) -> None:
        if buffer.array is not None:
            # gloo takes a message that is too short without a word. This makes its end a NaN.
            for start, end in order.ranges:
                buffer.array[max(start, end - 4) : end] = 0xFF
        self._watched = group.store
        group.receive(buffer, order.ranges, order.sender)
        self._watched = None

    def _watch_rank(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(WATCH_SECONDS)
        os._exit(0)

    def _watch_trainer(self) -> None:
        """Notice a trainer's death by its store, as NCCL would wait for ever."""
        while True:
            time.sleep(WATCH_SECONDS)
            if (store := self._watched) is not None:
                try:
                    store.num_keys()
                except RuntimeError:
                    if store is self._watched:
                        self._fail("The connection to the trainer failed: the trainer has gone.")

    def _fail(self, problem: str) -> NoReturn:
        with self._answering:
            with contextlib.suppress(OSError):
                self._connection.send_bytes(problem.encode(errors="replace"))
            os._exit(1)  # a group's destructor may wait for its peers


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its rank
    RelayService(Connection(0), sys.argv[1] == "cuda", int(sys.argv[2])).run()
