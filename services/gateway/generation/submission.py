"""An admitted request: it runs its choices on the router, and can give its reply in one piece."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from starlette.types import Receive, Scope, Send

from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import client_left, reply_too_large
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver, TokenMeter
from sluice.shared.protocol.messages import Submit


class ReplyWriter(Protocol):
    """Writes a reply that later stages add to, such as a chat's with audio."""

    async def respond(self, output: JobOutput, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the HTTP response."""

    async def whole(self, output: JobOutput) -> bytes:
        """Return the reply's JSON, or raise ApiError."""


@dataclass(slots=True)
class Submission:
    """A request's Submits, one for each choice, with the output that they fill and its reply."""

    router: Router
    meter: TokenMeter
    submits: list[Submit]
    observers: list[ChoiceObserver]
    output: JobOutput
    reply: Reply
    writer: ReplyWriter | None  # if set, it writes in place of the caller
    contents: Mapping[str, bytes]  # of its images, by digest

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Send each choice to a replica. Leaving the block aborts those that have not ended."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.output.close)
            choices = zip(self.submits, self.output.choices, self.observers, strict=True)
            for submit, choice, observer in choices:
                self.meter.open(observer, choice)
                stack.enter_context(self.router.running(submit, choice, observer, self.contents))
            yield

    def abandon(self) -> None:
        """End every choice, because the client has gone."""
        self.output.is_abandoned = True
        error = client_left()
        for submit in self.submits:
            self.router.fail(submit.request, error)

    def reply_parts(self) -> tuple[Iterator[bytes], bool]:
        """The parts of an ended request's whole reply, and whether to make them in a thread."""
        deltas = sorted(self.reply.take_from(self.output), key=lambda delta: delta.index)
        return self.reply.whole(deltas), self.reply.is_long(deltas)

    async def whole_reply(self) -> bytes:
        """Run the request, and return its reply for a batch to store. Raises ApiError."""
        output = self.output
        with self.running():
            if self.writer:
                return await self.writer.whole(output)
            while not output.ended:
                await output.changed.wait()
                output.changed.clear()
            if output.error:
                raise output.error.copy()
            parts, long = self.reply_parts()
            return await asyncio.to_thread(_joined, parts) if long else _joined(parts)


def _joined(parts: Iterator[bytes]) -> bytes:
    data = bytearray()
    for part in parts:
        data += part
        if len(data) > limits.MAX_BATCH_REPLY_BYTES:
            problem = f"The reply passed {limits.MAX_BATCH_REPLY_BYTES} bytes, in a batch."
            raise reply_too_large(problem, None)
    return bytes(data)
