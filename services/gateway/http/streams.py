"""What gets server-sent events past proxies and clients: comments in a silence, and escapes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Self

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import STREAM_IS_OPEN

COMMENT = b": keep-alive\n\n"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]
EARLY_START = "sluice.early_start"  # its place in the ASGI scope
TICKS = 3  # of a silence. Counting them spares each token a look at the clock


class Silence:
    """Tells a stream's task when a comment is due. Whoever writes an event sets `ticks` to 0."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.ticks = 0
        self._wake = wake

    @contextlib.contextmanager
    def timed(self) -> Iterator[Self]:
        self._tick_later()
        try:
            yield self
        finally:
            self._timer.cancel()

    def or_comment(self, events: bytes) -> bytes:
        """What to write now: these events, or with none, a comment if one is due."""
        if not events and self.ticks < TICKS:
            return b""
        self.ticks = 0
        return events or COMMENT

    def _tick_later(self) -> None:
        seconds = limits.SILENCE_SECONDS / TICKS
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)

    def _tick(self) -> None:
        self.ticks += 1
        if self.ticks >= TICKS:
            self._wake()
        self._tick_later()


class EarlyStart:
    """Opens a stream whose request waits long to be accepted: for a grammar, or for a replica.

    The response's own start is then dropped, and an error is sent as an event.
    """

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._send = send
        self._waiting: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def expect_stream(self) -> None:
        self._waiting = asyncio.get_running_loop().call_later(limits.SILENCE_SECONDS, self._start)

    def cancel(self) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None

    async def send(self, message: Message) -> None:
        self.cancel()
        if "status" not in message or STREAM_IS_OPEN not in self._scope:
            await self._send(message)

    def _start(self) -> None:
        self._waiting = asyncio.create_task(self._write_comments())

    async def _write_comments(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self._scope[STREAM_IS_OPEN] = True
        while True:
            await self._send({"type": "http.response.body", "body": COMMENT, "more_body": True})
            await asyncio.sleep(limits.SILENCE_SECONDS)


class EarlyStartMiddleware:
    """Gives each POST an EarlyStart, which `read_body` arms if the body asks for a stream."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        early = scope[EARLY_START] = EarlyStart(scope, send)
        try:
            await self._app(scope, receive, early.send)
        finally:
            early.cancel()
            del scope[EARLY_START]  # it holds the scope


def on_one_line(events: bytes) -> bytes:
    """Escape the characters that JSON leaves bare, and at which some clients end a line."""
    events = events.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return events.replace(b"\xc2\x85", rb"\u0085")
