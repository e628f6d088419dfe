"""Parses one tool call from streamed text.

Until its name and the start of its arguments are known, it may still turn out to be plain text.
From then on the arguments are passed on as the model wrote them.
"""

import contextlib
import re
from collections.abc import Container

import msgspec

from sluice.services.gateway.text.parsers.formats import ToolFormat
from sluice.services.gateway.text.parsers.message import SPACE, ToolCalls
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner, Sink

ARGUMENT_KEYS = ("arguments", "parameters")
ARGUMENT_ALIASES = ("args", "params", "input")  # which count only if they hold an object


def read_call(
    scanner: Scanner,
    form: ToolFormat,
    offered: Container[str],
    calls: ToolCalls,
    other: Sink,
    before: str = "",
) -> ParserSteps[bool]:
    """Read a call into `calls`, and say whether it was one.

    `other` gets what the call does not hold. If it was none, that is `before` and all since.
    """
    read = [before]
    if calls.full:
        found = False
    elif form.separator:
        found = yield from _call_with_header(scanner, form, calls, read.append)
    else:
        # With no marker, only a known name tells a call from an answer in JSON.
        names = None if form.start else offered
        found = yield from _call_in_object(scanner, names, calls, read, other)
    if not found:
        other("".join(read))
    return found


def _call_in_object(
    scanner: Scanner, names: Container[str] | None, calls: ToolCalls, read: list[str], other: Sink
) -> ParserSteps[bool]:
    """Read {"name": NAME, "arguments": ARGUMENTS}, with the keys in any order."""
    name, arguments, begun = None, None, False
    strays = []  # the other members, as written
    yield from scanner.skip(SPACE, read.append)
    if not (yield from scanner.take("{", read.append)):
        return False
    while (yield from _member_follows(scanner, read.append)):
        start = len(read)
        key = yield from _key(scanner, read.append)
        if key is None:
            strays.append("".join(read[start:]))
            break
        if key == "name" and name is None:
            name = _string((yield from _value(scanner, read.append)))
            if not name or (names is not None and name not in names):
                return False
        elif key in ARGUMENT_KEYS + ARGUMENT_ALIASES and arguments is None and not begun:
            if name and (yield from scanner.peek()) == "{":
                begun = True
                calls.begin(name)
                yield from scanner.json_value(calls.add_arguments)
                continue
            value = yield from _value(scanner, read.append)
            if key in ARGUMENT_KEYS or value.strip() == "null" or _holds_an_object(value):
                arguments = value
            elif names is not None:
                return False
            else:
                strays.append("".join(read[start:]))
        elif names is not None and not begun and arguments is None and key != "type":
            return False
        elif (key, _string((yield from _value(scanner, read.append)))) != ("type", "function"):
            strays.append("".join(read[start:]))
    closed = yield from scanner.take("}", read.append)
    if not begun:
        # Strays with no arguments may be the arguments, and a call without them would be wrong.
        if not name or not closed or (strays and arguments is None):
            return False
        calls.begin(name)
        # Some models write the arguments as a string of JSON.
        text = _string(arguments or "") or (arguments or "").strip()
        calls.add_arguments("{}" if text in ("", '""', "null") else text)
    other(", ".join(strays))
    return True


def _member_follows(scanner: Scanner, read: Sink) -> ParserSteps[bool]:
    yield from scanner.skip(SPACE + ",", read)
    return (yield from scanner.peek()) == '"'


def _key(scanner: Scanner, read: Sink) -> ParserSteps[str | None]:
    key = _string((yield from _value(scanner, read)))
    yield from scanner.skip(SPACE, read)
    if not (yield from scanner.take(":", read)):
        return None
    yield from scanner.skip(SPACE, read)
    return key


def _value(scanner: Scanner, read: Sink) -> ParserSteps[str]:
    parts: list[str] = []
    yield from scanner.json_value(parts.append)
    read(text := "".join(parts))
    return text


def _holds_an_object(value: str) -> bool:
    return (_string(value) or value).lstrip().startswith("{")


def _string(text: str) -> str | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=str)
    return None


def _call_with_header(
    scanner: Scanner, form: ToolFormat, calls: ToolCalls, read: Sink
) -> ParserSteps[bool]:
    """Read DeepSeek's form: the name stands beside a separator, and the arguments follow."""
    parts: list[str] = []
    ahead = yield from scanner.until(["{", form.end], parts.append)
    read(header := "".join(parts))
    before, after = (re.escape(part.strip()) for part in (form.before_name, form.before_arguments))
    named = re.fullmatch(rf"{before}\s*+([^\s<]++)\s*+{after}", header.strip())
    if not named or ahead is None:
        return False
    calls.begin(named[1])
    if ahead == "{":
        yield from scanner.json_value(calls.add_arguments)
    else:
        calls.add_arguments("{}")
    if fence := form.after_arguments.strip():
        yield from scanner.skip(SPACE)
        yield from scanner.take(fence)
    return True
