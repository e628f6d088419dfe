"""Parses a Harmony reply: messages whose headers say what they hold.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

The recipient may also stand before the channel. Text in `final` and `commentary` is content.
"""

import re

from sluice.services.gateway.text.parsers.formats import HARMONY
from sluice.services.gateway.text.parsers.message import SPACE, Text, ToolCalls
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner

HEADER_STARTS = ("<|start|>", "<|channel|>")
BODY_START = "<|message|>"
BODY_ENDS = ("<|end|>", *HARMONY.stop_tokens)
RECIPIENT = re.compile(r"(?<![^\s>])to=([^\s<]++)")
HEADER_PARTS = re.compile(
    r"<\|start\|>\s*+(assistant)?|<\|channel\|>\s*+(analysis|commentary|final)?"
    r"|<\|constrain\|>\s*+(json)?|\b(json|code)\s*+\Z",
    re.IGNORECASE,
)
ANALYSIS = re.compile(r"<\|channel\|>\s*+analysis")


def read_channels(
    scanner: Scanner, text: Text, reasoning: Text, content: Text, calls: ToolCalls
) -> ParserSteps[None]:
    """Read all the messages. What precedes the first header goes to `text`."""
    if not (yield from scanner.sees((*HEADER_STARTS, "to="))):
        yield from _body(scanner, text)
    while (yield from scanner.peek()):
        parts: list[str] = []
        marker = yield from scanner.until([BODY_START, *BODY_ENDS], parts.append)
        yield from scanner.take(BODY_START)
        header = "".join(parts)
        text = reasoning if ANALYSIS.search(header) else content
        recipient = RECIPIENT.search(header) if marker == BODY_START else None
        name = _function(recipient[1], calls) if recipient else ""
        if recipient and (name or recipient[1] in ("assistant", "user")):
            header = header.replace(recipient[0], "", 1)
        if stray := HEADER_PARTS.sub("", header).strip():
            text.new_line()
            text.add(stray)
        if name:
            yield from _call(scanner, name, calls)
        text.new_line()
        yield from _body(scanner, text)
    if not calls.count:
        content.keep_blanks()


def _function(recipient: str, calls: ToolCalls) -> str:
    """The function that a message calls. One to a built-in tool, such as `python`, is text."""
    name = recipient.removeprefix(HARMONY.name_prefix)
    return name if not calls.full and (name != recipient or name in calls.offered) else ""


def _call(scanner: Scanner, name: str, calls: ToolCalls) -> ParserSteps[None]:
    calls.begin(name)
    yield from scanner.skip(SPACE)
    if (yield from scanner.peek()) == "{":
        yield from scanner.json_value(calls.add_arguments)
        yield from scanner.skip(SPACE)
    elif not (yield from scanner.sees(BODY_ENDS)):
        yield from scanner.until([*BODY_ENDS, *HEADER_STARTS], calls.add_arguments)
    elif not scanner.is_cut:
        calls.add_arguments("{}")


def _body(scanner: Scanner, text: Text) -> ParserSteps[None]:
    marker = yield from scanner.until([*BODY_ENDS, *HEADER_STARTS], text.add)
    if marker in BODY_ENDS:
        yield from scanner.take(marker)
