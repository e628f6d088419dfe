"""Chooses a model's reasoning and tool-call formats, by a flag or from its chat template."""

import json
from collections.abc import Collection
from typing import Any

from sluice.services.gateway.text.parsers import formats
from sluice.services.gateway.text.parsers.chat import ChatParser
from sluice.services.gateway.text.parsers.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
)
from sluice.shared.errors import SluiceError

# The call that a template is asked to render.
NAME, ARGUMENTS = "look_ahead", {"city": "Oslo", "days": 2}
PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": ""},
        "days": {"type": "integer", "description": ""},
    },
    "required": ["city"],
}


def choose_tool_format(name: str, source: str, rendered: str) -> ToolFormat | None:
    """`rendered` is the assistant's turn with the sample call, as the template writes it."""
    _check_name("--tool-call-parser", name, TOOL_FORMATS)
    if name != "auto":
        forms = list(TOOL_FORMATS[name])
    else:
        forms = list(dict.fromkeys(form for each in TOOL_FORMATS.values() for form in each))
        if NAME in rendered:
            forms = [form for form in forms if _reads(form, rendered)]
        else:  # it shows no earlier call, but may tell the model how to write one
            forms = [
                form for form in forms if form.start and all(s in source for s in _signs(form))
            ]
    exact = (form for form in forms if _beginning(form) in rendered)
    return next(exact, forms[0] if forms else None)


def choose_reasoning_format(name: str, source: str) -> ReasoningFormat | None:
    _check_name("--reasoning-parser", name, REASONING_FORMATS)
    if name != "auto":
        return REASONING_FORMATS[name]
    if "<|channel|>" in source and "<|message|>" in source:
        return formats.CHANNELS
    for form in (formats.GEMMA_THOUGHT, formats.MISTRAL_THINK):
        if form.end in source:
            return form
    if formats.THINK.start not in source and formats.THINK.end not in source:
        return None
    if formats.ERNIE.answer_start in source and formats.MINIMAX_M2.start not in source:
        return formats.ERNIE  # MiniMax has that tag around a tool's result
    return formats.THINK if formats.THINK.start in source else formats.R1


def _reads(form: ToolFormat, rendered: str) -> bool:
    """Whether the parser finds the sample call. With no marker, the call must open the turn."""
    if form == formats.HARMONY:  # whose header for a call begins before the turn's opening ends
        rendered = rendered.rpartition(formats.NEXT_MESSAGE)[2]
    elif not all(sign in rendered for sign in [form.opening.strip(), *_signs(form)]):
        return False
    if not form.start:
        first = "[" if form.listed else "{"
        if not rendered.lstrip().removeprefix(form.optional_start).lstrip().startswith(first):
            return False
    calls = ChatParser(None, "over", form, {NAME: PARAMETERS}).add(rendered, last=True).calls
    try:
        found = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    except ValueError:
        return False
    return found == [(NAME, ARGUMENTS)]


def _signs(form: ToolFormat) -> list[str]:
    """The markers that tell a format from others, though its parser can do without some."""
    signs = [form.start, form.inner_start, "```json" * ("```" in form.before_arguments)]
    return signs + (
        [form.arguments.key_start] if isinstance(form.arguments, TaggedArguments) else []
    )


def _beginning(form: ToolFormat) -> str:
    """How the format begins the sample call, to the character."""
    text = form.before_name + NAME + form.before_arguments
    if isinstance(form.arguments, TaggedArguments):
        return text + form.arguments.key_start
    return text + ("" if form.arguments else "{")


def _check_name(flag: str, name: str, known: Collection[str]) -> None:
    if name != "auto" and name not in known:
        raise SluiceError(f"{flag} cannot be {name!r}. Sluice has auto, {', '.join(known)}.")
