"""The life of one request on its socket: submit, wait for acceptance, send, and clean up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.generation import Group, Piece
from sluice.services.gateway.replies import Reply, event
from sluice.services.gateway.router import Router
from sluice.services.gateway.telemetry.exchange import PLAIN_SEND
from sluice.shared.messages import ReplicaStatus, Submit

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]
# After its deadline, a client has this long to read the rest before its connection is dropped.
READ_GRACE_SECONDS = 30


class GenerationResponse(Response):
    """Speaks ASGI itself: a token then costs one wake-up and one write, and no task or timer."""

    def __init__(
        self,
        router: Router,
        replica: ReplicaStatus | None,
        submits: list[Submit],
        group: Group,
        reply: Reply,
    ) -> None:
        super().__init__()
        self._router = router
        self._replica = replica
        self._submits = submits
        self._group = group
        self._reply = reply
        # Replaces `_respond`, for a reply that later stages add to.
        self.writer: Callable[[Group, Scope, Receive, Send], Awaitable[None]] | None = None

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
            # A task of its own, or each token would resume the coroutines of every middleware.
            await asyncio.create_task(self._stream(scope, send))
        elif group.error:
            await group.error.response()(scope, receive, send)
        else:
            pieces = sorted(self._take(), key=lambda piece: piece.index)
            long = reply.is_long(pieces)
            whole = await asyncio.to_thread(reply.whole, pieces) if long else reply.whole(pieces)
            await Response(whole, media_type="application/json")(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        group, reply, changed = self._group, self._reply, self._group.changed
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        send = scope.get(PLAIN_SEND, send)  # the middlewares look only at a response's start
        while True:
            changed.clear()
            more = not group.ended
            pieces = self._take()
            long = reply.is_long(pieces)
            events = await asyncio.to_thread(reply.events, pieces) if long else reply.events(pieces)
            if not more:
                events += event(group.error.json()) if group.error else reply.last_event()
                events += event(b"[DONE]")
            # `send` waits while the socket is full. Tokens then gather, and leave as one event.
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": more})
            if not more:
                return
            await changed.wait()

    def _take(self) -> list[Piece]:
        self._reply.weight_version = self._group.weight_version
        return self._group.take()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        closed = ApiError("The client closed the connection.")
        for submit in self._submits:
            self._router.fail(submit.request, closed)
