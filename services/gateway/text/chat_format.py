"""A model's chat format: renders the prompt, and picks the reasoning and tool-call parsers."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

import msgspec

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import Conversation
from sluice.services.gateway.text.chat_messages import Message, content_of, plain_messages
from sluice.services.gateway.text.chat_template import ChatTemplate, find_template_source
from sluice.services.gateway.text.control_tokens import (
    AliasedText,
    Escaper,
    TypedTokens,
    control_tokens_among,
)
from sluice.services.gateway.text.parsers.chat import Thinking
from sluice.services.gateway.text.parsers.formats import (
    HERMES,
    THINK,
    TOOL_FORMATS,
    ToolFormat,
    choose_reasoning_format,
    choose_tool_format,
)
from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

UNTRUSTED_ROLES = ("user", "tool")
ASSISTANT_TEXTS = ("content", "reasoning", "reasoning_content")
UNTRUSTED_VARIABLES = ("tools", "documents")
# Qwen's tokenizers have these even where the template does not use them.
COMMON_MARKERS = [*THINK.markers, *HERMES.markers, "<tool_response>", "</tool_response>"]


class ChatFormat:
    """The model's chat templates, with the reasoning and tool-call formats that they imply."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, settings: Settings) -> None:
        source = find_template_source(folder, settings.chat_template) or ""
        tool_source = find_template_source(folder, settings.chat_template, "tool_use") or source
        templates = {
            text: ChatTemplate(text, tokenizer.special_tokens)
            for text in (source, tool_source)
            if text
        }
        self._template, self._tool_template = templates.get(source), templates.get(tool_source)
        self.reasoning = choose_reasoning_format(settings.reasoning_parser, source)
        self._tools = choose_tool_format(settings.tool_call_parser, tool_source)

        markers = self.reasoning.markers if self.reasoning else []
        self.reasoning_bytes = tokenizer.vocabulary.bytes_showing(markers)
        self.tool_bytes = tokenizer.vocabulary.bytes_showing(
            markers + (self._tools or HERMES).markers
        )
        self._tokenizer = tokenizer
        self._typed: TypedTokens | None = None
        if not settings.allow_special_tokens_in_messages:
            literals = {text for template in templates.values() for text in template.literals}
            known = " ".join(
                [*literals, *COMMON_MARKERS, *markers, *(self._tools or HERMES).markers]
            )
            tokens = control_tokens_among(tokenizer.aliases.of, tokenizer.flagged_special, known)
            rewrites = any(template.rewrites_text for template in templates.values())
            self._typed = TypedTokens(tokens, literals, rewrites)
            # A reply hides special tokens, so one in an assistant's turn was quoted as text.
            shown = {*markers, *(self._tools or HERMES).markers}
            self._quoted = TypedTokens(tokenizer.flagged_special - shown - {""}, (), False)
        if self._tools:
            name = next(name for name, known in TOOL_FORMATS.items() if known == self._tools)
            log.info("Tool calls are parsed in the %s format.", name)
        if self.reasoning:
            log.info("Text in %s is returned as reasoning.", self.reasoning.start)

    def render(self, body: Conversation) -> str:
        """Render the prompt. It is an AliasedText if a message has a control token as text."""
        template = self._tool_template if body.tools else self._template
        if template is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                "messages",
            )
        messages, variables = plain_messages(body.messages), _variables(body, template)
        if typed := self._typed:
            escaper, folds = Escaper(), self._tokenizer.folds_characters
            escaped = [_escaped(message, escaper, typed, self._quoted) for message in messages]
            given = {
                k: escaper.escape(variables[k], typed)
                for k in UNTRUSTED_VARIABLES
                if k in variables
            }
            if escaper.count or folds:
                text = _render(template, body, escaped, variables | given)
                aliased, any_typed = self._tokenizer.aliases.put_in(text, escaper.mark)
                if any_typed or folds:
                    return aliased
        return _render(template, body, messages, variables)

    def tool_format(self, body: Conversation) -> ToolFormat | None:
        if not body.callable_functions:
            return None
        if self._tools is None and not body.forces_a_call:
            raise ApiError(
                "Sluice does not know how this model writes tool calls. Start the server with "
                '--tool-call-parser, or set tool_choice to "required" or to a function.',
                "tool_choice",
            )
        return self._tools or HERMES  # a grammar can make any model write that

    def thinking_after(self, prompt: str, body: Conversation) -> Thinking:
        """Tell whether a reply starts inside its reasoning, which a template may open or close."""
        if self.reasoning is None:
            return "over"
        start, end = self.reasoning.start, self.reasoning.end
        if body.continue_final_message:
            if self._typed and body.messages[-1]["role"] in UNTRUSTED_ROLES:
                return "over"
            final = content_of(body.messages[-1], len(body.messages) - 1)
            return "open" if final.rfind(start) > final.rfind(end) else "over"
        if isinstance(prompt, AliasedText):
            start, end = (self._tokenizer.aliases.of.get(each, each) for each in (start, end))
        tail = prompt[-256:].rstrip()
        return "open" if tail.endswith(start) else "over" if tail.endswith(end) else "possible"


def _render(
    template: ChatTemplate, body: Conversation, messages: list[Message], variables: dict[str, Any]
) -> str:
    continued = body.continue_final_message
    text = template.render(messages, variables, continued=continued)
    if body.callable_functions:
        try:
            bare = template.render(messages, variables | {"tools": None}, continued=continued)
        except ApiError:  # it cannot do without them
            return text
        if bare == text:
            raise _ignored("tools")
    return text


def _escaped(
    message: Message, escaper: Escaper, typed: TypedTokens, quoted: TypedTokens
) -> Message:
    if message["role"] in UNTRUSTED_ROLES:
        return {k: v if k == "role" else escaper.escape(v, typed) for k, v in message.items()}
    if message["role"] != "assistant":
        return message
    changes = {k: escaper.escape(message[k], quoted) for k in ASSISTANT_TEXTS if k in message}
    if isinstance(calls := message.get("tool_calls"), list):
        changes["tool_calls"] = [_escaped_call(call, escaper, typed) for call in calls]
    return message | changes


def _escaped_call(call: Any, escaper: Escaper, typed: TypedTokens) -> Any:
    """Escape a tool call's name and arguments, into which a model may copy what a user typed."""
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    escaped = {key: escaper.escape(value, typed) for key, value in function.items()}
    if isinstance(arguments := function.get("arguments"), str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # rendering refuses these
            parsed = msgspec.json.decode(arguments)  # as JSON may spell `<` with its code
            if (marked := escaper.escape(parsed, typed)) != parsed:
                escaped["arguments"] = json.dumps(marked, ensure_ascii=False)
    return call | {"function": escaped}


def _variables(body: Conversation, template: ChatTemplate) -> dict[str, Any]:
    prompts = body.add_generation_prompt is not False and not body.continue_final_message
    variables: dict[str, Any] = {"add_generation_prompt": prompts}
    if body.tools:
        variables["tools"] = msgspec.to_builtins(body.tools)
    if body.documents:
        if "documents" not in template.variables:
            raise _ignored("documents")
        variables["documents"] = body.documents
    if effort := body.reasoning_effort:
        thinks = effort != "none"
        switches = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        if thinks and not template.variables & switches.keys():
            raise _ignored("reasoning_effort")
        variables |= switches
    return variables | body.chat_template_kwargs


def _ignored(field: str) -> ApiError:
    return ApiError(
        f"This model's chat template would ignore {field}. Leave the field out, or start the "
        "server with a --chat-template that reads it.",
        field,
        code="unsupported_parameter",
    )
