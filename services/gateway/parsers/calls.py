"""Reading one tool call. Until its name and the start of its arguments are known, it may still
turn out to be plain text; from then on the arguments are passed on as the model wrote them.
"""

import contextlib
import re
from collections.abc import Container

import msgspec

from sluice.services.gateway.parsers.formats import ToolFormat
from sluice.services.gateway.parsers.message import SPACE, Calls
from sluice.services.gateway.parsers.scanner import Scanner, Sink, Steps

ARGUMENT_KEYS = ("arguments", "parameters")


def read_call(
    scanner: Scanner, form: ToolFormat, offered: Container[str], calls: Calls, read: Sink
) -> Steps[bool]:
    """Say whether it was a call. If not, `read` has been given all the text that was passed."""
    if form.separator:
        found = yield from _call_with_header(scanner, form, calls, read)
    else:
        # With no marker, only a known name tells a call from an answer in JSON.
        found = yield from _call_in_object(scanner, None if form.start else offered, calls, read)
    if found and form.end:
        # Drop what is left of the call. A model may leave out the end and start the next.
        yield from scanner.until([form.end, form.start], lambda _: None)
        yield from scanner.take(form.end)
    return found


def _call_in_object(
    scanner: Scanner, names: Container[str] | None, calls: Calls, read: Sink
) -> Steps[bool]:
    """{"name": NAME, "arguments": ARGUMENTS}, with the keys in any order."""
    name, arguments, begun = None, None, False
    yield from scanner.skip(SPACE, read)
    if not (yield from scanner.take("{", read)):
        return False
    while (key := (yield from _key(scanner, read))) is not None:
        if key in ARGUMENT_KEYS and name and not begun and (yield from scanner.peek()) == "{":
            begun = True
            calls.begin(name)
            yield from scanner.json_value(calls.add_arguments)
        elif key == "name" and not begun:
            name = _string((yield from _value(scanner, read)))
            if not name or (names is not None and name not in names):
                return False
        elif key in ARGUMENT_KEYS:
            arguments = yield from _value(scanner, read)
        elif begun or names is None or key == "type":
            yield from scanner.json_value(read)
        else:
            return False
    closed = yield from scanner.take("}", read)
    if name and closed and not begun:
        calls.begin(name)
        # Some models write the arguments as a string of JSON.
        text = _string(arguments or "") or (arguments or "").strip()
        calls.add_arguments("{}" if text in ("", '""', "null") else text)
        return True
    return begun


def _key(scanner: Scanner, read: Sink) -> Steps[str | None]:
    yield from scanner.skip(SPACE + ",", read)
    if (yield from scanner.peek()) != '"':
        return None
    key = _string((yield from _value(scanner, read)))
    yield from scanner.skip(SPACE, read)
    if not (yield from scanner.take(":", read)):
        return None
    yield from scanner.skip(SPACE, read)
    return key


def _value(scanner: Scanner, read: Sink) -> Steps[str]:
    parts: list[str] = []
    yield from scanner.json_value(parts.append)
    read(text := "".join(parts))
    return text


def _string(text: str) -> str | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=str)
    return None


def _call_with_header(scanner: Scanner, form: ToolFormat, calls: Calls, read: Sink) -> Steps[bool]:
    """DeepSeek's: the name stands beside a separator, and the arguments follow it."""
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
    return True
