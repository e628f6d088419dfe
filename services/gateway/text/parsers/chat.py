"""The parser of a whole reply: reasoning first, then content with tool calls in it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct

from sluice.services.gateway.text.parsers.channels import read_channels
from sluice.services.gateway.text.parsers.formats import (
    CHANNELS,
    HARMONY,
    ReasoningFormat,
    ToolFormat,
)
from sluice.services.gateway.text.parsers.message import SPACE, Text, ToolCall, ToolCalls
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner
from sluice.services.gateway.text.parsers.tool_calls import CallReader

# Whether the reply starts inside its reasoning, may open it, or comes after it.
Thinking = Literal["open", "possible", "over"]
LISTS = ("[{", "[ ", "[\n")  # how a list of calls in JSON begins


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
        offered: Mapping[str, dict[str, Any]] = MappingProxyType({}),
        most_calls: int | None = None,
        earlier_calls: int = 0,
    ) -> None:
        """`offered` has the schema of each function's parameters."""
        self._scanner = Scanner()
        self._reasoning = Text("\n")
        self._content = Text(SPACE)
        self._calls = ToolCalls(tools, offered, most_calls, earlier_calls)
        self._steps = self._reply(reasoning, thinking, tools)

    @property
    def found_calls(self) -> bool:
        return self._calls.count > 0

    def add(self, text: str, *, last: bool, cut: bool = False) -> Parsed:
        """Parse more text. With `cut`, the model was stopped there, and did not end its turn."""
        if last or not self._scanner.pass_on(text):
            self._scanner.is_cut = cut
            self._scanner.feed(text, last=last)
            next(self._steps, None)
        return Parsed(self._reasoning.take(), self._content.take(), self._calls.take())

    def _reply(
        self, reasoning: ReasoningFormat | None, thinking: Thinking, tools: ToolFormat | None
    ) -> ParserSteps[None]:
        if reasoning == CHANNELS or tools == HARMONY:
            texts = self._reasoning, self._content
            yield from read_channels(self._scanner, texts[thinking != "open"], *texts, self._calls)
            return
        answer_end = ""
        if reasoning:
            if thinking != "over":
                yield from self._think(reasoning, thinking, tools)
            if reasoning.answer_start and (yield from self._opens_with(reasoning.answer_start)):
                answer_end = reasoning.answer_end
                yield from self._scanner.skip("\n")
        yield from self._prose(self._content, tools, answer_end)

    def _think(
        self, form: ReasoningFormat, thinking: Thinking, tools: ToolFormat | None
    ) -> ParserSteps[None]:
        scanner = self._scanner
        if thinking == "open":
            yield from scanner.skip("\n")
            yield from scanner.take(form.start)  # a model may repeat the prompt's marker
        elif not (yield from self._opens_with(form.start)):
            if form.may_omit_start:
                yield from self._think_if_it_ends(form)
            return
        if form.stays_in_content:
            self._content.add(form.start)
            yield from scanner.until([form.end], self._content.add)
            return
        yield from scanner.skip("\n")
        if tools:
            yield from self._think_with_calls(form.end, tools)
        yield from scanner.until([form.end], self._reasoning.add)
        yield from scanner.take(form.end)
        yield from scanner.skip("\n")

    def _think_if_it_ends(self, form: ReasoningFormat) -> ParserSteps[None]:
        """Hold the text back until an end marker shows that it was reasoning, or none can."""
        scanner, held = self._scanner, list[str]()
        if (yield from scanner.until([form.start, form.end], held.append)) != form.end:
            return scanner.put_back("".join(held))
        self._content.drop_blanks()
        self._reasoning.add("".join(held))
        yield from scanner.take(form.end)
        yield from scanner.skip("\n")

    def _think_with_calls(self, end: str, form: ToolFormat) -> ParserSteps[None]:
        """Read reasoning that may hold tool calls.

        A call there is a draft, unless the model ends its turn without closing the reasoning. Only
        the end tells which, so the text from the first call on is held back until then.
        """
        scanner, reasoning = self._scanner, self._reasoning
        bare = "" if form.start else ("[" if form.listed else "") + form.before_name[:7]
        starts = [form.opening.strip(), form.optional_start, form.start, bare.removesuffix("[")]
        markers = list(filter(None, starts))
        while (marker := (yield from scanner.until([end, *markers], reasoning.add))) in markers:
            held: list[str] = []
            yield from scanner.take(marker, held.append)
            yield from scanner.skip(SPACE, held.append)
            expected = form.before_name.strip()[:1] if marker == form.start else ""
            merely_named = expected and (yield from scanner.peek()) != expected
            if merely_named or (yield from scanner.until([end], held.append)) or scanner.is_cut:
                reasoning.add("".join(held))
            else:
                scanner.put_back("".join(held))
                yield from self._prose(reasoning, form)

    def _opens_with(self, marker: str) -> ParserSteps[bool]:
        """Pass the marker and the blanks before it, if it comes next."""
        yield from self._scanner.skip(SPACE, self._content.add)
        if found := (yield from self._scanner.take(marker)):
            self._content.drop_blanks()
        return found

    def _prose(
        self, text: Text, form: ToolFormat | None, answer_end: str = ""
    ) -> ParserSteps[None]:
        """Read all the rest: calls, and `text` around them. Only markers are left out."""
        scanner, starts = self._scanner, _call_starts(form) if form else []
        layout = (
            [form.opening, form.closing, form.optional_start, form.optional_end] if form else []
        )
        markers = list(filter(None, [*starts, answer_end, *map(str.strip, layout)]))
        call_end: list[str] = []  # a model may write more before a call's end, or leave it out
        marked = False
        while marker := (yield from scanner.until(markers + call_end, text.add)):
            if not form or marker not in starts:
                yield from scanner.take(marker)
                yield from self._trim_start(text)
                call_end, marked = [], True
            elif self._calls.full:
                yield from scanner.take(marker, text.add)
                call_end = []
            else:
                call_end = yield from self._calls_at(marker, text, form)
        if text is self._content and not (self.found_calls or marked):
            text.keep_blanks()

    def _calls_at(self, marker: str, text: Text, form: ToolFormat) -> ParserSteps[list[str]]:
        """Read the calls that one marker starts. Return the end marker, if it is still to come."""
        scanner, reader = self._scanner, CallReader(self._scanner, form, self._calls, text)
        before: list[str] = []
        if marked := marker == form.start:
            yield from scanner.take(marker, before.append)
            yield from scanner.skip(SPACE, before.append)
        in_list = marker == "[" or (not form.arguments and (yield from scanner.sees(LISTS)))
        in_list = in_list and (yield from scanner.take("[", before.append))
        found = False
        while (yield from reader.read("".join(before), marked=marked)):
            found, before = True, []
            yield from self._trim_start(text)
            yield from scanner.skip(SPACE + ",;", before.append)
            if in_list and (yield from scanner.take("]")):
                in_list, before = False, []
                yield from self._trim_start(text)
            if form.end and (yield from scanner.take(form.end)):
                yield from self._trim_start(text)
                return []
            if not (in_list or (form.name_is_in_json and (yield from scanner.peek()) == "{")):
                is_last = not (yield from scanner.peek())
                text.add("" if is_last else "".join(before))
                break
        return [form.end] if found and form.end else []

    def _trim_start(self, text: Text) -> ParserSteps[None]:
        """Drop the blanks around a call or a marker, if `text` has not begun."""
        if not text.has_text:
            text.drop_blanks()
            yield from self._scanner.skip(SPACE)


def _call_starts(form: ToolFormat) -> list[str]:
    """The markers or brackets with which a call may begin."""
    if form.start:
        return [form.start, form.inner_start]
    return ["[", "{"] if form.name_is_in_json else ["["]
