"""The ranks of one worker, and their messages over sockets, beside the runtime's collectives.

Rank 0 alone talks to Redis. It has five private sockets to each other rank, one for each thread
that needs one, so that no message has to be told from another.
"""

import contextlib
import io
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from sluice.kernels.runtime.base import Runtime
from sluice.shared.errors import SluiceError

T = TypeVar("T")
HOST, LOOPBACK = "127.0.0.1", "lo" if sys.platform == "linux" else "lo0"
# The ranks share a machine. NCCL is to make its connections at once, and not while it is captured.
VARIABLES = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "NCCL_RUNTIME_CONNECT": "0",
}


class Channel:
    """A socket to another rank, which carries msgpack messages."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: object) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, kind: Any) -> Any:
        """Wait for a message of this type.

        Raise EOFError or OSError if the other rank has ended.
        """
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=kind)

    def drain(self) -> bool:
        """Drop the messages that have come, and return True if there were any."""
        heard = False
        while self._connection.poll():
            heard = bool(self._connection.recv_bytes())
        return heard


class RankSockets(NamedTuple):
    """The five channels between rank 0 and one other rank."""

    orders: Channel  # the scheduler's messages, and what the ranks agree on while handling one
    sampled: Channel  # each step's tokens
    staging: Channel  # the digest of an update's weights, and whether they fit
    heartbeats: Channel
    pushes: Channel  # the calls of a weight push, and their reports

    @classmethod
    def over(cls, descriptors: Sequence[int]) -> Self:
        return cls(*map(Channel, descriptors))


class RankGroup(NamedTuple):
    """The tensor-parallel group, as one rank sees it.

    Every rank must call the methods in the same order. With one rank they do nothing.
    """

    rank: int = 0
    size: int = 1
    peers: Sequence[RankSockets] = ()  # rank 0's go to the others; theirs is to rank 0

    def gather(self, value: T, kind: Any) -> list[T]:
        """All-gather a small value: return every rank's, in the order of the ranks."""
        if self.rank:
            self.peers[0].orders.send(value)
            return self.peers[0].orders.receive(list[kind])
        values = [value, *(peer.orders.receive(kind) for peer in self.peers)]
        for peer in self.peers:
            peer.orders.send(values)
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank if the block fails on any. It must not wait for another rank."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            raise SluiceError(self._first_problem(str(error) or repr(error))) from error
        if problem := self._first_problem(""):
            raise SluiceError(problem)

    def join(self, runtime: Runtime) -> None:
        """Start the runtime's collectives."""
        if self.size == 1:
            return
        # Every rank samples for itself, so all must round alike.
        if len(kinds := set(self.gather(runtime.device.description, str))) > 1:
            found = " and ".join(sorted(kinds))
            raise SluiceError(f"--tensor-parallel-size needs devices of one kind, not {found}.")
        os.environ.update(VARIABLES)  # a cluster's own interface would have them listen on it
        port = self.gather(0 if self.rank else _free_port(), int)[0]
        while self.rank and not _listens(port):  # Paddle would try again only after 3 s
            time.sleep(0.02)
        with contextlib.redirect_stderr(io.StringIO()):  # Paddle prints its flags
            runtime.join(self.rank, self.size, f"{HOST}:{port}")
        runtime.all_reduce(runtime.zeros([1], "float32"))  # NCCL starts on first use
        runtime.device.synchronize()

    def _first_problem(self, own: str) -> str:
        problems = enumerate(self.gather(own, str))
        return next(
            (f"Rank {rank}: {text}" if rank else text for rank, text in problems if text), ""
        )


ALONE = RankGroup()


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0
