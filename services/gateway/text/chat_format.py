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
from sluice.services.gateway.text.chat_template import (
    ChatTemplate,
    find_template_source,
    is_the_templates_fault,
)
from sluice.services.gateway.text.control_tokens import (
    AliasedText,
    Escaper,
    TypedTokens,
    control_tokens_among,
)
from sluice.services.gateway.text.parsers.chat import Thinking
from sluice.services.gateway.text.parsers.detect import choose_reasoning_format, choose_tool_format
from sluice.services.gateway.text.parsers.formats import (
    CHANNELS,
    HARMONY,
    HERMES,
    THINK,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
)
from sluice.services.gateway.text.template_needs import (
    FUNCTION_DEFAULTS,
    TemplateNeeds,
    rendered_call,
)
from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.model.folder import read_json
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

UNTRUSTED_ROLES = ("user", "tool")
ASSISTANT_TEXTS = ("content", "reasoning", "reasoning_content", "thinking")
UNTRUSTED_VARIABLES = ("tools", "documents")
# Qwen's tokenizers have these even where the template does not use them.
COMMON_MARKERS = [*THINK.markers, *HERMES.markers, "<tool_response>", "</tool_response>"]
DEEPSEEK_V32_TEMPLATE = Path(__file__).with_name("deepseek_v32.jinja")


class ChatFormat:
    """The model's chat templates, with the reasoning and tool-call formats that they imply."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, settings: Settings) -> None:
        source = find_template_source(folder, settings.chat_template) or _own_template(folder)
        tool_source = find_template_source(folder, settings.chat_template, "tool_use") or source
        templates = {
            text: ChatTemplate(text, tokenizer.special_tokens)
            for text in (source, tool_source)
            if text
        }
        self._template, self._tool_template = templates.get(source), templates.get(tool_source)
        call = rendered_call(self._tool_template) if self._tool_template else ""
        self.reasoning, self._tools = _formats(settings, source, tool_source, call)
        # A grammar can make any model write Hermes' format.
        self._forced = self._tools or (HARMONY if self.reasoning == CHANNELS else HERMES)
        self._needs = {each: TemplateNeeds(each, self._forced) for each in templates.values()}
        self._default_variables = settings.default_chat_template_kwargs
        self._tokenizer = tokenizer

        own = self._forced.markers if self.reasoning == CHANNELS else []
        reasoning_tokens = self._tokens_in(
            [*own, *(self.reasoning.markers if self.reasoning else [])]
        )
        shown = reasoning_tokens | self._tokens_in(self._forced.markers)
        self.reasoning_bytes = tokenizer.vocabulary.bytes_showing(reasoning_tokens)
        self.tool_bytes = tokenizer.vocabulary.bytes_showing(shown)
        stops = [token for token in self._forced.stop_tokens if token in tokenizer.aliases.of]
        self.stop_ids = {tokenizer.encode(token, add_special_tokens=False)[-1] for token in stops}
        if tokenizer.eos_id is not None:
            self.stop_ids.add(tokenizer.eos_id)
        self._typed: TypedTokens | None = None
        if not settings.allow_special_tokens_in_messages:
            literals = {text for template in templates.values() for text in template.literals}
            known = " ".join([*literals, *COMMON_MARKERS, *shown])
            tokens = control_tokens_among(tokenizer.aliases.of, tokenizer.flagged_special, known)
            rewrites = any(template.rewrites_text for template in templates.values())
            self._typed = TypedTokens(tokens, literals, rewrites)
            # A reply hides special tokens, so one in an assistant's turn was quoted as text.
            # Harmony's markers, which begin and end turns, never stay in a reply's text.
            kept = set() if self.reasoning == CHANNELS else shown
            self._quoted = TypedTokens(tokenizer.flagged_special - kept - {""}, (), False)
        if self._tools:
            names = [name for name, forms in TOOL_FORMATS.items() if self._tools in forms]
            log.info("Tool calls are parsed in the %s format.", names[0])
        if self.reasoning and not self.reasoning.stays_in_content:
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
        needs = self._needs[template]
        messages = needs.messages(plain_messages(body.messages))
        variables = self._default_variables | _variables(body, template, needs)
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
        return self._forced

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
            start, end = (self._tokenizer.aliases.put_in(each, "")[0] for each in (start, end))
        tail = prompt[-256:].rstrip()
        return "open" if tail.endswith(start) else "over" if tail.endswith(end) else "possible"

    def _tokens_in(self, markers: list[str]) -> set[str]:
        """The tokenizer's control tokens that are some of the markers, or parts of them."""
        text = "\0".join(markers)
        return {token for token in self._tokenizer.aliases.of if token in text}


