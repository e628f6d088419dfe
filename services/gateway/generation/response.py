"""The life of one request on its socket: submit, wait for acceptance, send, and clean up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.generation.sse import EventStream, Sweeper
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.budgets import is_batch_line
from sluice.services.gateway.http.errors import ApiError, reply_too_large
from sluice.services.gateway.http.lazy_json import next_write
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.telemetry.middleware import PLAIN_SEND
from sluice.shared.protocol.messages import Submit
from sluice.shared.protocol.status import ReplicaStatus

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]
JSON_HEADERS = [(b"content-type", b"application/json")]
# After its deadline, a client has this long to read the rest before its connection is dropped.
READ_GRACE_SECONDS = 30


class GenerationResponse(Response):
    """Speaks ASGI itself: a token then costs one write, and no task or timer."""

    def __init__(
        self,
        router: Router,
        replica: ReplicaStatus | None,
        submits: list[Submit],
        group: RequestOutput,
        reply: Reply,
        sweeper: Sweeper | None = None,
    ) -> None:
        super().__init__()
        self._router = router
        self._replica = replica
        self._submits = submits
        self._group = group
        self._reply = reply
        self._sweeper = sweeper
        # Replaces `_respond`, for a reply that later stages add to.
        self.writer: Callable[[RequestOutput, Scope, Receive, Send], Awaitable[None]] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._router.request_timeout
        with contextlib.ExitStack() as stack:
            for submit, generation in zip(self._submits, self._group.generations, strict=True):
                stack.enter_context(self._router.running(submit, self._replica, generation))
            stack.callback(asyncio.create_task(self._abort_on_disconnect(receive)).cancel)
            with contextlib.suppress(TimeoutError):
                # The router times the request, which a pause prolongs. This times the reader.
                async with asyncio.timeout(None) as reading:
                    self._group.on_end = lambda: reading.reschedule(
                        max(deadline, loop.time()) + READ_GRACE_SECONDS
                    )
                    try:
                        await self._respond(scope, receive, send)
                    finally:
                        self._group.close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        group, reply = self._group, self._reply
        if self.writer:
            return await self.writer(group, scope, receive, send)
        while not group.ended and (group.unaccepted or not group.streamed):
            await group.changed.wait()
            group.changed.clear()
        if group.streamed and not group.unaccepted:
            await self._stream(scope, send)
        elif group.error:
            await group.error.response()(scope, receive, send)
        else:
            pieces = sorted(reply.take_from(group), key=lambda piece: piece.index)
            parts = reply.whole(pieces)
            if is_batch_line(scope):
                long = reply.is_long(pieces)
                response = await asyncio.to_thread(_joined, parts) if long else _joined(parts)
                await response(scope, receive, send)
            else:
                await self._send_whole(parts, reply.is_long(pieces), send)

    async def _send_whole(self, parts: Iterator[bytes], long: bool, send: Send) -> None:
        """A reply of more than one write is chunked, and made no faster than it is read."""
        data, more = await asyncio.to_thread(next_write, parts) if long else next_write(parts)
        headers = JSON_HEADERS if more else [(b"content-length", b"%d" % len(data)), *JSON_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while more and not self._group.is_abandoned:
            async with asyncio.timeout(limits.SEND_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": True})
            data, more = await asyncio.to_thread(next_write, parts)
        await send({"type": "http.response.body", "body": data, "more_body": more})

    async def _stream(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        plain = scope.get(PLAIN_SEND)  # the middlewares look only at a response's start
        sweeper = self._sweeper if plain else None
        await EventStream(self._group, self._reply, plain or send, sweeper).run()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._group.is_abandoned = True
        closed = ApiError("The client closed the connection.")
        for submit in self._submits:
            self._router.fail(submit.request, closed)


def _joined(parts: Iterator[bytes]) -> Response:
    """The reply to a batch's line, which is stored whole."""
    data = bytearray()
    for part in parts:
        data += part
        if len(data) > limits.MAX_BATCH_REPLY_BYTES:
            problem = f"The reply passed {limits.MAX_BATCH_REPLY_BYTES} bytes, in a batch."
            return reply_too_large(problem, None).response()
    return Response(bytes(data), media_type="application/json")
