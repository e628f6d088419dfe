"""Runs many HTTP calls to a local server at once, for a caller that is not async."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import aiohttp

from sluice.shared.errors import SluiceError

BUSY_STATUS, BUSY_SECONDS = 429, 0.5

Item = TypeVar("Item")
Result = TypeVar("Result")


class JsonCalls:
    """Calls to one server, each of which gives its JSON or raises with the server's message."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def get(self, path: str) -> Any:
        async with self._http.get(path) as reply:
            return await _json_of(reply)

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        """A server that is full is asked again: the other calls of this program will make room."""
        while True:
            async with self._http.post(path, json=body) as reply:
                if reply.status != BUSY_STATUS:
                    return await _json_of(reply)
            await asyncio.sleep(BUSY_SECONDS)


def call_each(
    url: str,
    key: str,
    work: Callable[[JsonCalls, Item], Awaitable[Result]],
    items: Sequence[Item],
    at_once: int,
) -> list[Result]:
    """Do `work` for every item, and return the results in order.

    The first failure, or Ctrl-C, closes every connection, which aborts the requests. The event loop
    has a thread of its own, as a notebook already runs one in the caller's.
    """
    results: dict[int, Result] = {}
    waiting = iter(enumerate(items))

    async def take_turns(calls: JsonCalls) -> None:
        for index, item in waiting:
            results[index] = await work(calls, item)

    async def run() -> None:
        async with (
            aiohttp.ClientSession(
                url,
                headers={"Authorization": f"Bearer {key}"},
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
                json_serialize=lambda body: json.dumps(body, default=_from_array),
            ) as http,
            asyncio.TaskGroup() as group,
        ):
            for _ in range(min(at_once, len(items))):
                group.create_task(take_turns(JsonCalls(http)))

    loop = asyncio.new_event_loop()
    task = loop.create_task(run())
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        loop.close()
    return [results[index] for index in range(len(items))]


def _from_array(value: Any) -> Any:
    """Trainers hold token ids and seeds in NumPy's and PyTorch's types."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be part of a request.")
    return value.tolist()


async def _json_of(reply: aiohttp.ClientResponse) -> Any:
    body = json.loads(await reply.read())
    if not reply.ok:
        raise (ValueError if reply.status < 500 else SluiceError)(body["error"]["message"])
    return body
