"""POST /tokenize and POST /detokenize, as vLLM has them."""

from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.generation.submit import Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import MAX_DETOKENIZED_BYTES
from sluice.services.gateway.inputs.openai_bodies import ChatBody, Messages, ReasoningEffort, Tools
from sluice.services.gateway.inputs.sampling import check_ids
from sluice.services.gateway.inputs.unsupported import refuse_unsupported
from sluice.services.gateway.tenants.account import owner_of
from sluice.services.gateway.text.served_model import size_of_chat


class TokenizeBody(Struct):
    """Give `prompt`, or `messages` with any of the fields after it."""

    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = []
    documents: list[dict[str, Any]] = []
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    chat_template: str | None = None


class Tokens(Struct):
    """The token ids of a prompt."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeBody(Struct):
    """The token ids to turn into text."""

    tokens: list[int]
    model: str | None = None


class Detokenized(Struct):
    """The text of the token ids."""

    prompt: str


async def tokenize(submitter: Submitter, request: Request) -> Response:
    """The token ids of a prompt or of a conversation, even of one too long to run."""
    body, model = await read_body(request, TokenizeBody), submitter.model
    model.check_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either prompt or messages.", "prompt")
    if body.chat_template is not None:
        refuse_unsupported({"chat_template": body.chat_template}, ())
    max_model_len = submitter.max_model_len
    given = _as_chat(body) if body.prompt is None else body.prompt

    def write() -> bytes:
        text = given if isinstance(given, str) else model.chat.render(given)
        special = (
            body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        )
        tokens = model.encode(text, "prompt", add_special_tokens=special)
        pieces = None
        if body.return_token_strs:
            check_ids(tokens, model.vocab_size, "prompt")
            pieces = [model.tokenizer.vocabulary.pieces[token] for token in tokens]
        return msgspec.json.encode(Tokens(len(tokens), max_model_len, tokens, pieces))

    size = len(given) if isinstance(given, str) else size_of_chat(given)
    reply = await model.threads.run(owner_of(request), size, write)
    return Response(reply, media_type="application/json")


async def detokenize(submitter: Submitter, request: Request) -> Response:
    """The text of token ids, special ones included."""
    body, model = await read_body(request, DetokenizeBody), submitter.model
    model.check_name(body.model)

    def write() -> bytes:
        check_ids(body.tokens, model.vocab_size, "tokens")
        vocabulary = model.tokenizer.vocabulary
        if sum(len(vocabulary.token_bytes[token]) for token in body.tokens) > MAX_DETOKENIZED_BYTES:
            raise ApiError(f"tokens spell over {MAX_DETOKENIZED_BYTES} bytes of text.", "tokens")
        return msgspec.json.encode(Detokenized(vocabulary.decode(body.tokens)))

    reply = await model.threads.run(owner_of(request), len(body.tokens), write)
    return Response(reply, media_type="application/json")


def _as_chat(body: TokenizeBody) -> ChatBody:
    return ChatBody(
        messages=body.messages or [],
        tools=body.tools,
        documents=body.documents,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
    )
