"""What a request takes from stored responses: the previous one's items, and those it refers to."""

import asyncio
from typing import TypeVar

import msgspec
from msgspec import Struct

from sluice.services.gateway.api.responses.items import (
    OUTPUT_ID,
    InputItem,
    ItemReference,
    OutputItem,
)
from sluice.services.gateway.api.responses.store import ResponseStore, StoredPart
from sluice.services.gateway.generation.context import RequestContext
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.body import INLINE_BODY_BYTES, parsed_size
from sluice.services.gateway.http.errors import ApiError

T = TypeVar("T")


class StoredItems(Struct):
    """All that a response read, its history included, and what it said. So it needs no other."""

    input: list[InputItem]
    output: list[OutputItem]


class StoredOutput(Struct):
    """The output alone of a StoredItems."""

    output: list[OutputItem]


async def with_history(
    store: ResponseStore, context: RequestContext, previous: str | None, items: list[InputItem]
) -> list[InputItem]:
    """Put the previous response's items before `items`, and resolve the references among them."""
    claim, history = context.claim, list[InputItem]()
    if previous:
        data = await store.load(context.tenant, previous, StoredPart.ITEMS, "previous_response_id")
        claim.raise_to(claim.bytes + parsed_size(data))
        stored = await decoded(data, StoredItems)
        history += [*stored.input, *stored.output]
    wanted = {item.id for item in items if isinstance(item, ItemReference)}
    found, read = dict[str | None, InputItem](), 0
    for id in wanted:
        if id not in found and (match := OUTPUT_ID.fullmatch(id)):
            data = await store.load(context.tenant, f"resp_{match[1]}", StoredPart.ITEMS, "input")
            if (read := read + len(data)) > limits.MAX_REQUEST_BYTES:
                problem = "The input refers to too many stored responses. Use previous_response_id."
                raise ApiError(problem, "input")
            output = (await decoded(data, StoredOutput)).output
            claim.raise_to(claim.bytes + parsed_size(msgspec.json.encode(output)))
            found |= {item.id: item for item in output}
        if id not in found:
            problem = f"No stored response has an output item with the id {id[:80]!r}."
            raise ApiError(problem, "input", status=404, code="item_not_found")
    if len(wanted) < sum(isinstance(item, ItemReference) for item in items):
        raise ApiError("The input refers to one item twice.", "input")
    return history + [found[i.id] if isinstance(i, ItemReference) else i for i in items]


async def decoded(data: bytes, kind: type[T]) -> T:
    if len(data) > INLINE_BODY_BYTES:
        return await asyncio.to_thread(msgspec.json.decode, data, type=kind)
    return msgspec.json.decode(data, type=kind)
