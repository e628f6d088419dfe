"""The parser of a whole reply: reasoning first, then content with tool calls in it."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct

from sluice.services.gateway.parsers.calls import read_call
from sluice.services.gateway.parsers.formats import ReasoningFormat, ToolFormat
from sluice.services.gateway.parsers.message import SPACE, Calls, Text, ToolCall
from sluice.services.gateway.parsers.scanner import Scanner, Steps

# Whether the reply starts inside its reasoning, may open it, or comes after it.
Thinking = Literal["open", "possible", "over"]


class Parsed(Struct):
    reasoning: str
    content: str
    calls: list[ToolCall]


class ChatParser:
    """Text in, deltas out. Joined, they are the same however the text was split."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        thinking: Thinking,
        tools: ToolFormat | None,
        offered: Container[str] = (),
        most_calls: int | None = None,
    ) -> None:
        self._offered = offered
        self._scanner = Scanner()
        self._reasoning = Text("\n")
        self._content = Text(SPACE)
        self._calls = Calls(most_calls)
        self._steps = self._reply(reasoning, thinking, tools)

    @property
    def found_calls(self) -> bool:
        return self._calls.count > 0

    def add(self, text: str, *, last: bool) -> Parsed:
        if last or not self._scanner.pass_on(text):
            self._scanner.feed(text, last=last)
            next(self._steps, None)
        return Parsed(self._reasoning.take(), self._content.take(), self._calls.take())

    def _reply(
        self, reasoning: ReasoningFormat | None, thinking: Thinking, tools: ToolFormat | None
    ) -> Steps[None]:
        answer_end = ""
        if reasoning:
            if thinking != "over":
                yield from self._think(reasoning, thinking)
            if reasoning.answer_start and (yield from self._opens_with(reasoning.answer_start)):
                answer_end = reasoning.answer_end
                yield from self._scanner.skip("\n")
        if tools and not tools.start:
            yield from self._bare_calls(tools)
        yield from self._answer(tools if tools and tools.start else None, answer_end)

    def _think(self, form: ReasoningFormat, thinking: Thinking) -> Steps[None]:
        scanner = self._scanner
        if thinking == "open":
            yield from scanner.skip("\n")
            yield from scanner.take(form.start)  # a model may repeat the prompt's marker
        elif not (yield from self._opens_with(form.start)):
            return
        yield from scanner.skip("\n")
        yield from scanner.until([form.end], self._reasoning.add)
        yield from scanner.take(form.end)
        yield from scanner.skip("\n")

    def _opens_with(self, marker: str) -> Steps[bool]:
        """Pass the marker and the blanks before it, if it comes next."""
        yield from self._scanner.skip(SPACE, self._content.add)
        if found := (yield from self._scanner.take(marker)):
            self._content.drop_blanks()
        return found

    def _bare_calls(self, form: ToolFormat) -> Steps[None]:
        """With no marker, calls can only open the answer. Semicolons separate them."""
        yield from self._opens_with(form.optional_start)
        while (yield from self._call(form, [])):
            yield from self._scanner.skip(SPACE + ";")

    def _answer(self, form: ToolFormat | None, answer_end: str) -> Steps[None]:
        scanner = self._scanner
        markers = [form.start, form.opening, form.closing] if form else []
        markers = list(filter(None, [*markers, answer_end]))
        while marker := (yield from scanner.until(markers, self._content.add)):
            yield from scanner.take(marker)
            if form and marker == form.start:
                yield from self._call(form, [marker])
            else:
                self._content.drop_blanks()
                yield from scanner.skip(SPACE)
        if not self.found_calls:
            self._content.keep_blanks()

    def _call(self, form: ToolFormat, read: list[str]) -> Steps[bool]:
        """What is no call goes to the content, so nothing that the model wrote is lost."""
        found = yield from read_call(self._scanner, form, self._offered, self._calls, read.append)
        if not found:
            self._content.add("".join(read))
        elif not self._content.has_text:
            self._content.drop_blanks()
            yield from self._scanner.skip(SPACE)
        return found
