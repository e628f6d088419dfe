"""Asks the other gateways for the requests that are not in SQL yet, and answers them in turn.

So a search is up to date whichever gateway it reaches, and running requests cost nothing until
somebody looks.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
import redis.asyncio
from msgspec import Struct

from sluice.services.gateway.record.entries import RequestEntry, RequestFilter
from sluice.services.gateway.routing.scheduler_link import LINK_ERRORS, LIVE_GATEWAYS
from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.presence import absent

PATIENCE_SECONDS = 2  # for a gateway that is stalled, or a Redis that is
LISTEN_SECONDS = 5
RETRY_SECONDS = 0.5


class Question(Struct):
    """A search of another gateway's memory. The answer is a list of RequestEntry."""

    call: str
    wanted: RequestFilter


class Peers:
    """This gateway's exchange of searches with the others on its Redis."""

    def __init__(
        self,
        client: redis.asyncio.Redis,
        gateway: str,
        search: Callable[[RequestFilter], list[RequestEntry]],
    ) -> None:
        self._redis: Any = client
        self._gateway = gateway
        self._search = search

    async def ask(self, wanted: RequestFilter) -> list[RequestEntry]:
        """The other gateways' matches. One that does not answer in time is left out."""
        call, found = uuid.uuid4().hex, list[RequestEntry]()
        with contextlib.suppress(*LINK_ERRORS):
            async with asyncio.timeout(PATIENCE_SECONDS):
                others = await self._others()
                for other in others:
                    await self._send(redis_keys.record_inbox(other), Question(call, wanted))
                for _ in others:
                    inbox = redis_keys.record_inbox(call)
                    if answer := await self._redis.blpop([inbox], PATIENCE_SECONDS):
                        found += msgspec.msgpack.decode(answer[1], type=list[RequestEntry])
        return found

    async def answer_one(self) -> None:
        """Wait a while for a question, and answer it."""
        try:
            inbox = redis_keys.record_inbox(self._gateway)
            if item := await self._redis.blpop([inbox], LISTEN_SECONDS):
                question = msgspec.msgpack.decode(item[1], type=Question)
                found = self._search(question.wanted)
                await self._send(redis_keys.record_inbox(question.call), found)
        except LINK_ERRORS:
            await asyncio.sleep(RETRY_SECONDS)

    async def _others(self) -> list[str]:
        live = await self._redis.eval(LIVE_GATEWAYS, 1, redis_keys.GATEWAYS)
        others = {gateway.decode() for gateway in live} - {self._gateway}
        gone = await absent(self._redis, [redis_keys.presence(other) for other in others])
        return [other for other in others if redis_keys.presence(other) not in gone]

    async def _send(self, inbox: str, message: object) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        inboxes.push(pipeline, inbox, msgspec.msgpack.encode(message))
        await pipeline.execute()
