"""/v1/responses. Each call sees only the responses that its own key made."""

import asyncio
from collections import defaultdict
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.responses.body import ResponseBody, ResponseObject
from sluice.services.gateway.api.responses.create import prepare_response
from sluice.services.gateway.api.responses.history import decoded
from sluice.services.gateway.api.responses.items import InputItem
from sluice.services.gateway.api.responses.store import ResponseStore, StoredPart
from sluice.services.gateway.generation.context import context_of
from sluice.services.gateway.generation.submit import Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute, json_reply, query
from sluice.services.gateway.tenants.account import owner_of

ONE = "/v1/responses/{response_id}"
MAX_READS = 4  # of one key at once, on one gateway. Further ones wait


class ItemPage(Struct):
    """One page of a response's input items."""

    object: Literal["list"]
    data: list[InputItem]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedResponse(Struct):
    """The reply to a response's deletion."""

    id: str
    object: Literal["response"]
    deleted: bool


class ItemId(Struct):
    """An item, decoded only as far as its id."""

    id: str


class UnparsedInput(Struct):
    """The input of a StoredItems, with each item still as JSON."""

    input: list[Raw]


class InputIds(Struct):
    """The same, with only each item's id."""

    input: list[ItemId]


class ResponseRoutes:
    """The handlers of OpenAI's Responses API."""

    def __init__(self, submitter: Submitter, store: ResponseStore) -> None:
        self._submitter = submitter
        self._store = store
        self._reading = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_READS))

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/v1/responses", self.create, ResponseBody, ResponseObject),
            HttpRoute("GET", ONE, self.retrieve, reply=ResponseObject),
            HttpRoute("DELETE", ONE, self.delete, reply=DeletedResponse),
            HttpRoute("GET", f"{ONE}/input_items", self.input_items, reply=ItemPage),
        ]

    async def create(self, request: Request) -> Response:
        """Respond to input items, with reasoning, text and tool calls."""
        body, context = await read_body(request, ResponseBody), context_of(request)
        prepared = await prepare_response(self._submitter, self._store, body, context)
        return await self._submitter.respond(context, prepared)

    async def retrieve(self, request: Request) -> Response:
        """Fetch a stored response."""
        if query(request, "stream", bool, False):
            problem = "A stored response cannot be streamed again."
            raise ApiError(problem, "stream", code="unsupported_parameter")
        async with self._reading[owner_of(request)]:
            data = await self._load(request, StoredPart.OBJECT)
        return Response(data, media_type="application/json")

    async def delete(self, request: Request) -> Response:
        """Erase a stored response. Those that continued it keep their own copy of its items."""
        id = request.path_params["response_id"]
        await self._store.delete(owner_of(request), id)
        return json_reply(DeletedResponse(id, "response", True))

    async def input_items(self, request: Request) -> Response:
        """List what a response read, newest first. Takes `order`, `limit` and `after`."""
        limit = query(request, "limit", Annotated[int, Meta(ge=1, le=100)], 20)
        step = 1 if query(request, "order", Literal["asc", "desc"], "desc") == "asc" else -1
        async with self._reading[owner_of(request)]:
            data = await self._load(request, StoredPart.ITEMS)
            ids = [item.id for item in (await decoded(data, InputIds)).input][::step]
            items: list[Any] = (await decoded(data, UnparsedInput)).input[::step]
        after = request.query_params.get("after")
        if after and after not in ids:
            raise ApiError("after must be an id from an earlier page.", "after")
        start = ids.index(after) + 1 if after else 0
        page, more = slice(start, start + limit), len(ids) > start + limit
        first, last = (ids[page][0], ids[page][-1]) if ids[page] else (None, None)
        return json_reply(ItemPage("list", items[page], first, last, more))

    async def _load(self, request: Request, part: StoredPart) -> bytes:
        id = request.path_params["response_id"]
        return await self._store.load(owner_of(request), id, part, "response_id")
