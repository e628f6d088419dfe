"""Scans model output that is still arriving, for the reasoning and tool-call parsers.

Each method is a generator that yields when it needs more text. So a parser built from them reads
like one for a whole text, and gives the same result wherever the text is split.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from sluice.services.gateway.text.parsers.message import SPACE

T = TypeVar("T")
ParserSteps = Generator[None, None, T]
Sink = Callable[[str], object]

# Outside a string, `<` and a backtick are never JSON: they start what follows broken arguments.
JSON_STRUCTURE = re.compile(r'["{}\[\],<`]')
STRING_STRUCTURE = re.compile(r'["\\]')
LOOK_AHEAD = 128  # characters


class Scanner:
    """A cursor over streamed text, whose methods pass what they read to a sink."""

    def __init__(self) -> None:
        self.is_cut = False  # whether the model was stopped at the text's end
        self._text = ""
        self._at = 0
        self._ended = False
        # While `until` waits with nothing unread: the markers' first characters, and its sink.
        self._passing: tuple[frozenset[str], Sink] | None = None

    def feed(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at, self._ended, self._passing = 0, last, None

    def put_back(self, text: str) -> None:
        """Have a text that was passed be read again."""
        self._text, self._at = text + self._text[self._at :], 0

    def pass_on(self, text: str) -> bool:
        """In place of `feed`, hand `until`'s sink a text that can hold no marker, or refuse it."""
        if self._passing is None:
            return False
        initials, sink = self._passing
        if plain := initials.isdisjoint(text):
            sink(text)
        return plain

    def peek(self) -> ParserSteps[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, expected: str, sink: Sink | None = None) -> ParserSteps[bool]:
        """Pass `expected` if it comes next."""
        while not self._text.startswith(expected, self._at):
            ahead = self._text[self._at : self._at + len(expected)]
            if self._ended or not expected.startswith(ahead):
                return False
            yield
        self._pass(self._at + len(expected), sink)
        return True

    def take_words(self, expected: str, sink: Sink | None = None) -> ParserSteps[bool]:
        """Pass `expected`, with any blanks around its words, and any quotes or none."""
        for word in re.findall(r'"|[^"\s]+', expected):
            yield from self.skip(SPACE + "\"'" if word == '"' else SPACE, sink)
            if word != '"' and not (yield from self.take(word, sink)):
                return False
        return True

    def sees(self, markers: tuple[str, ...], past: str = "") -> ParserSteps[bool]:
        """Whether a marker comes next, after `past` and blanks, or the text ends on the way."""
        while True:
            window = self._text[self._at + len(past) : self._at + len(past) + LOOK_AHEAD]
            if (ahead := window.lstrip(SPACE)).startswith(markers):
                return True
            if len(window) == LOOK_AHEAD or not any(m.startswith(ahead) for m in markers):
                return False
            if self._ended:
                return True
            yield

    def skip(self, characters: str, sink: Sink | None = None) -> ParserSteps[None]:
        while (ahead := (yield from self.peek())) and ahead in characters:
            self._pass(self._at + 1, sink)

    def until(self, markers: Sequence[str], sink: Sink) -> ParserSteps[str | None]:
        """Pass all up to the first marker, and return it, still unread. None is the text's end."""
        pattern = _marker_or_its_beginning(tuple(markers))
        passing = frozenset(marker[:1] for marker in markers), sink
        while True:
            found = pattern.search(self._text, self._at)
            if found and found["whole"]:
                self._pass(found.start(), sink)
                return found[0]
            self._pass(found.start() if found and not self._ended else len(self._text), sink)
            if self._ended:
                return None
            self._passing = None if found else passing
            yield

    def json_value(self, sink: Sink, depth: int = 0) -> ParserSteps[None]:
        """Pass one JSON value as written, or its rest. Only strings and brackets are followed."""
        while symbol := (yield from self._find(JSON_STRUCTURE, sink)):
            if symbol in "<`" or (symbol in ",]}" and not depth):
                return
            self._pass(self._at + 1, sink)
            if symbol == '"':
                yield from self._rest_of_string(sink)
            depth += (symbol in "[{") - (symbol in "]}")
            if not depth:
                return

    def _rest_of_string(self, sink: Sink) -> ParserSteps[None]:
        while symbol := (yield from self._find(STRING_STRUCTURE, sink)):
            self._pass(self._at + 1, sink)
            if symbol == '"':
                return
            if (yield from self.peek()):
                self._pass(self._at + 1, sink)

    def _find(self, characters: re.Pattern[str], sink: Sink) -> ParserSteps[str]:
        while not (found := characters.search(self._text, self._at)):
            self._pass(len(self._text), sink)
            if self._ended:
                return ""
            yield
        self._pass(found.start(), sink)
        return found[0]

    def _pass(self, end: int, sink: Sink | None) -> None:
        if sink and end > self._at:
            sink(self._text[self._at : end])
        self._at = end


@functools.cache
def _marker_or_its_beginning(markers: tuple[str, ...]) -> re.Pattern[str]:
    """A beginning counts only at the end of the text."""
    beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, beginnings))
    return re.compile(rf"(?P<whole>{whole})|(?:{begun})\Z")
