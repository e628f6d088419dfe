"""Translates a streamed literal into JSON: Python's, Gemma's, or JSON with the usual slips."""

import json
import re
from collections.abc import Callable
from typing import Protocol

from sluice.services.gateway.text.parsers.message import SPACE
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner, Sink

PYTHON_QUOTES = ('"""', "'''", '"', "'")
CLOSERS = {"{": "}", "[": "]", "(": ")"}
ESCAPES = dict(zip("abfnrtv\\'\"\n", [*"\a\b\f\n\r\t\v\\'\"", ""], strict=True))
CODE_DIGITS = {"x": 2, "u": 4, "U": 8}
CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*+)(\.[0-9]++)?([eE][-+]?[0-9]++)?")
PYTHON_NUMBER = re.compile(r"[-+]?([0-9][0-9_]{0,30}\.?|\.[0-9])[0-9]{0,30}")


class ValueWriter(Protocol):
    """What writes one value as JSON, from the pieces of its text."""

    def add(self, text: str) -> None: ...

    def end(self, *, cut: bool) -> None: ...


class StringValue:
    """Writes text as a JSON string, as it comes."""

    def __init__(self, out: Sink) -> None:
        self._out = out
        out('"')

    def add(self, text: str) -> None:
        self._out(quoted(text)[1:-1])

    def end(self, *, cut: bool) -> None:
        self._out("" if cut else '"')


def quoted(text: str) -> str:
    """The text as a JSON string. Half of a surrogate pair keeps its escape."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def scalar(word: str) -> str | None:
    """A number or a constant as JSON, if the word is one."""
    if NUMBER.fullmatch(word):
        return word
    if PYTHON_NUMBER.fullmatch(word):
        digits = word.replace("_", "")
        return repr(float(digits) if "." in digits else int(digits))
    return CONSTANTS.get(word.lower())


class LiteralReader:
    """Reads one object or list. All of its text reaches the JSON, which is valid if it was."""

    def __init__(self, scanner: Scanner, out: Sink, quote: str = "", stop: str = "") -> None:
        """`quote` is a marker around strings without escapes. `stop` ends a broken literal."""
        self._scanner = scanner
        self._out = out
        self._marker = quote
        self._stops = (stop,) if stop else ()

    def read(self, argument: Callable[[str, bool], ValueWriter] | None = None) -> ParserSteps[None]:
        """Read from the opening bracket on.

        With `argument`, the literal is a call's arguments. That is given each key whose value is
        no object or list, and whether the value is quoted, and returns what writes the value.
        """
        scanner, out = self._scanner, self._out
        opened: list[tuple[str, str]] = []  # each closing bracket: as written, and in JSON
        key, separator = None, ""
        while True:
            yield from scanner.skip(SPACE + ",")  # a comma is written when an item follows it
            if not (ahead := (yield from scanner.peek())) or (yield from scanner.sees(self._stops)):
                return
            if ahead in ")]}":
                yield from scanner.take(ahead)
                out(opened.pop()[1])
                if not opened:
                    return
                key, separator = None, ", "
                continue
            out(separator)
            if opened and opened[-1][1] == "}" and key is None:
                key = yield from self._key(opened[-1][0])
                separator = ", " if key is None else ": "
                continue
            if ahead in CLOSERS:
                yield from scanner.take(ahead)
                brackets = "{}" if ahead == "{" or (argument and not opened) else "[]"
                out(brackets[0])
                opened.append((CLOSERS[ahead], brackets[1]))
                separator = ""
            else:
                own = argument if len(opened) == 1 else None
                yield from self._scalar(opened[-1][0], key or "", own)
                separator = ", "
            key = None

    def _key(self, closer: str) -> ParserSteps[str | None]:
        """Read a key and its colon or equals sign. Without those, it is no key."""
        scanner, parts = self._scanner, list[str]()
        assign = "=" if closer == ")" else ":"
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, parts.append)
            key = "".join(parts)
            yield from scanner.skip(SPACE)
        else:
            yield from scanner.until([assign, ",", closer, *self._stops], parts.append)
            key = "".join(parts).rstrip()
        self._out(quoted(key))
        return key if (yield from scanner.take(assign)) else None

    def _scalar(
        self, closer: str, key: str, argument: Callable[[str, bool], ValueWriter] | None
    ) -> ParserSteps[None]:
        if quote := (yield from self._opening_quote()):
            value = argument(key, True) if argument else StringValue(self._out)
            value.end(cut=not (yield from self._string(quote, value.add)))
            return
        parts: list[str] = []
        yield from self._scanner.until([",", closer, *self._stops], parts.append)
        word = "".join(parts).rstrip()
        if argument:
            value = argument(key, False)
            value.add(word)
            value.end(cut=False)
        else:
            self._out(scalar(word) or quoted(word))

    def _opening_quote(self) -> ParserSteps[str]:
        for quote in filter(None, (self._marker, *PYTHON_QUOTES)):
            if (yield from self._scanner.take(quote)):
                return quote
        return ""

    def _string(self, quote: str, sink: Sink) -> ParserSteps[bool]:
        """Pass the rest of a string, and say whether it was closed."""
        scanner, ends = self._scanner, [quote] if quote == self._marker else [quote, "\\"]
        while (yield from scanner.until(ends, sink)) == "\\":
            yield from scanner.take("\\")
            sink((yield from self._escape()))
        return (yield from scanner.take(quote))

    def _escape(self) -> ParserSteps[str]:
        """Read what follows a backslash. As in Python, an unknown escape stands for itself."""
        scanner, digits = self._scanner, ""
        yield from scanner.take(letter := (yield from scanner.peek()))
        while len(digits) < CODE_DIGITS.get(letter, 0):
            digit = yield from scanner.peek()
            if not digit or digit not in "0123456789abcdefABCDEF":
                return "\\" + letter + digits
            yield from scanner.take(digit)
            digits += digit
        if digits and int(digits, 16) <= 0x10FFFF:
            return chr(int(digits, 16))
        return ESCAPES.get(letter, "\\" + letter + digits)
