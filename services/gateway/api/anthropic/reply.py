"""The reply on /v1/messages: one message, or the events that build it."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from sluice.services.gateway.api.anthropic.blocks import (
    OutputBlock,
    TextBlock,
    ThinkingBlock,
    WrittenToolUse,
)
from sluice.services.gateway.api.chat_plan import ChatPlan
from sluice.services.gateway.generation.deltas import Ending, OutputDelta
from sluice.services.gateway.generation.reply import PromptDetails, Reply, Usage, named_event
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.lazy_json import encode
from sluice.services.gateway.text.parsers.chat import Parsed
from sluice.services.gateway.text.parsers.message import ToolCall
from sluice.services.gateway.text.served_model import ServedModel

StopReason = Literal[
    "end_turn",
    "tool_use",
    "stop_sequence",
    "max_tokens",
    "model_context_window_exceeded",
    "pause_turn",
]
SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
# The type of each block's deltas, and their field.
DELTAS = {
    TextBlock: (b"text_delta", b"text"),
    ThinkingBlock: (b"thinking_delta", b"thinking"),
    WrittenToolUse: (b"input_json_delta", b"partial_json"),
}
DELTA_EVENT = named_event(
    "content_block_delta",
    b'{"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}',
)


class MessageUsage(Struct):
    """A message's token counts. The prompt's are the sum of the first three."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int  # always 0: every prompt is cached, at no extra cost
    output_tokens: int


class OutputMessage(Struct, tag="message"):
    """The assistant's message."""

    id: str
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageReply(Reply):
    """Writes a conversation's output as content blocks: thinking, text and tool calls."""

    _id_separator = "_"

    def __init__(self, plan: ChatPlan, model: ServedModel) -> None:
        super().__init__(plan.job, model, "msg")
        self._plan = plan
        self._parser = plan.new_parser() if plan.new_parser else None
        self._has_started = False
        self._cached_tokens = self._output_tokens = 0
        self._ending: Ending | None = None
        self._index = -1  # of the stream's last block
        self._open: type | None = None  # its kind
        # The events that add to it and to the last call, each with a gap for the new text.
        self._delta_event = self._call_event = b""

    def usage(self) -> Usage | None:
        if not self._has_started:
            return None
        prompt, output = len(self._job.prompts[0]), self._output_tokens
        return Usage(prompt, output, prompt + output, PromptDetails(self._cached_tokens))

    def whole(self, deltas: list[OutputDelta]) -> Iterator[bytes]:
        delta = deltas[0].unpacked()
        self._start(delta)
        self._output_tokens, self._ending = len(delta.tokens), delta.ending
        parsed = Parsed("", "".join(delta.texts), [])
        if self._parser:
            parsed = self._plan.parse(self._parser, delta)
        blocks: list[OutputBlock] = []
        if parsed.reasoning:
            blocks.append(ThinkingBlock(parsed.reasoning, SIGNATURE))
        if parsed.content:
            blocks.append(TextBlock(parsed.content))
        blocks += [_tool_use(call, call.function.arguments) for call in parsed.calls]
        yield encode(self._message(blocks, *self._stop()))

    def events(self, deltas: list[OutputDelta]) -> bytes:
        events = b""
        for delta in deltas:
            if not self._has_started:
                if not (delta.tokens or delta.ending):
                    continue
                self._start(delta)  # only the first token tells how much of the prompt was cached
                events = _event("message_start", message=self._message([], None, None))
            self._output_tokens += len(delta.tokens)
            self._ending = delta.ending or self._ending
            if self._parser:
                events += self._parsed_events(self._plan.parse(self._parser, delta))
            elif text := "".join(delta.texts):
                if self._open is not TextBlock:
                    events += self._begin(TextBlock(""))
                events += self._delta_event % encode(text)
        return events

    async def closing_events(self, error: ApiError | None) -> bytes:
        if error:
            return named_event("error", error.anthropic_json())
        stop = dict(zip(("stop_reason", "stop_sequence"), self._stop(), strict=True))
        last = _event("message_delta", delta=stop, usage=self._message_usage())
        return self._end_block() + last + _event("message_stop")

    def _start(self, delta: OutputDelta) -> None:
        self._has_started, self._cached_tokens = True, delta.cached_tokens

    def _parsed_events(self, parsed: Parsed) -> bytes:
        events, calls = b"", parsed.calls
        if calls and not calls[0].id:  # the rest of a call, which came before any text here
            events = self._call_event % encode(calls.pop(0).function.arguments)
        if parsed.reasoning:
            if self._open is not ThinkingBlock:
                events += self._begin(ThinkingBlock("", ""))
            events += self._delta_event % encode(parsed.reasoning)
        if parsed.content:
            if self._open is not TextBlock:
                events += self._begin(TextBlock(""))
            events += self._delta_event % encode(parsed.content)
        for call in calls:
            events += self._begin(_tool_use(call, "{}"))
            self._call_event = self._delta_event
            events += self._call_event % encode(call.function.arguments)
        return events

    def _begin(self, block: OutputBlock) -> bytes:
        ended, self._open = self._end_block(), type(block)
        self._index += 1
        self._delta_event = DELTA_EVENT % (self._index, *DELTAS[type(block)])
        return ended + _event("content_block_start", index=self._index, content_block=block)

    def _end_block(self) -> bytes:
        events = b""
        if self._open is ThinkingBlock:
            events = DELTA_EVENT % (self._index, b"signature_delta", b"signature")
            events %= encode(SIGNATURE)
        return events + _event("content_block_stop", index=self._index) if self._open else b""

    def _stop(self) -> tuple[StopReason, str | None]:
        """Why the message ended, and at which stop sequence."""
        ending = self._ending
        assert ending is not None
        if ending.reason == "abort":  # by an admin. Sent back as it is, the message goes on
            return "pause_turn", None
        if ending.reason == "length":
            is_early = self._output_tokens < (self._job.options.max_tokens or 0)
            return "model_context_window_exceeded" if is_early else "max_tokens", None
        if isinstance(ending.matched, str):
            return "stop_sequence", ending.matched
        return "tool_use" if self._parser and self._parser.found_calls else "end_turn", None

    def _message(
        self, blocks: list[OutputBlock], reason: StopReason | None, sequence: str | None
    ) -> OutputMessage:
        name, usage = self._job.model_name(self._model.name), self._message_usage()
        return OutputMessage(self.id, "assistant", name, blocks, reason, sequence, usage)

    def _message_usage(self) -> MessageUsage:
        prompt, cached = len(self._job.prompts[0]), self._cached_tokens
        return MessageUsage(prompt - cached, cached, 0, self._output_tokens)


def _tool_use(call: ToolCall, arguments: str) -> WrittenToolUse:
    """A call's block. Its input must be an object, so other text is wrapped in one."""
    try:
        msgspec.json.decode(arguments, type=dict)
        given = Raw(arguments)
    except (msgspec.DecodeError, RecursionError):
        given = Raw(encode({"INVALID_JSON": arguments}))
    return WrittenToolUse(str(call.id), str(call.function.name), given)


def _event(name: str, **fields: Any) -> bytes:
    return named_event(name, encode({"type": name, **fields}))
