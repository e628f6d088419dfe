"""Prepares a Responses request, or a batch's line: its history, its plan and its reply."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET, Raw
from msgspec.json import encode
from msgspec.structs import replace

from sluice.services.gateway.api.chat_plan import ChatPlan, plan_chat
from sluice.services.gateway.api.responses.body import ResponseBody
from sluice.services.gateway.api.responses.conversation import (
    FIELD_NAMES,
    translate,
    without_oldest_turns,
)
from sluice.services.gateway.api.responses.history import with_history
from sluice.services.gateway.api.responses.items import (
    InputItem,
    MessageItem,
    OutputItem,
    give_unique_ids,
    read_items,
)
from sluice.services.gateway.api.responses.reply import ResponseReply, WholeResponse
from sluice.services.gateway.api.responses.store import ResponseStore
from sluice.services.gateway.api.responses.tools import Toolbox
from sluice.services.gateway.generation.context import RequestContext
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import PARSED_BYTE
from sluice.services.gateway.http.errors import ApiError

T = TypeVar("T")

INLINE_CLAIM_BYTES = 2**19
STORED_BODIES = 2  # the input that is stored may be as large as so many bodies
OPEN_ENDED_SHARE = 8  # truncation leaves one part in so many for an output with no stated limit


async def prepare_response(
    submitter: Submitter, store: ResponseStore, body: ResponseBody, context: RequestContext
) -> PreparedRequest:
    """Plan a response and its reply. Raises ApiError, in the words of this API."""
    in_thread = partial(_in_thread, submitter, context)
    items = await in_thread(read_items, body.input)
    items = await with_history(store, context, body.previous_response_id, items)
    try:
        plan, toolbox, items = await _plan_to_fit(submitter, body, items, context)
    except ApiError as error:
        error.param = FIELD_NAMES.get(error.param or "", error.param)
        raise
    save = None
    if body.store and store.quota:
        stored = await in_thread(_stored_input, items, STORED_BODIES * context.claim.max_body_bytes)
        save = partial(_save, store, context.tenant, stored)
    reply = ResponseReply(plan, submitter.model, body, toolbox, save)
    writer = None if body.stream else WholeResponse(reply, context.claim)
    return PreparedRequest(plan.job, reply, writer)


async def _plan_to_fit(
    submitter: Submitter, body: ResponseBody, items: list[InputItem], context: RequestContext
) -> tuple[ChatPlan, Toolbox, list[InputItem]]:
    """Plan the conversation. With `truncation: "auto"`, drop old turns until it fits."""
    length = submitter.model.max_model_len
    room = length - (body.max_tokens or length // OPEN_ENDED_SHARE)
    while True:
        conversation, toolbox = await _in_thread(submitter, context, translate, body, items)
        fewer = without_oldest_turns(items) if body.truncation == "auto" else None
        try:
            plan = await plan_chat(submitter.model, conversation, context)
            if fewer is None or len(plan.job.prompts[0]) <= room:
                return plan, toolbox, items
        except ApiError as error:
            if fewer is None or error.code != "context_length_exceeded":
                raise
        items = fewer


async def _in_thread(
    submitter: Submitter, context: RequestContext, work: Callable[..., T], *arguments: Any
) -> T:
    """Call `work`, in a thread if the request is large enough to hold up other streams."""
    if context.claim.bytes <= INLINE_CLAIM_BYTES:
        return work(*arguments)
    size = context.claim.bytes // PARSED_BYTE
    return await submitter.model.threads.run(context.tenant, size, partial(work, *arguments))


def _stored_input(items: list[InputItem], most: int) -> Raw:
    give_unique_ids(items)
    if len(data := encode(items)) > most:
        problem = (
            f"With its history, the input has {len(data)} bytes; the most that is stored is "
            f"{most}. Shorten it, or set store to false."
        )
        raise ApiError(problem, "input", status=413, code="body_too_large")
    return Raw(data)


async def _save(
    store: ResponseStore, owner: str, input: Raw, id: str, data: bytes, output: list[OutputItem]
) -> bool:
    items = {"input": input, "output": list(map(_without_logprobs, output))}  # a StoredItems
    return await store.save(owner, id, data, encode(items))


def _without_logprobs(item: OutputItem) -> OutputItem:
    if isinstance(item, MessageItem) and isinstance(item.content, list):
        return replace(item, content=[replace(part, logprobs=UNSET) for part in item.content])
    return item