def _own_template(folder: Path) -> str:
    """Our template for a model that is published without one, or else ""."""
    if read_json(folder / "config.json", optional=True).get("model_type") != "deepseek_v32":
        return ""
    log.info("The model has no chat template, so Sluice's own for DeepSeek V3.2 is used.")
    return DEEPSEEK_V32_TEMPLATE.read_text(encoding="utf-8")


def _formats(
    settings: Settings, source: str, tool_source: str, call: str
) -> tuple[ReasoningFormat | None, ToolFormat | None]:
    """Choose the two formats. Harmony is one syntax for both, so either implies the other."""
    reasoning = choose_reasoning_format(settings.reasoning_parser, source)
    tools = choose_tool_format(settings.tool_call_parser, tool_source, call)
    if reasoning == CHANNELS or tools == HARMONY:
        return CHANNELS, None if settings.tool_call_parser == "none" else HARMONY
    return reasoning, tools


def _render(
    template: ChatTemplate, body: Conversation, messages: list[Message], variables: dict[str, Any]
) -> str:
    continued = body.continue_final_message
    try:
        text = template.render(messages, variables, continued=continued)
    except ApiError as refusal:
        has_tools = body.tools and "tools" not in body.chat_template_kwargs
        if not (has_tools and is_the_templates_fault(refusal)):
            raise
        variables = variables | {"tools": list(map(_with_schema_as_text, variables["tools"]))}
        text = template.render(messages, variables, continued=continued)
    if not body.callable_functions:
        return text
    try:
        bare = template.render(messages, variables | {"tools": None}, continued=continued)
    except ApiError:  # it cannot do without them
        return text
    if bare != text:
        return text
    if not body.forces_a_call or "tools" in body.chat_template_kwargs:
        raise _ignored("tools")
    return template.render(_listing(variables["tools"], messages), variables, continued=continued)


def _with_schema_as_text(tool: dict[str, Any]) -> dict[str, Any]:
    """Move a tool's schema into its description, for a template that fails on the schema."""
    function = tool["function"]
    schema = json.dumps(function.get("parameters", {}), ensure_ascii=False)
    description = f"{function.get('description', '')}\nParameters: {schema}".lstrip()
    return tool | {"function": function | FUNCTION_DEFAULTS | {"description": description}}


def _listing(tools: list[dict[str, Any]], messages: list[Message]) -> list[Message]:
    """List the tools in the system message, for a template that would leave them out."""
    functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = "\n".join(["You can call these functions:", *functions])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": [text]}, *messages]
    return [messages[0] | {"content": [*messages[0]["content"], text]}, *messages[1:]]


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
    """Escape a tool call, into which a model may copy what a user typed."""
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    escaped = {key: escaper.escape(value, typed) for key, value in function.items()}
    if isinstance(arguments := function.get("arguments"), str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            parsed = msgspec.json.decode(arguments)  # as JSON may spell `<` with its code
            if (marked := escaper.escape(parsed, typed)) != parsed:
                escaped["arguments"] = json.dumps(marked, ensure_ascii=False)
    rest = {key: value for key, value in call.items() if key != "function"}
    return escaper.escape(rest, typed) | {"function": escaped}


def _variables(body: Conversation, template: ChatTemplate, needs: TemplateNeeds) -> dict[str, Any]:
    prompts = body.add_generation_prompt is not False and not body.continue_final_message
    variables: dict[str, Any] = {"add_generation_prompt": prompts}
    if body.tools:
        variables["tools"] = needs.tools(msgspec.to_builtins(body.tools))
    if body.documents:
        if "documents" not in template.variables:
            raise _ignored("documents")
        variables["documents"] = body.documents
    if effort := body.reasoning_effort:
        thinks = effort != "none"
        variables |= {"enable_thinking": thinks, "thinking": thinks}
        variables["reasoning_effort"] = needs.effort(effort)
    if body.verbosity:
        variables["verbosity"] = body.verbosity
    return variables | body.chat_template_kwargs


def _ignored(field: str) -> ApiError:
    return ApiError(
        f"This model's chat template would ignore {field}. Leave the field out, or start the "
        "server with a --chat-template that reads it.",
        field,
        code="unsupported_parameter",
    )
