"""POST /v1/chat/completions."""

from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.openai.chat_reply import (
    ChatReply,
)
from sluice.services.gateway.api.openai.spoken_reply import SpokenReply
from sluice.services.gateway.generation.context import RequestContext, context_of
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.audio import name_of
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import ChatBody, ChosenTool, Function
from sluice.services.gateway.speech.pipeline import Pipeline, need_pipeline
from sluice.services.gateway.speech.spoken_chat import SpokenChat
from sluice.services.gateway.text.grammar.builder import ReplyStructure, ToolCallConstraint
from sluice.services.gateway.text.grammar.cache import answer_constraint
from sluice.services.gateway.text.parsers.chat import ChatParser, Thinking
from sluice.services.gateway.text.parsers.formats import ToolFormat
from sluice.services.gateway.text.served_model import ServedModel


async def chat(submitter: Submitter, pipeline: Pipeline | None, request: Request) -> Response:
    """Reply to a conversation, with text, tool calls or audio."""
    body, context = await read_body(request, ChatBody), context_of(request)
    prepared = await prepare_chat(submitter.model, pipeline, body, context)
    return await submitter.respond(context, prepared)


async def prepare_chat(
    model: ServedModel, pipeline: Pipeline | None, body: ChatBody, context: RequestContext
) -> PreparedRequest:
    """Render and tokenize a chat and check its grammar, for a request or a batch's line."""
    model.check_name(body.model)
    if body.audio:
        await need_pipeline(pipeline, "modalities").check(name_of(body.audio.voice), "audio")
    text, prompt = await model.chat_prompt(body, context.tenant)
    reasoning, tools = model.chat.reasoning, model.chat.tool_format(body)
    thinking = model.chat.thinking_after(text, body)
    job = Job(
        options=body,
        prompts=[prompt],
        prompt_field="messages",
        stream=body.stream,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        prompt_top_logprobs=body.prompt_logprobs,
        grammar=await _grammar(context, model, body, tools, thinking),
        cache_salt=body.cache_salt,
        priority=body.priority,
        names=[body.request_id],
    )
    new_parser = None
    if reasoning or tools:
        offered = {function.name for function in body.callable_functions}
        most = None if body.parallel_tool_calls else 1
        new_parser = partial(ChatParser, reasoning, thinking, tools, offered, most)
        if body.skip_special_tokens:
            job.token_bytes = model.chat.tool_bytes if tools else model.chat.reasoning_bytes
    if not (body.audio and pipeline):
        return PreparedRequest(job, ChatReply(job, model, body, new_parser))

    job.stream = True  # to the stages, if not to the client
    reply = SpokenReply(job, model, body, new_parser)
    names = list(filter(None, (reply.id, context.name, body.request_id)))
    writer = SpokenChat(pipeline, reply, prompt, names, context.tenant, body.audio, body.stream)
    return PreparedRequest(job, reply, writer)


async def _grammar(
    context: RequestContext,
    model: ServedModel,
    body: ChatBody,
    tools: ToolFormat | None,
    thinking: Thinking,
) -> str | None:
    field, answer = answer_constraint(body)
    shape, functions = ReplyStructure(answer), body.callable_functions
    if tools and (answer or body.forces_a_call or any(f.strict for f in functions)):
        schemas = {f.name: _arguments_schema(f, body.forces_a_call) for f in functions}
        parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, ChosenTool)
        not_strict = tuple(f.name for f in functions if not f.strict)
        shape.calls = ToolCallConstraint(tools, schemas, body.forces_a_call, parallel, not_strict)
        if body.forces_a_call or not answer:
            shape.answer, field = None, "tools"
    elif not answer:
        return None
    if thinking != "over":
        shape.reasoning, shape.reasoning_is_open = model.chat.reasoning, thinking == "open"
    return await model.grammars.for_structure(shape, field, context.disconnected, context.tenant)


def _arguments_schema(function: Function, forced: bool) -> dict[str, Any]:
    if not forced and not function.strict:
        return {"type": "object"}
    schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
    if schema["type"] != "object":
        if not function.strict:
            return {"type": "object"}
        raise ApiError(f"The parameters of {function.name} must be of type object.", "tools")
    return schema
