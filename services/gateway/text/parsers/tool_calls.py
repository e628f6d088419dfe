"""Parses one tool call from streamed text.

Until its name and the start of its arguments are known, it may still turn out to be plain text.
From then on the arguments are passed on as the model writes them.
"""

import contextlib
import re
import string

import msgspec

from sluice.services.gateway.text.parsers.arguments import read_arguments
from sluice.services.gateway.text.parsers.formats import LiteralArguments, ToolFormat
from sluice.services.gateway.text.parsers.message import SPACE, Text, ToolCalls
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner, Sink
from sluice.services.gateway.text.parsers.values import first_keys

ARGUMENT_KEYS = ("arguments", "parameters")
ARGUMENT_ALIASES = ("args", "params", "input")  # which count only if they hold an object
CALL_NUMBER = re.compile(r":[0-9]*\Z")


class CallReader:
    """Reads the calls of one format into `calls`, and gives `text` all that they do not hold."""

    def __init__(self, scanner: Scanner, form: ToolFormat, calls: ToolCalls, text: Text) -> None:
        self._scanner = scanner
        self._form = form
        self._calls = calls
        self._text = text
        self._read: list[str] = []  # of what may yet be no call

    def read(self, before: str, *, marked: bool) -> ParserSteps[bool]:
        """Read a call, and say whether it was one. If not, `before` and all since is text.

        Unless it is `marked`, only the name of an offered function tells a call from other text.
        """
        scanner, form = self._scanner, self._form
        self._read = [before]
        yield from scanner.skip(SPACE, self._read.append)
        if self._calls.full:
            found = False
        elif not form.arguments and (yield from scanner.take("{", self._read.append)):
            found = yield from self._in_object(marked)
        else:
            found = not form.name_is_in_json and (yield from self._with_header(marked))
        if not found:
            self._text.add("".join(self._read))
        return found

    def _in_object(self, marked: bool) -> ParserSteps[bool]:
        """Read the rest of {"name": NAME, "arguments": ARGUMENTS}, with the keys in any order."""
        scanner, calls, read = self._scanner, self._calls, self._read
        in_prose = not marked and self._text.has_text  # where it must be a call beyond doubt
        name, arguments, begun = None, None, False
        strays = []  # the other members, as written
        while (yield from _member_follows(scanner, read.append)):
            start = len(read)
            key = yield from _key(scanner, read.append)
            if key is None:
                strays.append("".join(read[start:]))
                break
            holds_arguments = key in ARGUMENT_KEYS + ARGUMENT_ALIASES and (name or not in_prose)
            if key == "name" and name is None:
                name = _string((yield from _value(scanner, read.append)))
                if not name or not (marked or name in calls.offered):
                    return (yield from self._other_object(marked))
            elif holds_arguments and arguments is None and not begun:
                if name and (yield from scanner.peek()) == "{":
                    begun = True
                    calls.begin(name)
                    yield from scanner.json_value(calls.add_arguments)
                    continue
                value = yield from _value(scanner, read.append)
                if key in ARGUMENT_KEYS or value.strip() == "null" or _holds_an_object(value):
                    arguments = value
                elif not marked:
                    return (yield from self._other_object(marked))
                else:
                    strays.append("".join(read[start:]))
            elif not (marked or begun) and arguments is None and key != "type":
                return (yield from self._other_object(marked))
            elif not self._is_layout(key, _string((yield from _value(scanner, read.append)))):
                strays.append("".join(read[start:]))
        closed = yield from scanner.take("}", read.append)
        if not begun:
            # Strays with no arguments may be the arguments, and a call without them would be wrong.
            if not name or not closed or ((strays or in_prose) and arguments is None):
                return False
            calls.begin(name)
            # Some models write the arguments as a string of JSON.
            text = _string(arguments or "") or (arguments or "").strip()
            calls.add_arguments("{}" if text in ("", '""', "null") else text)
        self._text.add(", ".join(strays))
        return True

    def _is_layout(self, key: str, value: str | None) -> bool:
        if key == "id" and self._form.id_marker:
            return bool(value and value.isascii() and value.isalnum())
        return (key, value) == ("type", "function")

    def _other_object(self, marked: bool) -> ParserSteps[bool]:
        """Pass the rest of an answer in JSON, so that no object inside it is taken for a call."""
        if not marked:
            self._text.add("".join(self._read))
            self._read.clear()
            yield from self._scanner.json_value(self._text.add, depth=1)
        return False

    def _with_header(self, marked: bool) -> ParserSteps[bool]:
        """Read a call whose name stands before its arguments, and not in an object with them."""
        scanner, form, calls = self._scanner, self._form, self._calls
        if not (yield from scanner.take_words(form.before_name, self._read.append)):
            return False
        name = yield from self._name()
        if not name or not (marked or name in calls.offered):
            return False
        if not (yield from self._arguments_follow(name)):
            return False
        parameters = calls.offered.get(name, {})
        if not form.start and self._text.has_text:  # in prose, [f(x) for x in xs] is no call
            keys = (f"{key}=" for key in first_keys(parameters))
            if not (yield from scanner.sees((")", *keys), past="(")):
                return False
        calls.begin(name)
        yield from read_arguments(scanner, form, parameters, calls.add_arguments, self._text.add)
        if tail := form.after_arguments.strip():
            yield from scanner.skip(SPACE)
            yield from scanner.take(tail)
        return True

    def _name(self) -> ParserSteps[str]:
        scanner, form, read = self._scanner, self._form, self._read
        yield from scanner.skip(SPACE, read.append)
        start = len(read)
        yield from scanner.until(_name_ends(form), read.append)
        name = "".join(read[start:]).removeprefix(form.name_prefix)
        if form.id_marker and (yield from scanner.take(form.id_marker, read.append)):
            yield from scanner.skip(string.ascii_letters + string.digits, read.append)
        return CALL_NUMBER.sub("", name) if form.ids == "numbered" else name

    def _arguments_follow(self, name: str) -> ParserSteps[bool]:
        """Pass what stands between the name and the arguments, and say whether they come next."""
        scanner, form, read = self._scanner, self._form, self._read.append
        if isinstance(form.arguments, LiteralArguments):
            return (yield from scanner.peek()) == form.before_arguments
        complete = yield from scanner.take_words(form.before_arguments, read)
        yield from scanner.skip(SPACE, read)
        ahead = yield from scanner.peek()
        is_marked = complete and bool(form.before_arguments.strip())
        if ahead == "{":
            return is_marked or name in self._calls.offered
        if not form.arguments:
            return (
                is_marked and bool(ahead) and (yield from scanner.sees((form.end or form.start,)))
            )
        tags = form.arguments.key_start, form.end
        return is_marked or (complete and bool(ahead) and (yield from scanner.sees(tags)))


def _name_ends(form: ToolFormat) -> str:
    """The characters that end a function's name."""
    syntax = "" if not form.arguments else "'>" if form.start else ")[],"
    return SPACE + '<"{' + form.before_arguments[:1] + syntax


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
