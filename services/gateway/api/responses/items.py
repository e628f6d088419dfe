"""The items of a response's input and output: messages, reasoning, tool calls and their results."""

import re
import uuid
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.chat_messages import image_part

Status = Literal["in_progress", "completed", "incomplete"]
# An output item's id holds its response's, so a reference to it needs no index.
OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{4,}")


class ContentPart(Struct, omit_defaults=True):
    """A part of an item's content. It is text, under any of its names, or an image."""

    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None  # in which Codex sends one agent's plain text to another
    image_url: str | None = None
    detail: str | None = None  # of an image. It changes nothing
    annotations: Any = UNSET
    logprobs: Any = UNSET


class Item(Struct, tag_field="type", kw_only=True):
    """What all items have."""

    id_prefix: ClassVar[str] = "item"
    id: str | None = None
    status: Status | None = "completed"


class MessageItem(Item, tag="message", kw_only=True):
    """A message."""

    id_prefix: ClassVar[str] = "msg"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]


class AgentMessageItem(Item, tag="agent_message", kw_only=True):
    """A message from another agent, which the model reads as a user's."""

    content: str | list[ContentPart]


class ReasoningItem(Item, tag="reasoning", kw_only=True):
    """The model's reasoning, in full."""

    id_prefix: ClassVar[str] = "rs"
    content: list[ContentPart] | None = None
    summary: list[ContentPart] | None = None


class CallItem(Item, kw_only=True):
    """What the calls of named tools share."""

    call_id: str
    name: str
    namespace: str | UnsetType | None = UNSET


class FunctionCallItem(CallItem, tag="function_call", kw_only=True):
    """A call of a function, with JSON arguments."""

    id_prefix: ClassVar[str] = "fc"
    arguments: str = ""


class CustomCallItem(CallItem, tag="custom_tool_call", kw_only=True):
    """A call of a custom tool, with free text."""

    id_prefix: ClassVar[str] = "ctc"
    input: str = ""


class SearchCallItem(Item, tag="tool_search_call", kw_only=True):
    """A call that asks the client to find more tools."""

    id_prefix: ClassVar[str] = "tsc"
    call_id: str | None = None
    execution: str = "client"
    arguments: Any = None


class FunctionResultItem(Item, tag="function_call_output", kw_only=True):
    """What a function returned."""

    call_id: str
    output: str | list[ContentPart]


class CustomResultItem(FunctionResultItem, tag="custom_tool_call_output", kw_only=True):
    """What a custom tool returned."""


class AddedToolsItem(Item, tag="additional_tools", kw_only=True):
    """Tools that are offered besides the request's own."""

    tools: list[dict[str, Any]] = []


class SearchResultItem(AddedToolsItem, tag="tool_search_output", kw_only=True):
    """The tools that the client found."""

    call_id: str | None = None
    execution: str = "client"


class ItemReference(Item, tag="item_reference", kw_only=True):
    """Stands for an output item of a stored response."""

    id: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | SearchCallItem
InputItem = (
    OutputItem
    | AgentMessageItem
    | FunctionResultItem
    | CustomResultItem
    | AddedToolsItem
    | SearchResultItem
    | ItemReference
)
ITEM_TYPES = {kind.__struct_config__.tag: kind for kind in InputItem.__args__}


def read_items(given: str | list[dict[str, Any]]) -> list[InputItem]:
    """Check a request's `input`, and return it as items whose parts each have `text`."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    return [_read_item(fields, f"input[{index}]") for index, fields in enumerate(given)]


def give_unique_ids(items: list[InputItem]) -> None:
    """Name the items that have no id of their own, so that a page can start after any of them."""
    seen: set[str] = set()
    for item in items:
        if not item.id or item.id in seen:
            item.id = f"{item.id_prefix}_{uuid.uuid4().hex}"
        seen.add(item.id)


def texts_of(content: str | list[ContentPart] | None) -> list[str]:
    return [content] if isinstance(content, str) else [part.text or "" for part in content or ()]


def parts_of(content: str | list[ContentPart]) -> list[Any]:
    """Return a user's or a tool's content as a chat message's."""
    if isinstance(content, str):
        return [content]
    return [image_part(one.image_url) if one.image_url else one.text or "" for one in content]


def text_part(kind: str, text: str) -> ContentPart:
    return ContentPart(kind, text, annotations=[] if kind == "output_text" else UNSET)


def _read_item(fields: dict[str, Any], where: str) -> InputItem:
    name = fields.get("type") or ("item_reference" if set(fields) <= {"id", "type"} else "message")
    if not isinstance(name, str) or name not in ITEM_TYPES:
        problem = f"{where} has the type {str(name)[:80]!r}, which is not supported."
        raise ApiError(problem, "input", code="unsupported_parameter")
    try:
        item: InputItem = msgspec.convert(fields | {"type": name}, ITEM_TYPES[name])
    except msgspec.ValidationError as error:
        raise ApiError(f"Invalid {where}: {error}.", "input") from error
    item.status = item.status or "completed"
    match item:
        case MessageItem(role="assistant"):
            item.content = _as_parts(item.content, "output_text", where)
        case MessageItem() | AgentMessageItem():
            item.content = _as_parts(item.content, "input_text", where)
        case ReasoningItem():
            item.content = _as_parts(item.content or [], "reasoning_text", where)
            item.summary = _as_parts(item.summary or [], "summary_text", where)
        case FunctionResultItem(output=list()):
            item.output = _as_parts(item.output, "input_text", where)
    return item


def _as_parts(content: str | list[ContentPart], kind: str, where: str) -> list[ContentPart]:
    if isinstance(content, str):
        return [text_part(kind, content)]
    parts = []
    for part in content:
        if part.type == "input_image" and kind == "input_text":
            if not part.image_url:
                problem = f"{where} has an input_image with no image_url. A file_id is not read."
                raise ApiError(problem, "input", code="invalid_image")
            parts.append(
                ContentPart(part.type, image_url=part.image_url, detail=part.detail or "auto")
            )
            continue
        texts = [t for t in (part.text, part.refusal, part.encrypted_content) if t is not None]
        if not texts:
            problem = f"{where} has a part of type {part.type[:80]!r} with no text."
            raise ApiError(f"{problem} Only text and input images are supported.", "input")
        parts.append(text_part(kind, texts[0]))
    return parts
