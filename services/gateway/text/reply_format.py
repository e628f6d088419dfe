"""What a conversation's tools and constraints mean for its reply: the grammar and the parser."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import ChosenTool, Conversation, Function
from sluice.services.gateway.text.chat_format import ChatFormat
from sluice.services.gateway.text.grammar.builder import ReplyStructure, ToolCallConstraint
from sluice.services.gateway.text.grammar.cache import answer_constraint
from sluice.services.gateway.text.parsers.chat import ChatParser
from sluice.services.gateway.text.parsers.formats import KIMI, ToolFormat
from sluice.services.gateway.text.template_needs import next_call_number


@dataclass(slots=True)
class ReplyFormat:
    """How the model is made to write one conversation's reply, and how that is read."""

    structure: ReplyStructure | None  # for the grammar. None leaves the model free
    field: str  # to blame if the grammar is refused
    new_parser: Callable[[], ChatParser] | None = None  # None if all the text is content
    token_bytes: list[bytes] | None = None  # the text of each token, with the markers shown


def reply_format(chat: ChatFormat, conversation: Conversation, prompt: str) -> ReplyFormat:
    """Work out the format of the reply that follows a conversation's rendered prompt."""
    reasoning, tools = chat.reasoning, chat.tool_format(conversation)
    thinking = chat.thinking_after(prompt, conversation)
    form = ReplyFormat(*_structure(conversation, tools))
    if form.structure and thinking != "over":
        form.structure.reasoning, form.structure.reasoning_is_open = reasoning, thinking == "open"
    if reasoning or tools:
        offered = {f.name: f.parameters or {} for f in conversation.callable_functions}
        most = None if conversation.parallel_tool_calls else 1
        earlier = next_call_number(conversation.messages) if tools == KIMI else 0
        if reasoning and form.structure:  # a grammar makes the model open its reasoning
            reasoning = replace(reasoning, may_omit_start=False)
        form.new_parser = partial(ChatParser, reasoning, thinking, tools, offered, most, earlier)
        if conversation.skip_special_tokens:
            form.token_bytes = chat.tool_bytes if tools else chat.reasoning_bytes
    return form


def _structure(
    conversation: Conversation, tools: ToolFormat | None
) -> tuple[ReplyStructure | None, str]:
    field, answer = answer_constraint(conversation)
    forced, functions = conversation.forces_a_call, conversation.callable_functions
    if not (tools and (answer or forced or any(f.strict for f in functions))):
        return ReplyStructure(answer) if answer else None, field
    if forced or not answer:
        answer, field = None, "tools"
    schemas = {f.name: _arguments_schema(f, forced) for f in functions}
    named = isinstance(conversation.tool_choice, ChosenTool)
    parallel = conversation.parallel_tool_calls and not named
    not_strict = tuple(f.name for f in functions if not f.strict)
    shape = ReplyStructure(answer)
    shape.calls = ToolCallConstraint(tools, schemas, forced, parallel, not_strict)
    return shape, field


def _arguments_schema(function: Function, forced: bool) -> dict[str, Any]:
    if not forced and not function.strict:
        return {"type": "object"}
    schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
    if schema["type"] != "object":
        if not function.strict:
            return {"type": "object"}
        raise ApiError(f"The parameters of {function.name} must be of type object.", "tools")
    return schema
