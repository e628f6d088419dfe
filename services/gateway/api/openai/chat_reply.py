"""The reply to a chat, whole or streamed."""

from collections import defaultdict
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from sluice.services.gateway.api.chat_plan import ChatPlan
from sluice.services.gateway.api.logprobs import ChatLogprobs, PromptLogprobs
from sluice.services.gateway.api.replies import Choice, ChoicesReply
from sluice.services.gateway.api.token_spans import TokenSpans
from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.reply import CompletionDetails, Usage, event
from sluice.services.gateway.inputs.audio import Audio
from sluice.services.gateway.inputs.openai_bodies import ChatBody, ChosenTool
from sluice.services.gateway.text.chat_messages import content_of
from sluice.services.gateway.text.parsers.chat import ChatParser
from sluice.services.gateway.text.parsers.message import ToolCall
from sluice.services.gateway.text.served_model import ServedModel


class AssistantMessage(Struct, kw_only=True):
    """A whole message, or what one chunk adds to it. Clients differ on the name for reasoning."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | None
    reasoning: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    audio: Audio | UnsetType = UNSET


class ChatChoice(Choice, kw_only=True):
    """One choice of a chat reply. It has `delta` in a stream, and `message` otherwise."""

    message: AssistantMessage | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None


class ChatCompletion(Struct):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: Literal["chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChoice]
    weight_version: str
    usage: Usage | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET


class ChatReply(ChoicesReply):
    """Writes a chat's output as chat completions, parsing out its reasoning and tool calls."""

    def __init__(self, plan: ChatPlan, model: ServedModel, body: ChatBody) -> None:
        super().__init__(plan.job, model, "chatcmpl", body.stream_options)
        self._plan, self._body, new_parser = plan, body, plan.new_parser
        self._parsers: dict[int, ChatParser] | None = new_parser and defaultdict(new_parser)
        self._logprobs = self._logprob_writer(body.return_tokens_as_token_ids)
        has_more = new_parser or body.logprobs or body.return_token_ids
        self._is_text_only = not (has_more or self._stream_options.continuous_usage_stats)
        final = body.messages[-1]
        echoed = body.echo and final["role"] == "assistant"
        self._echo = content_of(final, len(body.messages) - 1) if echoed else ""

    def events(self, deltas: list[OutputDelta]) -> bytes:
        """Write the deltas' events, after one that opens each choice with its role if n > 1.

        OpenAI's client joins several choices only if they open in order, and with no token.
        """
        if self._opened or self._body.n == 1:
            return super().events(deltas)
        return self._roles(deltas) + super().events(deltas)

    def _roles(self, deltas: list[OutputDelta]) -> bytes:
        opening = next((delta for delta in deltas if delta.tokens or delta.ending), None)
        if opening is None:
            return b""
        role = AssistantMessage(role="assistant", content="")
        choices = (ChatChoice(index=index, delta=role) for index in range(self._body.n))
        return b"".join(event(self._chunk_with(choice, opening)) for choice in choices)

    def _choice(self, delta: OutputDelta, first: bool) -> Choice:
        body, choice = self._body, ChatChoice(index=delta.index)
        if self._parsers is None:
            message = AssistantMessage(content="".join(delta.texts))
        else:
            message = self._parsed(self._parsers[delta.index], delta, choice)
        if first:  # the role waits for the first token, which clients time by the first chunk
            message.role = UNSET if body.stream and body.n > 1 else "assistant"
            if self._echo:
                message.content = self._echo + (message.content or "")
        if body.stream:
            choice.delta = message
        else:  # clients of vLLM read its own fields as attributes, so a whole reply has nulls
            choice.message, choice.token_ids = message, None
            if self._model.chat.reasoning:
                message.reasoning = message.reasoning or None
        if body.logprobs:
            choice.logprobs = self._logprobs.for_chat(delta)
        if body.return_token_ids:
            choice.token_ids = delta.tokens
        return choice

    def _parsed(self, parser: ChatParser, delta: OutputDelta, choice: Choice) -> AssistantMessage:
        body, parsed = self._body, self._plan.parse(parser, delta)
        message = AssistantMessage(content=parsed.content)
        if not parsed.content and (parsed.reasoning or parsed.calls):
            message.content = None
        if parsed.reasoning and not self._job.stream:
            spans = TokenSpans(self._plan.token_bytes, delta.tokens)
            self.reasoning_tokens += len(spans.take(parsed.reasoning))
        if parsed.reasoning and body.include_reasoning:
            message.reasoning = message.reasoning_content = parsed.reasoning
        if parsed.calls:
            message.tool_calls = parsed.calls
            for call in [] if body.stream else parsed.calls:
                call.index = UNSET
        stopped = delta.ending and delta.ending.reason == "stop"
        # As in OpenAI's API, a call to a function that tool_choice names ends with "stop".
        if stopped and parser.found_calls and not isinstance(body.tool_choice, ChosenTool):
            choice.finish_reason = "tool_calls"
        return message

    def _usage(self) -> Usage:
        usage = super()._usage()
        if self._model.chat.reasoning and not self._job.stream:
            usage.completion_tokens_details = CompletionDetails(self.reasoning_tokens)
        return usage

    def _envelope(
        self, choices: list[Any], usage: Usage | UnsetType | None, opening: OutputDelta | None
    ) -> Struct:
        body, model, version = (
            self._body,
            self._job.model_name(self._model.name),
            self.weight_version,
        )
        kind: Any = "chat.completion.chunk" if body.stream else "chat.completion"
        reply = ChatCompletion(self.id, kind, self._created, model, choices, version, usage)
        if not body.stream:
            reply.prompt_token_ids = reply.prompt_logprobs = None
        if opening and body.return_token_ids:
            reply.prompt_token_ids = self._prompt_of(opening)
        if opening and body.prompt_logprobs is not None:
            prompt, scores = self._prompt_of(opening), self._scores_of(opening)
            reply.prompt_logprobs = self._logprobs.for_prompt(prompt, scores)
        return reply
