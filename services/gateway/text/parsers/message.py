"""What a parser has found in the text so far, as the parts of an assistant's message."""

import uuid
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from sluice.services.gateway.text.parsers.formats import ToolFormat

SPACE = " \t\r\n"


class FunctionCall(Struct, kw_only=True):
    """The name and the JSON arguments of a tool call."""

    name: str | UnsetType = UNSET
    arguments: str = ""


class ToolCall(Struct, kw_only=True):
    """In a stream, only a call's first delta has its id, type and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class Text:
    """A buffer of parsed text that holds back trailing blanks, which may precede a marker."""

    def __init__(self, blank: str) -> None:
        self.has_text = False
        self._blank = blank
        self._ready: list[str] = []
        self._held: list[str] = []

    def new_line(self) -> None:
        """Set any further text apart from that so far."""
        if self.has_text and not self._held:
            self._held.append("\n")

    def add(self, text: str) -> None:
        if kept := text.rstrip(self._blank):
            self.has_text = True
            if self._held:
                self.keep_blanks()
            self._ready.append(kept)
        if len(kept) < len(text):
            self._held.append(text[len(kept) :])

    def keep_blanks(self) -> None:
        self._ready += self._held
        self._held.clear()

    def drop_blanks(self) -> None:
        self._held.clear()

    def take(self) -> str:
        if not self._ready:
            return ""
        text = "".join(self._ready)
        self._ready.clear()
        return text


class ToolCalls:
    """A buffer of the tool-call deltas that have been parsed and not yet sent."""

    def __init__(
        self,
        form: ToolFormat | None,
        offered: Mapping[str, dict[str, Any]],
        most: int | None,
        earlier: int,
    ) -> None:
        """`offered` has each function's parameters, and `earlier` counts the history's calls."""
        self.count = 0
        self.offered = offered
        self._form = form
        self._most = most if form else 0
        self._earlier = earlier
        self._untaken: dict[int, tuple[str | None, list[str]]] = {}

    @property
    def full(self) -> bool:
        return self.count == self._most

    def begin(self, name: str) -> None:
        self._untaken[self.count] = (name, [])
        self.count += 1

    def add_arguments(self, text: str) -> None:
        if text:
            self._untaken.setdefault(self.count - 1, (None, []))[1].append(text)

    def take(self) -> list[ToolCall]:
        if not self._untaken:
            return []
        untaken, self._untaken = self._untaken, {}
        calls = []
        for index, (name, arguments) in untaken.items():
            call = ToolCall(index=index, function=FunctionCall(arguments="".join(arguments)))
            if name is not None:
                call.id, call.type = self._new_id(name, index), "function"
                call.function.name = name
            calls.append(call)
        return calls

    def _new_id(self, name: str, index: int) -> str:
        if self._form and self._form.ids == "numbered":
            return f"{self._form.name_prefix}{name}:{self._earlier + index}"
        digits = uuid.uuid4().hex
        return digits[:9] if self._form and self._form.ids == "nine" else f"call_{digits[:24]}"
