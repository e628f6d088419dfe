"""POST /v1/messages and POST /v1/messages/count_tokens."""

import asyncio

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.anthropic.body import CountBody, MessagesBody
from sluice.services.gateway.api.anthropic.conversation import conversation_of
from sluice.services.gateway.api.anthropic.reply import MessageReply
from sluice.services.gateway.api.chat_plan import plan_chat
from sluice.services.gateway.api.images import with_image_tokens
from sluice.services.gateway.generation.context import RequestContext, context_of
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.routes import json_reply
from sluice.services.gateway.inputs.openai_bodies import Conversation
from sluice.services.gateway.text.served_model import size_of_chat

INLINE_BYTES = 2**19  # a parsed body that takes more is translated in a thread


class TokenCount(Struct):
    """How many tokens a conversation's prompt has."""

    input_tokens: int


async def messages(submitter: Submitter, request: Request) -> Response:
    """Reply to a conversation, as Anthropic's Messages API does."""
    conversation, context = await _read(request, MessagesBody)
    plan = await plan_chat(submitter.model, conversation, context)
    plan.job.may_fill_context = True
    prepared = PreparedRequest(plan.job, MessageReply(plan, submitter.model))
    return await submitter.respond(context, prepared)


async def count_tokens(submitter: Submitter, request: Request) -> Response:
    """Count the tokens of a conversation's prompt, even of one too long to run."""
    (conversation, context), model = await _read(request, CountBody), submitter.model
    await model.find_adapter(conversation.model)

    def tokenize() -> list[int]:
        return model.encode(model.render(conversation), "messages", add_special_tokens=False)

    prompt = await model.threads.run(context.tenant, size_of_chat(conversation), tokenize)
    return json_reply(
        TokenCount(len(await with_image_tokens(model, prompt, conversation, context)))
    )


async def _read(request: Request, kind: type[CountBody]) -> tuple[Conversation, RequestContext]:
    body, context = await read_body(request, kind), context_of(request)
    if context.claim.bytes > INLINE_BYTES:
        return await asyncio.to_thread(conversation_of, body), context
    return conversation_of(body), context
