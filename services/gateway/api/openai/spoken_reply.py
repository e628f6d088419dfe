"""A chat reply with audio, in OpenAI's shape: what would be its content is the transcript."""

from typing import Any

from msgspec import UNSET

from sluice.services.gateway.api.openai.chat_reply import AssistantMessage, ChatChoice, ChatReply
from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.reply import event
from sluice.services.gateway.http.lazy_json import encode
from sluice.services.gateway.inputs.audio import Audio

WHOLE_BYTES = 6  # whole samples, and whole groups of base64
EVENT_BYTES = 48_000  # one second, in a line under the 64 KiB that some clients allow


class SpokenReply(ChatReply):
    """Writes a chat's one choice with audio. Its finish reason waits for the last audio."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._audio_id = f"audio_{self.id.partition('-')[2]}"
        self._held = b""
        self._closing = ChatChoice(index=0)
        # A whole reply is written at the end. Until then, a twin finds what there is to say.
        self._twin, self._gathered = ChatReply(*arguments), OutputDelta(0)

    def add(self, delta: OutputDelta) -> tuple[str, bytes]:
        if not (delta.tokens or delta.ending):
            return "", b""
        if not self._body.stream:
            _extend(self._gathered, delta)
            return _message_of(self._twin._counted_choice(delta)).content or "", b""
        opens, choice = not self._opened, self._counted_choice(delta)
        message = _message_of(choice)
        text, message.content = message.content or "", None
        if text or opens:  # clients join the strings of a stream, so the id comes once
            message.audio = Audio(id=self._audio_id if opens else UNSET, transcript=text)
        for name, blank in (
            ("finish_reason", None),
            ("stop_reason", UNSET),
            ("weight_versions", UNSET),
        ):
            setattr(self._closing, name, getattr(choice, name))
            setattr(choice, name, blank)
        return text, event(self._chunk_with(choice, delta))

    def audio_events(self, data: bytes, *, last: bool = False) -> bytes:
        """Write audio as events, of which only the last may need base64's padding.

        Some clients join the base64 before they decode it.
        """
        data = self._held + data
        end = len(data) if last else len(data) - len(data) % WHOLE_BYTES
        data, self._held = data[:end], data[end:]
        parts = (data[start : start + EVENT_BYTES] for start in range(0, end, EVENT_BYTES))
        return b"".join(self._event(ChatChoice(index=0), Audio(data=part)) for part in parts)

    def last_audio_events(self, aborted: bool) -> bytes:
        if aborted:
            self._closing.finish_reason = "abort"
        rest = self.audio_events(b"", last=True)
        return (
            rest + self._event(self._closing, Audio(expires_at=self._created)) + self.last_event()
        )

    def whole_with(self, data: bytes, aborted: bool) -> bytes:
        choice = self._counted_choice(self._gathered)
        message = _message_of(choice)
        text, message.content = message.content or "", None
        message.audio = Audio(
            id=self._audio_id, transcript=text, data=data, expires_at=self._created
        )
        if aborted:
            choice.finish_reason = "abort"
        return encode(self._envelope([choice], self._usage(), self._gathered))

    def _event(self, choice: ChatChoice, audio: Audio) -> bytes:
        choice.delta = AssistantMessage(content=None, audio=audio)
        return event(self._chunk_with(choice, self._gathered))


def _message_of(choice: Any) -> AssistantMessage:
    return choice.delta or choice.message


def _extend(whole: OutputDelta, delta: OutputDelta) -> None:
    for name in ("texts", "tokens", "logprobs", "top_logprobs", "offsets"):
        getattr(whole, name).extend(getattr(delta, name))
    whole.cached_tokens = whole.cached_tokens or delta.cached_tokens
    whole.prompt_scores = whole.prompt_scores or delta.prompt_scores
    whole.ending = delta.ending
