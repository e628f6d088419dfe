"""Gathers a response's output items from parsed text, and writes the events that stream them."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw
from msgspec.json import encode

from sluice.services.gateway.api.responses.items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    SearchCallItem,
    Status,
    text_part,
)
from sluice.services.gateway.api.responses.tools import SEARCH, Toolbox, custom_input
from sluice.services.gateway.generation.reply import named_event
from sluice.services.gateway.text.parsers.message import ToolCall

# For each kind of item: what its text is called in events, and the field that holds all of it.
TEXT_EVENTS = {
    MessageItem: ("output_text", "text"),
    ReasoningItem: ("reasoning_text", "text"),
    FunctionCallItem: ("function_call_arguments", "arguments"),
    CustomCallItem: ("custom_tool_call_input", "input"),
}


class OutputItems:
    """The items of one response. Only the last is open, and each method returns its events."""

    def __init__(self, response_id: str, toolbox: Toolbox) -> None:
        self.items: list[OutputItem] = []
        self.open_kind: type | None = None
        self._id = response_id.partition("_")[2]
        self._toolbox = toolbox
        self._number = -1  # of the last event
        self._text = bytearray()  # of the open item
        self._logprobs: list[bytes] = []
        self._delta = b""  # its delta event, to be filled in. Empty if its text cannot stream

    def event(self, name: str, /, **fields: Any) -> bytes:
        self._number += 1
        return named_event(name, encode({"type": name, **fields, "sequence_number": self._number}))

    def add(self, text: str) -> bytes:
        """Add to the open item's text."""
        self._text += text.encode()
        if not self._delta:
            return b""
        self._number += 1
        return self._delta % (encode(text), self._number)

    def add_scored(self, text: str, logprobs: bytes) -> bytes:
        """Add to the open message, with its tokens' logprobs as the inside of a JSON array."""
        self._text += text.encode()
        self._logprobs += filter(None, [logprobs])
        place = self._place() | {"logprobs": Raw(b"[%b]" % logprobs)}
        return self.event("response.output_text.delta", **place, delta=text)

    def open_message(self) -> bytes:
        return self._open(MessageItem(role="assistant", content=[]))

    def open_reasoning(self) -> bytes:
        return self._open(ReasoningItem(content=[], summary=[]))

    def open_call(self, call: ToolCall) -> bytes:
        id, name = str(call.id), str(call.function.name)
        if (tool := self._toolbox.by_name.get(name)) is None:  # the model has made it up
            return self._open(FunctionCallItem(call_id=id, name=name))
        if tool.type == SEARCH:
            return self._open(SearchCallItem(call_id=id, arguments={}))
        kind = CustomCallItem if tool.type == "custom" else FunctionCallItem
        return self._open(kind(call_id=id, name=tool.name, namespace=tool.namespace or UNSET))

    def close(self, status: Status = "completed") -> bytes:
        """Give the open item, if there is one, its whole text."""
        if self.open_kind is None:
            return b""
        item, text, place, events = self.items[-1], self._text.decode(), self._place(), b""
        part = None
        match item:
            case MessageItem() | ReasoningItem():
                item.content = [part := text_part(TEXT_EVENTS[type(item)][0], text)]
                if self._logprobs:
                    place["logprobs"] = part.logprobs = Raw(b"[%b]" % b",".join(self._logprobs))
            case FunctionCallItem():
                item.arguments = text
            case CustomCallItem():  # only whole arguments show where its text is
                item.input = text = custom_input(text)
                events = self.event("response.custom_tool_call_input.delta", **place, delta=text)
            case SearchCallItem():
                item.arguments = _decoded(text)
        if names := TEXT_EVENTS.get(type(item)):
            if isinstance(item, FunctionCallItem):
                place["name"] = item.name
            events += self.event(f"response.{names[0]}.done", **place, **{names[1]: text})
        if part:
            events += self.event("response.content_part.done", **self._part_place(), part=part)
        item.status, self.open_kind = status, None
        self._text, self._logprobs = bytearray(), []
        return events + self._item_event("done")

    def _open(self, item: OutputItem) -> bytes:
        events = self.close()
        item.id, item.status = f"{item.id_prefix}_{self._id}{len(self.items):04x}", "in_progress"
        self.items.append(item)
        self.open_kind, self._delta = type(item), b""
        events += self._item_event("added")
        if isinstance(item, MessageItem | ReasoningItem | FunctionCallItem):
            name = TEXT_EVENTS[type(item)][0]
            head = encode({"type": f"response.{name}.delta"} | self._place())[:-1]
            data = head + b',"delta":%b,"sequence_number":%d}'
            self._delta = named_event(f"response.{name}.delta", data)
            if not isinstance(item, FunctionCallItem):
                part = text_part(name, "")
                events += self.event("response.content_part.added", **self._part_place(), part=part)
        return events

    def _item_event(self, stage: str) -> bytes:
        index = len(self.items) - 1
        return self.event(f"response.output_item.{stage}", output_index=index, item=self.items[-1])

    def _place(self) -> dict[str, Any]:
        """The fields by which an event of the open item's text says where that belongs."""
        if self.open_kind is MessageItem:
            return self._part_place() | {"logprobs": []}
        if self.open_kind is ReasoningItem:
            return self._part_place()
        return {"item_id": self.items[-1].id, "output_index": len(self.items) - 1}

    def _part_place(self) -> dict[str, Any]:
        index = len(self.items) - 1
        return {"item_id": self.items[-1].id, "output_index": index, "content_index": 0}


def _decoded(arguments: str) -> Any:
    try:
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return arguments
