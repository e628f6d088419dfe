"""A rank's side of its relay: the child process that sits in the trainer's collectives.

A collective cannot be relied on to return once its sender has died or stalled, and may abort its
process. A child can be killed at the deadline, and keeps PyTorch out of Paddle's process. It
receives into the rank's own buffers, so the detour copies nothing.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import msgspec
import psutil

from sluice.services.worker.pushes.relay_messages import RelayOrder
from sluice.services.worker.tensor_parallel.group import VARIABLES
from sluice.shared.errors import SluiceError

PROGRAM = "sluice.services.worker.pushes.relay_process"
EXIT_SECONDS = 10  # for the driver to take back what a killed process had


class Relay:
    """A running relay, which takes one order at a time."""

    def __init__(self, device_kind: str) -> None:
        if not importlib.util.find_spec("torch"):
            raise SluiceError(
                "Pushed weights need PyTorch in the worker's environment. "
                'Install the extra with `pip install ".[trainers]"` in Sluice\'s folder.'
            )
        self._why_ended = "The process that receives broadcasts ended. The log may say why."
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", PROGRAM, device_kind, str(os.getpid())],
                stdin=theirs.fileno(),
                env=_environment(),
            )
            self._connection = Connection(ours.detach())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, order: RelayOrder) -> None:
        with contextlib.suppress(OSError):  # `wait` reports a relay that has ended
            self._connection.send_bytes(msgspec.msgpack.encode(order))

    def wait(self, deadline: float) -> None:
        """Return once the last order is done, or raise SluiceError."""
        if not self._connection.poll(max(deadline - time.monotonic(), 0)):
            raise SluiceError("Timed out waiting for the trainer (--weight-push-timeout).")
        try:
            problem = self._connection.recv_bytes().decode()
        except (EOFError, OSError):
            problem = self._why_ended
        if problem:
            raise SluiceError(problem)

    def do(self, order: RelayOrder, deadline: float) -> None:
        self.send(order)
        self.wait(deadline)

    def interrupt(self, reason: str) -> None:
        """Kill the process from another thread, so that `wait` raises this reason."""
        self._why_ended = reason
        self._process.kill()

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._connection.close()


def _environment() -> dict[str, str]:
    """Undo the tensor-parallel group's variables, which would keep a trainer to the loopback."""
    given = psutil.Process().environ()  # as the process was started
    others = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    return others | {name: given[name] for name in VARIABLES if name in given}
