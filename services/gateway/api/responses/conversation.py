"""Translates a Responses request, with its input items, into the neutral conversation."""

import json
from itertools import groupby
from typing import Any

from sluice.services.gateway.api.responses.body import AnswerFormat, ResponseBody
from sluice.services.gateway.api.responses.items import (
    AddedToolsItem,
    AgentMessageItem,
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    FunctionResultItem,
    InputItem,
    MessageItem,
    ReasoningItem,
    SearchCallItem,
    SearchResultItem,
    parts_of,
    texts_of,
)
from sluice.services.gateway.api.responses.tools import CUSTOM_ARGUMENT, SEARCH, Toolbox, flat_name
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import Conversation, NamedSchema, ResponseFormat
from sluice.services.gateway.inputs.options import Options

Message = dict[str, Any]

# What this API calls a conversation's fields, for errors.
FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
SHARED_FIELDS = (
    *Options.__struct_fields__,
    *("model", "parallel_tool_calls", "top_logprobs", "continue_final_message", "stream"),
    *("chat_template_kwargs", "cache_salt", "priority", "request_id"),
)


class ResponseConversation(Conversation, kw_only=True):
    """A conversation whose errors name the fields of the Responses API."""

    @classmethod
    def json_name(cls, field: str) -> str:
        return FIELD_NAMES.get(field, field)


def translate(body: ResponseBody, items: list[InputItem]) -> tuple[Conversation, Toolbox]:
    """Make the conversation that `items` tell. They hold the history and the body's own input."""
    loaded = [tool for item in items if isinstance(item, AddedToolsItem) for tool in item.tools]
    toolbox = Toolbox(body.tools, loaded)
    tools, choice = toolbox.offer(body.tool_choice)
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages += _messages(items)
    if not 0 < len(messages) <= limits.MAX_MESSAGES:
        raise ApiError(f"The input must make 1 to {limits.MAX_MESSAGES} messages.", "input")
    conversation = ResponseConversation(
        messages=messages,
        tools=tools,
        tool_choice=choice,
        logprobs=body.wants_logprobs,
        reasoning_effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
        response_format=_response_format(body.text.format),
        **{name: getattr(body, name) for name in SHARED_FIELDS},
    )
    return conversation, toolbox


def without_oldest_turns(items: list[InputItem]) -> list[InputItem] | None:
    """Drop the older half of the turns, but no instructions or tools. None if one turn is left."""
    starts = [index for index, item in enumerate(items) if _role_of(item) == "user"]
    if len(starts) < 2:
        return None
    cut = starts[len(starts) // 2]
    kept = [item for item in items[:cut] if _role_of(item) in ("system", "developer", None)]
    return kept + items[cut:]


def _response_format(form: AnswerFormat | None) -> ResponseFormat | None:
    if form is None:
        return None
    return ResponseFormat(form.type, None if form.schema is None else NamedSchema(form.schema))


def _role_of(item: InputItem) -> str | None:
    """The role of the message that an item belongs to. None for one that only offers tools."""
    match item:
        case MessageItem():
            return item.role
        case AgentMessageItem():
            return "user"
        case FunctionResultItem() | SearchResultItem():
            return "tool"
        case ReasoningItem() | CallItem() | SearchCallItem():
            return "assistant"
    return None


def _messages(items: list[InputItem]) -> list[Message]:
    messages: list[Message] = []
    names: dict[str, str] = {}  # by call id. Some templates name the function in its result
    for role, run in groupby(filter(_role_of, items), _role_of):
        if role != "assistant":
            messages += [_message(item, role, names) for item in run]
        elif turn := _assistant_turn(list(run)):
            messages.append(turn)
            names |= {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
    return messages


def _message(item: Any, role: str | None, names: dict[str, str]) -> Message:
    if role != "tool":
        return {"role": role, "content": parts_of(item.content)}
    if isinstance(item, SearchResultItem):
        content = [f"These tools can now be called: {', '.join(Toolbox([], item.tools).by_name)}"]
    else:
        content = parts_of(item.output)
    id = item.call_id or ""
    return {"role": role, "content": content, "tool_call_id": id, "name": names.get(id)}


def _assistant_turn(items: list[InputItem]) -> Message | None:
    """Join the reasoning, the text and the calls of one turn into one message."""
    texts, thoughts, calls = [], [], []
    for item in items:
        match item:
            case MessageItem():
                texts += texts_of(item.content)
            case ReasoningItem():
                thoughts += texts_of(item.content or item.summary)
            case FunctionCallItem():
                calls.append(_call(item, item.arguments))
            case CustomCallItem():
                calls.append(_call(item, _json({CUSTOM_ARGUMENT: item.input})))
            case SearchCallItem():
                calls.append(_call(item, _json(item.arguments or {})))
    if not (texts or thoughts or calls):
        return None
    reasoning = "\n".join(thoughts) or None
    return {"role": "assistant", "content": texts, "reasoning": reasoning, "tool_calls": calls}


def _call(item: CallItem | SearchCallItem, arguments: str) -> dict[str, Any]:
    name = flat_name(item.namespace or None, item.name) if isinstance(item, CallItem) else SEARCH
    function = {"name": name, "arguments": arguments}
    return {"id": item.call_id or "", "type": "function", "function": function}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
