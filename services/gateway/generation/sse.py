"""Server-sent events: how one stream sends them, and how a step's tokens leave on all at once.

A stream's task writes its first and last events, the long ones, and those that gathered while its
socket was full. The rest of the time it sleeps, and the gateway's one Sweeper writes for it.
"""

import asyncio
import types
from collections.abc import Awaitable, Generator
from functools import partial
from typing import Any

from starlette.types import Send

from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.http.lazy_json import next_write
from sluice.services.gateway.http.streams import Silence, on_one_line


class Sweeper:
    """Makes the events of all streams that have new tokens, and only then sends them.

    No task is woken, and no system call comes between the making of two events.
    """

    def __init__(self) -> None:
        self._due: dict[EventStream, None] = {}  # a set that keeps its order

    def add(self, stream: "EventStream") -> None:
        if not self._due:  # soon and not now, so that a backlog of steps makes one event
            asyncio.get_running_loop().call_soon(self._sweep)
        self._due[stream] = None

    def _sweep(self) -> None:
        due, self._due = self._due, {}
        made = [stream.make_now() for stream in due]
        for stream, events in zip(due, made, strict=True):
            if events:
                stream.send_now(events)


class EventStream:
    """Sends one request's output as server-sent events."""

    def __init__(self, output: JobOutput, reply: Reply, send: Send, sweeper: Sweeper) -> None:
        """Take the server's own `send`, as the sweeper calls it outside of any task."""
        self._output = output
        self._reply = reply
        self._send = send
        self._sweeper = sweeper
        self._silence = Silence(output.changed.set)
        # What a sweep has left to the task.
        self._unfinished_send: Awaitable[None] | None = None
        self._error: Exception | None = None

    async def run(self) -> None:
        with self._silence.timed():
            await self._write_all()

    async def _write_all(self) -> None:
        output, reply = self._output, self._reply
        while True:
            output.changed.clear()
            more = not output.ended
            deltas = reply.take_from(output)
            events = await self._long(deltas) if reply.is_long(deltas) else reply.events(deltas)
            del deltas
            if not more:
                events += await reply.closing_events(output.error)
            # `send` waits while the socket is full. Tokens then gather, and leave as one event.
            if events := self._silence.or_comment(on_one_line(events)):
                await self._send({"type": "http.response.body", "body": events, "more_body": more})
            if not more:
                return
            await self._sleep()

    async def _long(self, deltas: list[OutputDelta]) -> bytes:
        """Send the deltas' events a part at a time, and return the last part."""
        parts, output = self._reply.event_parts(deltas), self._output
        while not output.is_abandoned:
            events, more = await asyncio.to_thread(next_write, parts)
            if not more:
                output.written(self._reply.kept_bytes)
                return events
            events = on_one_line(events)
            self._silence.ticks = 0
            await self._send({"type": "http.response.body", "body": events, "more_body": True})
        return b""

    async def _sleep(self) -> None:
        self._output.on_tokens = partial(self._sweeper.add, self)
        try:
            await self._output.changed.wait()
        finally:
            self._output.on_tokens = None
        if self._error:
            raise self._error
        if sending := self._unfinished_send:
            self._unfinished_send = None
            await sending

    def make_now(self) -> bytes:
        """The events of the new tokens, or none if they are the task's to write."""
        output, reply = self._output, self._reply
        if output.on_tokens is None or output.changed.is_set:  # it is awake, or about to be
            return b""
        try:
            if not reply.is_long(output.unsent.values()):
                return reply.events(reply.take_from(output))
        except Exception as error:  # it must end this stream, and no other
            self._error = error
        output.changed.set()
        return b""

    def send_now(self, events: bytes) -> None:
        """Run `send` up to its first wait. It has none unless the socket is full."""
        self._silence.ticks = 0
        if not events.isascii():
            events = on_one_line(events)
        try:
            message = {"type": "http.response.body", "body": events, "more_body": True}
            steps = self._send(message).__await__()
            self._unfinished_send = _resume(steps, next(steps))
        except StopIteration:
            return
        except Exception as error:
            self._error = error
        self._output.changed.set()


@types.coroutine
def _resume(steps: Generator[Any, None, None], waits_for: object) -> Generator[Any, None, None]:
    """Go on, in a task, with an `await` that was begun outside of one."""
    try:
        yield waits_for
        yield from steps
    finally:
        steps.close()
