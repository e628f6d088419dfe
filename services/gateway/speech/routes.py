"""POST /v1/audio/speech and GET /v1/audio/voices: the later stages, with no language model."""

import math
import uuid
from typing import Annotated, Literal

from fastapi import FastAPI
from msgspec import Meta, Struct
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.openapi import add_route
from sluice.services.gateway.inputs.audio import VoiceId, VoiceName, name_of, wav_header
from sluice.services.gateway.routing.drain import GatewayDrain, shutting_down
from sluice.services.gateway.speech.client_socket import watched
from sluice.services.gateway.speech.flow import Flow
from sluice.services.gateway.speech.pipeline import Pipeline, need_pipeline
from sluice.services.gateway.tenants.account import Account, account_of
from sluice.services.gateway.tenants.usage import UsageCounts

CHARACTERS_PER_TOKEN = 4  # by which the input is charged, as no tokenizer reads it


class SpeechBody(Struct, kw_only=True):
    """A text to speak, its voice and its audio format."""

    input: Annotated[str, Meta(min_length=1, max_length=limits.MAX_SPEECH_CHARACTERS)]
    voice: VoiceName | VoiceId
    model: str | None = None  # the voice is the model, so any name will do
    response_format: Annotated[
        str, Meta(max_length=64, extra_json_schema={"enum": ["wav", "pcm", "pcm16"]})
    ] = "wav"
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    instructions: str = ""
    stream_format: Literal["audio"] = "audio"

    @property
    def tokens(self) -> int:
        return math.ceil(len(self.input) / CHARACTERS_PER_TOKEN)

    def __post_init__(self) -> None:
        if self.response_format not in ("wav", "pcm", "pcm16"):
            problem = f"Sluice does not write {self.response_format!r}. Ask for wav or pcm."
            raise ApiError(problem, "response_format", code="unsupported_parameter")
        if self.instructions:
            problem = "A voice cannot follow instructions. Leave them out."
            raise ApiError(problem, "instructions", code="unsupported_parameter")


class Voices(Struct):
    """The names of the voices."""

    voices: list[str]


def add_speech(app: FastAPI, pipeline: Pipeline | None, drain: GatewayDrain) -> None:
    """Add the audio routes. With no pipeline, they say how to get one."""
    routes = SpeechRoutes(pipeline, drain)
    add_route(app, "POST", "/v1/audio/speech", routes.speech, body=SpeechBody, reply=bytes)
    add_route(app, "GET", "/v1/audio/voices", routes.voices, reply=Voices)


class SpeechRoutes:
    """The handlers of the two audio routes."""

    def __init__(self, pipeline: Pipeline | None, drain: GatewayDrain) -> None:
        self._pipeline = pipeline
        self._drain = drain

    async def speech(self, request: Request) -> Response:
        """Speak a text. The audio is streamed as it is made: 24 kHz, mono, 16 bits."""
        body, pipeline = await read_body(request, SpeechBody), need_pipeline(self._pipeline, None)
        if self._drain.has_begun:
            raise shutting_down()
        await pipeline.check(name_of(body.voice), "voice")
        if (account := account_of(request)).caller.tokens_per_minute:
            await account.take(tokens=body.tokens)
        name = request.headers.get("x-request-id")
        return SpeechResponse(pipeline, self._drain, account, body, name)

    async def voices(self, request: Request) -> Response:
        """List the voices. A server that makes no audio has none."""
        names = await self._pipeline.voices() if self._pipeline else None
        return Response(encode(Voices(names or [])), media_type="application/json")


class SpeechResponse(Response):
    """Streams a text's audio. Headers wait for its start, so a bad voice gives a real error."""

    def __init__(
        self,
        pipeline: Pipeline,
        drain: GatewayDrain,
        account: Account,
        body: SpeechBody,
        name: str | None,
    ) -> None:
        super().__init__()
        self._pipeline, self._drain, self._asked = pipeline, drain, body
        self._account = account
        self._names = [name] if name else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pipeline, body = self._pipeline, self._asked
        params: dict[str, str | float] = {"voice": name_of(body.voice), "speed": body.speed}
        name, tenant = f"speech-{uuid.uuid4().hex}", self._account.caller.id
        self._drain.open_responses += 1  # a drain waits for these
        try:
            with (
                pipeline.flow(name, self._names, params, tenant=tenant) as flow,
                watched(flow, receive, send, pipeline.request_timeout) as send,
            ):
                if not flow.error:
                    self._account.charge(UsageCounts(1, body.tokens))
                flow.write(body.input, last=True)
                first = await _next_audio(flow)
                if first or not (flow.error or flow.aborted):
                    await self._stream(flow, first, send)
                else:
                    aborted = ApiError("The request was aborted.", status=503, code="aborted")
                    await (flow.error or aborted).response()(scope, receive, send)
        finally:
            self._drain.open_responses -= 1

    async def _stream(self, flow: Flow, audio: bytes, send: Send) -> None:
        as_wav = self._asked.response_format == "wav"
        kind = b"audio/wav" if as_wav else b"audio/pcm"
        headers = [(b"content-type", kind), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        audio = wav_header(None) + audio if as_wav else audio
        while audio:
            await send({"type": "http.response.body", "body": audio, "more_body": True})
            audio = await _next_audio(flow)
        # Samples cannot carry an error. A body that lacks its end tells the client of one.
        if not (flow.error or flow.aborted):
            await send({"type": "http.response.body", "body": b""})


async def _next_audio(flow: Flow) -> bytes:
    """Wait for the flow's next audio. It is empty once the flow has ended."""
    while not (audio := flow.take()) and not flow.ended:
        await flow.changed.wait()
        flow.changed.clear()
    return b"".join(audio)
