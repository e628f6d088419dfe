"""The life of one request on its socket: submit, wait for acceptance, send, and clean up."""

import asyncio
import contextlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.generation import Generation
from sluice.services.gateway.replies import Reply
from sluice.services.gateway.router import Router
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
        replica: ReplicaStatus,
        submit: Submit,
        generation: Generation,
        reply: Reply,
    ) -> None:
        super().__init__()
        self._router = router
        self._replica = replica
        self._submit = submit
        self._generation = generation
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._router.running(self._submit, self._replica, self._generation):
            watcher = asyncio.create_task(self._abort_on_disconnect(receive))
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._router.request_timeout + READ_GRACE_SECONDS):
                        await self._respond(scope, receive, send)
            finally:
                watcher.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        while not generation.ended:
            if generation.accepted and self._reply.streamed:
                break
            await generation.changed.wait()
            generation.changed.clear()
        if self._reply.streamed and (generation.accepted or not generation.error):
            await self._stream(send)
        elif generation.error:
            await generation.error.response()(scope, receive, send)
        else:
            whole = Response(self._reply.whole(generation), media_type="application/json")
            await whole(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        generation, changed = self._generation, self._generation.changed
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while True:
            changed.clear()
            more = not generation.ended
            # `send` waits while the socket is full. Tokens then gather, and leave as one event.
            if events := self._reply.events(generation):
                await send({"type": "http.response.body", "body": events, "more_body": more})
            if not more:
                return
            await changed.wait()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._router.fail(self._submit.request, ApiError("The client closed the connection."))
