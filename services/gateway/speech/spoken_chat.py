"""The response to a chat that asks for audio: text goes to the stages as it is generated."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import event
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.streams import STREAM_HEADERS, Silence, on_one_line
from sluice.services.gateway.inputs.audio import AudioOptions, name_of, wav_header
from sluice.services.gateway.speech.client_socket import watched
from sluice.services.gateway.speech.flow import Flow
from sluice.services.gateway.speech.pipeline import Pipeline
from sluice.shared.protocol.stages import Params

MAX_WHOLE_AUDIO_BYTES = 64 * 2**20  # 23 minutes


class Speakable(Protocol):
    """A chat reply that can hold audio."""

    id: str
    weight_version: str

    def add(self, delta: OutputDelta) -> tuple[str, bytes]:
        """Return the text to be spoken, and in a stream, the delta's event."""

    def audio_events(self, data: bytes) -> bytes: ...
    def last_audio_events(self, aborted: bool) -> bytes: ...
    def whole_with(self, data: bytes, aborted: bool) -> bytes: ...


@dataclass
class SpokenChat:
    """The ReplyWriter of a chat with audio. Its text is always streamed, to the stages."""

    pipeline: Pipeline
    reply: Speakable
    prompt: Sequence[int]
    names: Collection[str]
    tenant: str
    audio: AudioOptions
    stream: bool

    async def respond(self, output: JobOutput, scope: Scope, receive: Receive, send: Send) -> None:
        output.on_end = None  # the text's end starts no clock: the flow and `watched` have theirs
        with (
            self._flow(output) as flow,
            watched(flow, receive, send, self.pipeline.request_timeout) as send,
        ):
            await _wait_until_accepted(output, flow)
            if self.stream and not (output.unaccepted or flow.error):
                with Silence(output.changed.set).timed() as silence:
                    return await self._stream(output, flow, send, silence)
            try:
                response = Response(await self._whole(output, flow), media_type="application/json")
            except ApiError as error:
                response = error.response()
            await response(scope, receive, send)

    async def whole(self, output: JobOutput) -> bytes:
        with self._flow(output) as flow:
            await _wait_until_accepted(output, flow)
            return await self._whole(output, flow)

    @contextlib.contextmanager
    def _flow(self, output: JobOutput) -> Iterator[Flow]:
        params: Params = {"voice": name_of(self.audio.voice), "speed": 1.0}
        with self.pipeline.flow(
            self.reply.id, self.names, params, self.prompt, self.tenant
        ) as flow:
            flow.changed = output.changed
            yield flow

    async def _stream(self, output: JobOutput, flow: Flow, send: Send, silence: Silence) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while True:
            output.changed.clear()
            events = on_one_line(self._pass_text(output, flow))
            events += b"".join(map(self.reply.audio_events, flow.take()))
            if over := _is_over(output, flow):
                error = output.error or flow.error
                events += (
                    event(error.json()) if error else self.reply.last_audio_events(flow.aborted)
                )
                events += event(b"[DONE]")
            # While `send` waits for a slow client, no audio is taken, and so the stages stop.
            if events := silence.or_comment(events):
                await send({"type": "http.response.body", "body": events, "more_body": not over})
            if over:
                return
            await output.changed.wait()

    async def _whole(self, output: JobOutput, flow: Flow) -> bytes:
        audio = bytearray()
        while True:
            output.changed.clear()
            self._pass_text(output, flow)
            audio += b"".join(flow.take())
            flow.gathered = len(audio)
            if len(audio) > MAX_WHOLE_AUDIO_BYTES:
                problem = (
                    f"The reply's audio passed {MAX_WHOLE_AUDIO_BYTES} bytes, the most that is "
                    "sent whole. Stream it, or lower max_tokens."
                )
                raise ApiError(problem, "stream", code="audio_too_long")
            if _is_over(output, flow):
                break
            await output.changed.wait()
        if error := output.error or flow.error:
            raise error.copy()
        data = (wav_header(len(audio)) if self.audio.format == "wav" else b"") + audio
        return await asyncio.to_thread(self.reply.whole_with, data, flow.aborted)

    def _pass_text(self, output: JobOutput, flow: Flow) -> bytes:
        self.reply.weight_version = output.weight_version
        events = b""
        for delta in output.take():
            text, more = self.reply.add(delta)
            events += more
            if delta.ending and delta.ending.reason == "abort":
                flow.abort()
            flow.write(text, last=delta.ending is not None)
        return events


async def _wait_until_accepted(output: JobOutput, flow: Flow) -> None:
    while output.unaccepted and not (output.ended or flow.error):
        await output.changed.wait()
        output.changed.clear()


def _is_over(output: JobOutput, flow: Flow) -> bool:
    return bool(output.error or flow.error or (output.ended and flow.ended))
