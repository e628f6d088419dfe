"""POST /tokenize, POST /detokenize and GET /tokenizer_info, as vLLM has them."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.images import with_image_tokens
from sluice.services.gateway.generation.context import context_of
from sluice.services.gateway.generation.submit import Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import MAX_DETOKENIZED_BYTES
from sluice.services.gateway.inputs.openai_bodies import ChatBody, Messages, ReasoningEffort, Tools
from sluice.services.gateway.inputs.sampling import check_ids
from sluice.services.gateway.inputs.unsupported import refuse_unsupported
from sluice.services.gateway.tenants.account import owner_of
from sluice.services.gateway.text.chat_template import find_template_source
from sluice.services.gateway.text.served_model import ServedModel, size_of_chat
from sluice.shared.model.folder import read_json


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
    await model.find_adapter(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either prompt or messages.", "prompt")
    if body.chat_template is not None:
        refuse_unsupported({"chat_template": body.chat_template}, ())
    max_model_len = model.max_model_len
    given = _as_chat(body) if body.prompt is None else body.prompt

    def encode() -> list[int]:
        text = given if isinstance(given, str) else model.render(given)
        special = (
            body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        )
        return model.encode(text, "prompt", add_special_tokens=special)

    def write() -> bytes:
        pieces = None
        if body.return_token_strs:
            check_ids(tokens, model.vocab_size, "prompt")
            pieces = [model.tokenizer.vocabulary.pieces[token] for token in tokens]
        return msgspec.json.encode(Tokens(len(tokens), max_model_len, tokens, pieces))

    size = len(given) if isinstance(given, str) else size_of_chat(given)
    tokens = await model.threads.run(owner_of(request), size, encode)
    if not isinstance(given, str):
        tokens = await with_image_tokens(model, tokens, given, context_of(request))
    reply = await model.threads.run(owner_of(request), len(tokens), write)
    return Response(reply, media_type="application/json")


async def detokenize(submitter: Submitter, request: Request) -> Response:
    """The text of token ids, special ones included."""
    body, model = await read_body(request, DetokenizeBody), submitter.model
    await model.find_adapter(body.model)

    def write() -> bytes:
        check_ids(body.tokens, model.vocab_size, "tokens")
        vocabulary = model.tokenizer.vocabulary
        if sum(len(vocabulary.token_bytes[token]) for token in body.tokens) > MAX_DETOKENIZED_BYTES:
            raise ApiError(f"tokens spell over {MAX_DETOKENIZED_BYTES} bytes of text.", "tokens")
        return msgspec.json.encode(Detokenized(vocabulary.decode(body.tokens)))

    reply = await model.threads.run(owner_of(request), len(body.tokens), write)
    return Response(reply, media_type="application/json")


def tokenizer_info(model: ServedModel) -> Callable[[Request], Awaitable[Response]]:
    """Make the handler of /tokenizer_info, with the files as they are at the start."""
    folder = model.tokenizer.folder
    config = read_json(folder / "tokenizer_config.json", optional=True)
    info = {key: value for key, value in config.items() if not key.endswith(("_file", "_path"))}
    info |= model.tokenizer.special_tokens
    info["tokenizer_class"] = config.get("tokenizer_class") or "PreTrainedTokenizerFast"
    info["chat_template"] = find_template_source(folder, model.settings.chat_template)
    reply = msgspec.json.encode(info)

    async def handle(request: Request) -> Response:
        """The tokenizer's config, with its special tokens and the chat template in use."""
        return Response(reply, media_type="application/json")

    return handle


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
