"""Chat messages to prompt text, with the model's Jinja template, as transformers renders it."""

import json
import os
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sluice.services.gateway.bodies import ROLES
from sluice.services.gateway.errors import ApiError
from sluice.shared.errors import SluiceError
from sluice.shared.model_folder import read_json, read_text


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SluiceError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}) "
                "Give a working one with --chat-template."
            ) from error
        self.variables = {name.name for name in sandbox.parse(source).find_all(Name)}
        self._defaults = {"tools": None, "documents": None, **special_tokens}

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], *, continued: bool = False
    ) -> str:
        """With `continued`, the text stops where the final message's content does."""
        plain = [_plain_message(message, index) for index, message in enumerate(messages)]
        if not continued:
            return self._render(plain, variables)
        # Templates trim and rewrite content, so its end is found by a mark.
        mark = uuid.uuid4().hex
        plain[-1]["content"] += mark
        text, found, _ = self._render(plain, variables).partition(mark)
        if not found:
            raise ApiError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return text

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        variables = self._defaults | variables
        parsed = [_with_parsed_calls(message, index) for index, message in enumerate(messages)]
        try:
            try:
                return self._template.render(variables | {"messages": parsed})
            except TypeError:  # DeepSeek's templates add the arguments to a string
                return self._template.render(variables | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(
                f"The chat template refused these messages: {error}", "messages"
            ) from error


def find_template_source(folder: Path, override: str | None, name: str = "default") -> str | None:
    """Return the template that --chat-template gives, or else the folder's of that name, if any."""
    if override is not None:
        if "{{" in override or "{%" in override:
            return override
        path = os.path.expanduser(override)  # noqa: PTH111 (Path's raises on an unknown user)
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
            raise SluiceError(f"--chat-template {override} is neither a file nor a Jinja template.")
        return read_text(Path(path))
    own = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
    if (folder / f"{own}.jinja").exists():
        return read_text(folder / f"{own}.jinja")
    for file in ("chat_template.json", "tokenizer_config.json"):
        match read_json(folder / file, optional=True).get("chat_template"):
            case str(source) if name == "default":
                return source
            case list(templates):
                for named in templates:
                    if isinstance(named, dict) and named.get("name") == name:
                        return named.get("template")
    return None


def content_of(message: dict[str, Any], index: int) -> str:
    content = message.get("content")
    match message:
        case {"role": "assistant", "audio": {"transcript": str(transcript)}} if content is None:
            return transcript
    if content is None and message.get("role") in ("assistant", "tool"):
        return ""
    if isinstance(content, list):
        return "\n".join(_text_of(part, index) for part in content)
    if not isinstance(content, str):
        raise ApiError(
            f"messages[{index}].content must be a string or a list of text parts.", "messages"
        )
    return content


def _plain_message(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Rewrite OpenAI's variants in the one form that every template takes."""
    if (role := message.get("role")) not in ROLES:
        raise ApiError(f"messages[{index}].role must be one of {', '.join(ROLES)}.", "messages")
    content = content_of(message, index)
    plain = {key: value for key, value in message.items() if value is not None}
    if plain.get("tool_calls") == []:  # some templates only test whether the key is there
        del plain["tool_calls"]
    if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
        plain["reasoning"] = plain["reasoning_content"] = reasoning
    return plain | {"role": "system" if role == "developer" else role, "content": content}


def _text_of(part: Any, index: int) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case str():
            return part
    raise ApiError(f"messages[{index}].content may hold only parts of type text.", "messages")


def _with_parsed_calls(message: dict[str, Any], index: int) -> dict[str, Any]:
    if isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [_with_parsed_arguments(call, index) for call in calls]}
    return message


def _with_parsed_arguments(call: Any, index: int) -> Any:
    """OpenAI sends a call's arguments as JSON text, and templates expect an object."""
    match call:
        case {"function": dict(function)} if not function.get("arguments"):
            return call | {"function": function | {"arguments": {}}}
        case {"function": {"arguments": str(text)} as function}:
            try:
                return call | {"function": function | {"arguments": msgspec.json.decode(text)}}
            except (msgspec.DecodeError, RecursionError) as error:
                raise ApiError(
                    f"messages[{index}].tool_calls has arguments that are not JSON.", "messages"
                ) from error
    return call


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only yields its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> Scope:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
