"""The content blocks of Anthropic's messages, as they are sent and as they are returned."""

from typing import Any, Literal

from msgspec import Raw, Struct


class TextBlock(Struct, tag="text"):
    """Text."""

    text: str


class ThinkingBlock(Struct, tag="thinking"):
    """The model's reasoning. Its signature is never checked."""

    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Reasoning that another server encrypted, and that only it can read."""


class ToolUseBlock(Struct, tag="tool_use"):
    """A call to a tool."""

    id: str
    name: str
    input: dict[str, Any]


class WrittenToolUse(Struct, tag="tool_use"):
    """A call to a tool, with its input as the model wrote it."""

    id: str
    name: str
    input: Raw


class ImageSource(Struct):
    """Where an image is: in `data` if its type is base64, and otherwise at `url`."""

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Struct, tag="image"):
    """An image."""

    source: ImageSource


class TextSource(Struct):
    """What a document holds: `data` if its type is text, and otherwise `content`."""

    type: Literal["text", "content"]
    data: str = ""
    content: str | list[TextBlock | ImageBlock] = ""


class DocumentBlock(Struct, tag="document"):
    """A document of plain text."""

    source: TextSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(Struct, tag="search_result"):
    """A search's result, with where it is from."""

    source: str
    title: str
    content: list[TextBlock]


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """A tool that a search for tools has found."""

    tool_name: str


ReadableBlock = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | ImageBlock


class ToolResultBlock(Struct, tag="tool_result"):
    """What a call to a tool gave."""

    tool_use_id: str
    content: str | list[ReadableBlock] | None = None
    is_error: bool | None = None


InputBlock = ReadableBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock
OutputBlock = TextBlock | ThinkingBlock | WrittenToolUse
