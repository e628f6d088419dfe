"""redis-py's connections, made to treat a Redis that cannot serve as one that is down.

Such a Redis answers with an error. The connection then closes and raises ConnectionError, so every
service waits as in any outage, and its next connection finds the primary anew, by DNS or Sentinel.
"""

import asyncio
import contextlib
import functools
import re
import socket
from typing import Any

import redis
import redis.asyncio

from sluice.shared.bus.sentinel import Primary

OUTAGES = {
    "READONLY": "It is read-only.",
    "UNBLOCKED": "It is read-only.",  # told to a blocked reader, as a primary becomes a replica
    "OOM": "It is full (maxmemory).",
    "MASTERDOWN": "It is a replica that has lost its primary.",
    "NOREPLICAS": "It has too few replicas to take writes.",
    "MISCONF": "It takes no writes, as it cannot save to its disk.",
    "LOADING": "It is loading its data.",
    "BUSY": "It is busy with a script.",
}
STRIPPED_CODES: dict[type, str] = {  # redis-py takes these out of the message
    redis.ReadOnlyError: "READONLY",
    redis.OutOfMemoryError: "OOM",
    redis.exceptions.MasterDownError: "MASTERDOWN",
}
# A transaction's error has the code after a colon, and in Redis 6 a script's has it after a dash.
CODE = re.compile(rf"(?:^|: -?)({'|'.join(OUTAGES)}) ")


def outage_in(error: redis.ResponseError) -> str | None:
    """Why Redis cannot serve for now. None if the fault is in the command."""
    found = CODE.search(f"{STRIPPED_CODES.get(type(error), '')} {error}".lstrip())
    return OUTAGES[found[1]] if found else None


class BlockingSocket(redis.connection.AbstractConnection):
    """What our blocking connections add to redis-py's."""

    host: str
    port: int

    def __init__(
        self, primary: Primary | None = None, strict: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self._primary, self._strict = primary, strict

    def can_read(self, timeout: float = 0) -> bool:
        """Hide a break from the pool, which asks with no timeout, if this is strict."""
        return bool(timeout or not self._strict) and super().can_read(timeout)

    def _connect(self) -> Any:
        if self._primary:
            self._primary.follow(self)
        return super()._connect()  # type: ignore[safe-super]

    def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().read_response(*arguments, **options)
        except redis.ResponseError as error:
            if not (problem := outage_in(error)):
                raise
            self.disconnect()
            raise redis.ConnectionError(problem) from error

    def cut(self) -> None:
        if open_socket := self._sock:
            with contextlib.suppress(OSError):  # not its own method, which for TLS is not safe here
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)


class AsyncSocket(redis.asyncio.connection.AbstractConnection):
    """What our connections on an event loop add to redis-py's."""

    host: str
    port: int

    def __init__(self, primary: Primary | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._primary = primary

    async def _connect(self) -> None:
        if self._primary:
            self._loop = asyncio.get_running_loop()
            await asyncio.to_thread(self._primary.follow, self)
        await super()._connect()  # type: ignore[safe-super]

    async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
        try:
            await super().send_packed_command(*arguments, **options)
        except RuntimeError as error:  # uvloop's, for a socket that was cut or reset
            raise redis.ConnectionError("The connection has closed.") from error

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)
        except redis.ResponseError as error:
            if not (problem := outage_in(error)):
                raise
            await self.disconnect(nowait=True)
            raise redis.ConnectionError(problem) from error

    def cut(self) -> None:
        if writer := self._writer:
            with contextlib.suppress(RuntimeError):  # its loop has ended
                self._loop.call_soon_threadsafe(writer.transport.abort)


@functools.cache
def connection_class(kind: str, on_loop: bool) -> type:
    """Join our additions to redis-py's class of that name, for TCP, TLS or a Unix socket."""
    ours, theirs = (AsyncSocket, redis.asyncio) if on_loop else (BlockingSocket, redis)
    return type(kind, (ours, getattr(theirs, kind)), {})


class AsyncStrictPool(redis.asyncio.ConnectionPool):
    """A pool that lends a closed connection as it is, so that its user learns of the break."""

    async def ensure_connection(self, connection: Any) -> None:
        await connection.connect()
