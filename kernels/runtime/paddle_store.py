"""The key-value store at which Paddle's ranks meet, served on loopback only.

Paddle's own store has no password, and always listens on every interface. This one speaks the same
protocol to Paddle's clients. It is a process of its own, as they hold the GIL while they wait.

A request is a 32-bit command and a key. Keys and values are a 64-bit length and then the bytes.
"""

import contextlib
import socket
import struct
import subprocess
import sys
import threading
from typing import BinaryIO

ADD, GET, CHECK, SET, WAIT = range(5)  # Command and ReplyType, in Paddle's tcp_store.h
STOP_WAIT, READY, NOT_READY = 1, 2, 3
CODE, NUMBER, LENGTH = struct.Struct("=i"), struct.Struct("=q"), struct.Struct("=Q")


def start_store(address: str) -> subprocess.Popen[bytes]:
    """Start a store on HOST:PORT. It ends with this process, which must keep the result."""
    host, _, port = address.rpartition(":")
    with socket.create_server((host, int(port))) as listener:
        command = [sys.executable, "-I", "-S", __file__, str(listener.fileno())]
        return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])


class RendezvousStore:
    """A server of Paddle's TCP store protocol, with a thread for each client."""

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._changed = threading.Condition()

    def accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        gone = contextlib.suppress(OSError, struct.error)
        with gone, client, client.makefile("rb") as stream:
            while True:
                client.sendall(self._answer(stream))

    def _answer(self, stream: BinaryIO) -> bytes:
        command, key, values = _read(stream, CODE), _read_bytes(stream), self._values
        amount = _read(stream, NUMBER) if command == ADD else 0
        value = _read_bytes(stream) if command == SET else b""
        with self._changed:
            if command == ADD:
                total = int(values.get(key, b"0")) + amount
                values[key] = b"%d" % total
                self._changed.notify_all()
                return NUMBER.pack(total)
            if command == SET:
                values[key] = value
                self._changed.notify_all()
                return b""
            if command == GET:
                return LENGTH.pack(len(values[key])) + values[key]
            if command == CHECK:
                return CODE.pack(READY if key in values else NOT_READY)
            if command == WAIT:
                self._changed.wait_for(lambda: key in values)
                return CODE.pack(STOP_WAIT)
        raise ValueError(f"Paddle's store has no command {command}.")


def _read(stream: BinaryIO, layout: struct.Struct) -> int:
    return layout.unpack(stream.read(layout.size))[0]


def _read_bytes(stream: BinaryIO) -> bytes:
    return stream.read(_read(stream, LENGTH))


if __name__ == "__main__":
    inherited = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=RendezvousStore().accept, args=[inherited], daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        sys.stdin.buffer.read()  # until the parent has ended
