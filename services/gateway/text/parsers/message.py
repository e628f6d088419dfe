"""What a parser has found in the text so far, as the parts of an assistant's message."""

import uuid
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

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

    def __init__(self, most: int | None) -> None:
        self.count = 0
        self._most = most
        self._untaken: dict[int, tuple[str | None, list[str]]] = {}

    @property
    def full(self) -> bool:
        return self.count == self._most

    def begin(self, name: str) -> None:
        self._untaken[self.count] = (name, [])
        self.count += 1

    def add_arguments(self, text: str) -> None:
        self._untaken.setdefault(self.count - 1, (None, []))[1].append(text)

    def take(self) -> list[ToolCall]:
        if not self._untaken:
            return []
        untaken, self._untaken = self._untaken, {}
        calls = []
        for index, (name, arguments) in untaken.items():
            call = ToolCall(index=index, function=FunctionCall(arguments="".join(arguments)))
            if name is not None:
                call.id, call.type = f"call_{uuid.uuid4().hex[:24]}", "function"
                call.function.name = name
            calls.append(call)
        return calls
