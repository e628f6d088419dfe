"""The response to a chat that asks for audio: text goes to the stages as it is generated."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.generation.reply import event
from sluice.services.gateway.generation.response import STREAM_HEADERS
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.audio import AudioOptions, name_of, wav_header
from sluice.services.gateway.speech.client_socket import watched
from sluice.services.gateway.speech.flow import Flow
from sluice.services.gateway.speech.pipeline import Pipeline
from sluice.services.gateway.tenants.account import tenant_of
from sluice.shared.protocol.stages import Params

MAX_WHOLE_AUDIO_BYTES = 64 * 2**20  # 23 minutes


class Speakable(Protocol):
    id: str
    weight_version: str

    def add(self, piece: OutputDelta) -> tuple[str, bytes]:
        """Return the text to be spoken, and in a stream, the piece's event."""

    def audio_events(self, data: bytes) -> bytes: ...
    def closing_events(self, aborted: bool) -> bytes: ...
    def whole_with(self, data: bytes, aborted: bool) -> bytes: ...


@dataclass
class SpokenChat:
    """Stands in for the part of a GenerationResponse that writes. Its group is always streamed."""

    pipeline: Pipeline
    reply: Speakable
    prompt: Sequence[int]
    names: Collection[str]
    audio: AudioOptions
    stream: bool

    async def __call__(
        self, group: RequestOutput, scope: Scope, receive: Receive, send: Send
    ) -> None:
        pipeline = self.pipeline
        params: Params = {"voice": name_of(self.audio.voice), "speed": 1.0}
        group.on_end = None  # the text's end starts no clock: the flow and `watched` have theirs
        with (
            pipeline.flow(self.reply.id, self.names, params, self.prompt, tenant_of(scope)) as flow,
            watched(flow, receive, send, pipeline.request_timeout) as send,
        ):
            flow.changed = group.changed
            while group.unaccepted and not (group.ended or flow.error):
                await group.changed.wait()
                group.changed.clear()
            if self.stream and not (group.unaccepted or flow.error):
                return await self._stream(group, flow, send)
            response = await self._whole(group, flow)
            await response(scope, receive, send)

    async def _stream(self, group: RequestOutput, flow: Flow, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while True:
            group.changed.clear()
            events = self._pass_text(group, flow)
            events += b"".join(map(self.reply.audio_events, flow.take()))
            if over := _is_over(group, flow):
                error = group.error or flow.error
                events += event(error.json()) if error else self.reply.closing_events(flow.aborted)
                events += event(b"[DONE]")
            # While `send` waits for a slow client, no audio is taken, and so the stages stop.
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": not over})
            if over:
                return
            await group.changed.wait()

    async def _whole(self, group: RequestOutput, flow: Flow) -> Response:
        audio = bytearray()
        while True:
            group.changed.clear()
            self._pass_text(group, flow)
            audio += b"".join(flow.take())
            flow.gathered = len(audio)
            if len(audio) > MAX_WHOLE_AUDIO_BYTES:
                problem = (
                    f"The reply's audio passed {MAX_WHOLE_AUDIO_BYTES} bytes, the most that is "
                    "sent whole. Stream it, or lower max_tokens."
                )
                return ApiError(problem, "stream", code="audio_too_long").response()
            if _is_over(group, flow):
                break
            await group.changed.wait()
        if error := group.error or flow.error:
            return error.response()
        data = (wav_header(len(audio)) if self.audio.format == "wav" else b"") + audio
        whole = await asyncio.to_thread(self.reply.whole_with, data, flow.aborted)
        return Response(whole, media_type="application/json")

    def _pass_text(self, group: RequestOutput, flow: Flow) -> bytes:
        self.reply.weight_version = group.weight_version
        events = b""
        for piece in group.take():
            text, more = self.reply.add(piece)
            events += more
            if piece.ending and piece.ending.reason == "abort":
                flow.abort()
            flow.write(text, last=piece.ending is not None)
        return events


def _is_over(group: RequestOutput, flow: Flow) -> bool:
    return bool(group.error or flow.error or (group.ended and flow.ended))
