"""The client's end of a flow. It may go away, or stop reading, long after the text has ended."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.types import Message, Receive, Send

from sluice.services.gateway.http.body import wait_for_disconnect
from sluice.services.gateway.http.errors import client_left
from sluice.services.gateway.speech.flow import Flow


@contextlib.contextmanager
def watched(flow: Flow, receive: Receive, send: Send, seconds: float) -> Iterator[Send]:
    """End the flow if the socket closes. Yield a `send` that gives up after `seconds`."""

    async def end_on_disconnect() -> None:
        await wait_for_disconnect(receive)
        flow.end(client_left())

    async def bounded_send(message: Message) -> None:
        async with asyncio.timeout(seconds):
            await send(message)

    watcher = asyncio.create_task(end_on_disconnect())
    try:
        with contextlib.suppress(TimeoutError):
            yield bounded_send
    finally:
        watcher.cancel()
