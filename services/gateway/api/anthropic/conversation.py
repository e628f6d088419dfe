"""Translates a Messages body into the conversation that every chat API shares."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec

from sluice.services.gateway.api.anthropic.blocks import (
    DocumentBlock,
    ImageBlock,
    InputBlock,
    RedactedThinkingBlock,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from sluice.services.gateway.api.anthropic.body import (
    ClientTool,
    CountBody,
    InputMessage,
    MessagesBody,
    ToolUsePolicy,
)
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import (
    ChosenFunction,
    ChosenTool,
    Conversation,
    Function,
    NamedSchema,
    ResponseFormat,
    Tool,
)
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.text.chat_messages import Message, image_part

Part = str | dict[str, Any]  # a text, or an image

# Claude Code's first line is for Anthropic's billing. It changes, and would spoil the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


def conversation_of(body: CountBody) -> Conversation:
    """Raises ApiError."""
    fields = {name: getattr(body, name) for name in Options.__struct_fields__} | _thinking(body)
    if isinstance(body, MessagesBody):
        fields |= {name: getattr(body, name) for name in ("cache_salt", "priority", "request_id")}
        fields |= {"stream": body.stream, "stop": body.stop_sequences or body.stop}
    messages, is_prefilled = _messages(body)
    if form := body.output_config.format or body.output_format:
        fields["response_format"] = ResponseFormat("json_schema", NamedSchema(form.schema))
    conversation = Conversation(
        model=body.model,
        messages=messages,
        continue_final_message=is_prefilled,
        tools=[_tool(tool) for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        **fields,
    )
    if is_prefilled and form:
        problem = "A last message of the assistant's cannot be continued under an output format."
        raise ApiError(problem, "output_config")
    return conversation


def _messages(body: CountBody) -> tuple[list[Message], bool]:
    """The chat's messages, and whether the reply continues the last of them."""
    messages: list[Message] = []
    turns = [InputMessage("system", body.system), *body.messages]  # type: ignore[arg-type]
    for role, run in groupby(turns, lambda turn: turn.role):  # a run of one role is one turn
        blocks = [block for turn in run for block in _blocks(turn.content)]
        messages += _from_assistant(blocks) if role == "assistant" else _from_other(role, blocks)
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    if not 0 < len(messages) <= limits.MAX_MESSAGES:
        problem = f"messages must hold 1 to {limits.MAX_MESSAGES} turns and tool results."
        raise ApiError(problem, "messages")
    last = messages[-1]
    return messages, last["role"] == "assistant" and "tool_calls" not in last


def _from_assistant(blocks: list[InputBlock]) -> list[Message]:
    others = (ThinkingBlock, RedactedThinkingBlock, ToolUseBlock)
    parts = _parts(block for block in blocks if not isinstance(block, others))
    message: Message = {"role": "assistant", "content": _content(parts, "")}
    if reasoning := [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]:
        message["reasoning"] = "\n".join(reasoning)
    if calls := [_call(block) for block in blocks if isinstance(block, ToolUseBlock)]:
        message["tool_calls"] = calls
    return [message]


def _from_other(role: str, blocks: list[InputBlock]) -> list[Message]:
    """A turn's tool results, which templates want straight after the calls, and then its text."""
    messages = [_result(block) for block in blocks if isinstance(block, ToolResultBlock)]
    parts = list(_parts(block for block in blocks if not isinstance(block, ToolResultBlock)))
    if role == "system":
        parts = [BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in parts]
    if any(parts) or (role == "user" and not messages):
        messages.append({"role": role, "content": _content(filter(None, parts), "\n")})
    return messages


def _call(block: ToolUseBlock) -> dict[str, Any]:
    function = {"name": block.name, "arguments": _json(block.input)}
    return {"id": block.id, "type": "function", "function": function}


def _result(block: ToolResultBlock) -> Message:
    content = _content(_parts(_blocks(block.content or "")), "\n")
    if block.is_error:  # no template has a place for that
        content = f"Error: {content}" if isinstance(content, str) else ["Error: ", *content]
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _content(parts: Iterable[Part], separator: str) -> str | list[Part]:
    """Join neighbouring texts. With no image, that leaves one."""
    content: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike: list[Any] = list(run)
        content += [separator.join(alike)] if is_text else alike
    return content if any(isinstance(part, dict) for part in content) else "".join(content)


def _blocks(content: str | Iterable[InputBlock]) -> Iterable[InputBlock]:
    return [TextBlock(content)] if isinstance(content, str) else content


def _parts(blocks: Iterable[InputBlock]) -> Iterator[Part]:
    for block in blocks:
        match block:
            case TextBlock(text):
                yield text
            case DocumentBlock(source, title, context):
                yield from filter(None, [title, context, source.data])
                yield from filter(None, _parts(_blocks(source.content)))
            case SearchResultBlock(source, title, content):
                yield from (title, source, *_parts(content))
            case ImageBlock(source):
                is_url = source.type == "url"
                yield image_part(source.url if is_url else f"data:;base64,{source.data}")
            case ToolReferenceBlock(name):
                yield name
            case _:
                kind = block.__struct_config__.tag
                raise ApiError(
                    f"messages hold a {kind} block in the wrong role's turn.", "messages"
                )


def _tool(tool: ClientTool) -> Tool:
    description = tool.description
    if tool.input_examples:
        description = (
            f"{description or ''}\nExamples of input: {_json(tool.input_examples)}".strip()
        )
    return Tool(function=Function(tool.name, description, tool.input_schema, tool.strict))


def _tool_choice(policy: ToolUsePolicy) -> Literal["auto", "none", "required"] | ChosenTool:
    if policy.type == "tool":
        return ChosenTool(ChosenFunction(policy.name or ""))
    return "required" if policy.type == "any" else policy.type


def _thinking(body: CountBody) -> dict[str, Any]:
    """The conversation's fields for reasoning. With no word on it, the template decides."""
    thinking, variables = body.thinking, body.chat_template_kwargs
    fields: dict[str, Any] = {"reasoning_effort": body.output_config.effort}
    if thinking and thinking.type in ("disabled", "between_tools"):
        fields["reasoning_effort"] = "none"
    elif thinking:
        variables = {"enable_thinking": True, "thinking": True} | variables
        if thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = thinking.budget_tokens
    return fields | {"chat_template_kwargs": variables}


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
