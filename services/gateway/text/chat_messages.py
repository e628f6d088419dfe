"""Converts OpenAI's variants of chat messages into the forms that chat templates take."""

import re
from collections.abc import Container
from typing import Any, Literal

import msgspec

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import ROLES
from sluice.services.gateway.text.control_tokens import random_digits

# A plain message has a role of a template's, no nulls, and a list of texts as its content.
Message = dict[str, Any]
ContentForm = Literal["string", "parts", "one part"]
IMAGE = f"{random_digits()}{random_digits()}"  # stands for an image among a message's texts
IMAGE_PARTS = ("image_url", "input_image", "image")


def plain_messages(messages: list[Message]) -> list[Message]:
    return [_plain_message(message, index) for index, message in enumerate(messages)]


def image_urls(messages: list[Message]) -> list[str]:
    """List the URLs of the messages' images, in order."""
    return [
        _url_of(part, index)
        for index, message in enumerate(messages)
        if isinstance(content := message.get("content"), list)
        for part in content
        if isinstance(part, dict) and part.get("type") in IMAGE_PARTS
    ]


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(message: Message, index: int) -> str:
    return "\n".join(_texts_of(message, index))


def in_form(message: Message, form: ContentForm) -> Message:
    """A plain message with its content as a template reads it."""
    if any(IMAGE in text for text in message["content"]):
        pieces = (piece for text in message["content"] for piece in re.split(f"({IMAGE})", text))
        parts = [
            {"type": "image"} if x == IMAGE else {"type": "text", "text": x} for x in pieces if x
        ]
        return message | {"content": parts}
    if form == "string":
        return message | {"content": "\n".join(message["content"])}
    texts = message["content"] if form == "parts" else ["\n".join(message["content"])]
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


def moved_into_other_turns(messages: list[Message], moved: Container[int]) -> list[Message]:
    """Merge the messages at `moved` into a neighbouring system message, or a user's turn."""
    turns: list[list[Message]] = []
    for index, message in enumerate(messages):
        last_role = turns[-1][0]["role"] if turns else None
        if index in moved:
            following = messages[index + 1 : index + 2] if index + 1 not in moved else []
            beside = [last_role, *(other["role"] for other in following)]
            role = "system" if message["role"] == "system" and "system" in beside else "user"
            message = {"role": role, "content": message["content"]}
        if message["role"] == last_role and (index in moved or index - 1 in moved):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_joined(turn) if len(turn) > 1 else turn[0] for turn in turns]


def with_parsed_calls(message: Message) -> Message:
    if isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [_with_parsed_arguments(call) for call in calls]}
    return message


def _joined(turn: list[Message]) -> Message:
    text = "\n\n".join("\n".join(message["content"]) for message in turn)
    return {key: value for message in turn for key, value in message.items()} | {"content": [text]}


def _plain_message(message: Message, index: int) -> Message:
    if (role := message.get("role")) not in ROLES:
        raise ApiError(f"messages[{index}].role must be one of {', '.join(ROLES)}.", "messages")
    texts = _texts_of(message, index)
    plain = {key: value for key, value in message.items() if value is not None}
    if plain.get("tool_calls") == []:  # some templates only test whether the key is there
        del plain["tool_calls"]
    if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
        plain["reasoning"] = plain["reasoning_content"] = reasoning
    return plain | {"role": "system" if role == "developer" else role, "content": texts}


def _texts_of(message: Message, index: int) -> list[str]:
    content = message.get("content")
    match message:
        case {"role": "assistant", "refusal": str(refusal)} if refusal:
            return [*(_texts_of({"content": content}, index) if content else ()), refusal]
    if isinstance(content, str):
        return [content]
    if isinstance(content, list):
        return [_text_of(part, index) for part in content] or [""]
    if content is None:
        match message:
            case {"role": "assistant", "audio": {"transcript": str(text)}}:
                return [text]
            case {"role": "assistant", "audio": audio} if audio is not None:
                raise ApiError(
                    f"The server keeps no audio, so messages[{index}] needs its transcript, as "
                    "content or as audio.transcript.",
                    "messages",
                )
            case {"role": "assistant" | "tool"}:
                return [""]
    problem = f"messages[{index}].content must be a string or a list of text parts."
    raise ApiError(problem, "messages")


def _text_of(part: Any, index: int) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind in IMAGE_PARTS:
            return IMAGE
        case str():
            return part
    problem = f"messages[{index}].content may hold only parts of type text or image_url."
    raise ApiError(problem, "messages")


def _url_of(part: dict[str, Any], index: int) -> str:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"url": str(url)} | {"image": str(url)}:
            return url
    problem = f"messages[{index}].content has an image with no image_url.url."
    raise ApiError(problem, "messages", code="invalid_image")


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text, and templates expect an object.

    Any other text, such as that of a call which max_tokens cut off, becomes an object's one value.
    """
    match call:
        case {"function": dict(function)} if not function.get("arguments"):
            return call | {"function": function | {"arguments": {}}}
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = msgspec.json.decode(text, type=dict)
            except (msgspec.DecodeError, RecursionError):
                arguments = {"invalid_arguments": text}
            return call | {"function": function | {"arguments": arguments}}
    return call
