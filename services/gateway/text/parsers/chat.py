"""The parser of a whole reply: reasoning first, then content with tool calls in it."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct

from sluice.services.gateway.text.parsers.formats import ReasoningFormat, ToolFormat
from sluice.services.gateway.text.parsers.message import SPACE, Text, ToolCall, ToolCalls
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner
from sluice.services.gateway.text.parsers.tool_calls import read_call

# Whether the reply starts inside its reasoning, may open it, or comes after it.
Thinking = Literal["open", "possible", "over"]
BARE_CALL = '{"name"'  # how a call begins in a format that has no marker


class Parsed(Struct):
    """The reasoning, content and tool-call deltas that one piece of output text completed."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class ChatParser:
    """Splits streamed text into reasoning, content and tool calls, alike however it is chunked."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        thinking: Thinking,
        tools: ToolFormat | None,
        offered: Container[str] = (),
        most_calls: int | None = None,
    ) -> None:
        self._offered = offered
        self._cut = False
        self._scanner = Scanner()
        self._reasoning = Text("\n")
        self._content = Text(SPACE)
        self._calls = ToolCalls(most_calls)
        self._steps = self._reply(reasoning, thinking, tools)

    @property
    def found_calls(self) -> bool:
        return self._calls.count > 0

    def add(self, text: str, *, last: bool, cut: bool = False) -> Parsed:
        """Parse more text. With `cut`, the model was stopped there, and did not end its turn."""
        if last or not self._scanner.pass_on(text):
            self._cut = cut
            self._scanner.feed(text, last=last)
            next(self._steps, None)
        return Parsed(self._reasoning.take(), self._content.take(), self._calls.take())

    def _reply(
        self, reasoning: ReasoningFormat | None, thinking: Thinking, tools: ToolFormat | None
    ) -> ParserSteps[None]:
        answer_end = ""
        if reasoning:
            if thinking != "over":
                yield from self._think(reasoning, thinking, tools)
            if reasoning.answer_start and (yield from self._opens_with(reasoning.answer_start)):
                answer_end = reasoning.answer_end
                yield from self._scanner.skip("\n")
        if tools and not tools.start:
            yield from self._bare_calls(tools)
        yield from self._prose(self._content, tools if tools and tools.start else None, answer_end)

    def _think(
        self, form: ReasoningFormat, thinking: Thinking, tools: ToolFormat | None
    ) -> ParserSteps[None]:
        scanner = self._scanner
        if thinking == "open":
            yield from scanner.skip("\n")
            yield from scanner.take(form.start)  # a model may repeat the prompt's marker
        elif not (yield from self._opens_with(form.start)):
            return
        yield from scanner.skip("\n")
        if tools:
            yield from self._think_with_calls(form.end, tools)
        yield from scanner.until([form.end], self._reasoning.add)
        yield from scanner.take(form.end)
        yield from scanner.skip("\n")

    def _think_with_calls(self, end: str, form: ToolFormat) -> ParserSteps[None]:
        """Read reasoning that may hold tool calls.

        A call there is a draft, unless the model ends its turn without closing the reasoning. Only
        the end tells which, so the text from the first call on is held back until then.
        """
        scanner, reasoning = self._scanner, self._reasoning
        markers = list(filter(None, [form.opening, form.optional_start, form.start or BARE_CALL]))
        while (marker := (yield from scanner.until([end, *markers], reasoning.add))) in markers:
            held: list[str] = []
            yield from scanner.take(marker, held.append)
            yield from scanner.skip(SPACE, held.append)
            merely_named = (
                marker == form.start and not form.separator and (yield from scanner.peek()) != "{"
            )
            if merely_named or (yield from scanner.until([end], held.append)) or self._cut:
                reasoning.add("".join(held))
            else:
                scanner.feed("".join(held), last=True)
                yield from self._prose(reasoning, form)

    def _opens_with(self, marker: str) -> ParserSteps[bool]:
        """Pass the marker and the blanks before it, if it comes next."""
        yield from self._scanner.skip(SPACE, self._content.add)
        if found := (yield from self._scanner.take(marker)):
            self._content.drop_blanks()
        return found

    def _bare_calls(self, form: ToolFormat) -> ParserSteps[None]:
        """Read calls that have no marker. They can only open the answer, split by semicolons."""
        yield from self._opens_with(form.optional_start)
        while (yield from self._call(self._content, form)):
            yield from self._scanner.skip(SPACE + ";")

    def _prose(
        self, text: Text, form: ToolFormat | None, answer_end: str = ""
    ) -> ParserSteps[None]:
        """Read all the rest: calls, and `text` around them. Only markers are left out."""
        scanner, start = self._scanner, (form.start or BARE_CALL) if form else ""
        layout = [form.opening, form.closing, form.optional_start] if form else []
        markers = list(filter(None, [start, answer_end, *layout]))
        call_end: list[str] = []  # a model may write more before a call's end, or leave it out
        marked = False
        while marker := (yield from scanner.until(markers + call_end, text.add)):
            if not form or marker != start:
                yield from scanner.take(marker)
                yield from self._trim_start(text)
                call_end, marked = [], True
            elif self._calls.full:
                yield from scanner.take(marker, text.add)
                call_end = []
            else:
                call_end = yield from self._calls_in_markers(text, form)
        if text is self._content and not (self.found_calls or marked):
            text.keep_blanks()

    def _calls_in_markers(self, text: Text, form: ToolFormat) -> ParserSteps[list[str]]:
        """Read the calls after one start marker. Return the end marker, if it is still to come."""
        scanner = self._scanner
        yield from scanner.take(form.start)
        found = yield from self._call(text, form, form.start)
        if not (found and form.end):
            return []
        while found:
            gap: list[str] = []
            yield from scanner.skip(SPACE + ",;", gap.append)
            if (yield from scanner.take(form.end)):
                yield from self._trim_start(text)
                return []
            if form.separator or (yield from scanner.peek()) != "{":
                text.add("".join(gap))
                break
            found = yield from self._call(text, form, "".join(gap))
        return [form.end]

    def _call(self, text: Text, form: ToolFormat, before: str = "") -> ParserSteps[bool]:
        """Read one tool call. What is no call goes to `text`, so that no output is lost."""
        scanner, calls = self._scanner, self._calls
        if found := (yield from read_call(scanner, form, self._offered, calls, text.add, before)):
            yield from self._trim_start(text)
        return found

    def _trim_start(self, text: Text) -> ParserSteps[None]:
        """Drop the blanks around a call or a marker, if `text` has not begun."""
        if not text.has_text:
            text.drop_blanks()
            yield from self._scanner.skip(SPACE)
