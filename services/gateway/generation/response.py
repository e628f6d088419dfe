"""The HTTP response to a generation request: submit, wait for acceptance, send, and clean up."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.generation.sse import EventStream, Sweeper
from sluice.services.gateway.generation.submission import Submission
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.body import wait_for_disconnect
from sluice.services.gateway.http.errors import STREAM_IS_OPEN
from sluice.services.gateway.http.lazy_json import Bulk, next_writes
from sluice.services.gateway.http.raw_send import raw_send
from sluice.services.gateway.http.streams import STREAM_HEADERS

JSON_HEADERS = [(b"content-type", b"application/json")]
# After its deadline, a client has this long to read the rest before its connection is dropped.
READ_GRACE_SECONDS = 30


class GenerationResponse(Response):
    """Runs a submission and sends its reply by plain ASGI, so a token costs one write."""

    def __init__(self, submission: Submission, sweeper: Sweeper) -> None:
        super().__init__()
        self._submission = submission
        self._output = submission.output
        self._sweeper = sweeper

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._submission.router.request_timeout
        with self._submission.running(), contextlib.suppress(TimeoutError):
            # The router times the request, which a pause prolongs. This times the reader.
            async with asyncio.timeout(None) as reading:
                self._output.on_end = lambda: reading.reschedule(
                    max(deadline, loop.time()) + READ_GRACE_SECONDS
                )
                watcher = asyncio.create_task(self._abort_on_disconnect(receive))
                try:
                    await self._respond(scope, receive, send)
                finally:
                    self._output.on_end = None
                    watcher.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        output, submission = self._output, self._submission
        if submission.writer:
            return await submission.writer.respond(output, scope, receive, send)
        while not output.ended and (output.unaccepted or not output.streamed):
            await output.changed.wait()
            output.changed.clear()
        if output.streamed and (not output.unaccepted or STREAM_IS_OPEN in scope):
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            await EventStream(output, submission.reply, raw_send(scope), self._sweeper).run()
        elif output.error:
            await output.error.response()(scope, receive, send)
        else:
            await self._send_whole(*submission.reply_parts(), send)

    async def _send_whole(self, parts: Iterator[bytes], long: bool, send: Send) -> None:
        """Send a reply that is no stream.

        A large one is made as fast as it is read, and is chunked unless its size is known.
        """
        writes, more = await asyncio.to_thread(next_writes, parts) if long else next_writes(parts)
        size = sum(one.size if isinstance(one, Bulk) else len(one) for one in writes)
        headers = JSON_HEADERS if more else [(b"content-length", b"%d" % size), *JSON_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            for one in writes if more else writes[:-1]:
                for data in one.parts if isinstance(one, Bulk) else [one]:
                    if self._output.is_abandoned:
                        return None
                    async with asyncio.timeout(limits.SEND_SECONDS):
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                    await asyncio.sleep(0)  # a quick reader would hold the loop
            if not more:
                return await send({"type": "http.response.body", "body": writes[-1]})
            writes, more = await asyncio.to_thread(next_writes, parts)

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._submission.abandon()
