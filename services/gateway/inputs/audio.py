"""Audio in OpenAI's shapes: what a request asks for, and what a reply holds."""

import struct
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from sluice.services.gateway.http.errors import ApiError
from sluice.shared.pipeline import SAMPLE_RATE

VoiceName = Annotated[str, Meta(min_length=1, max_length=256)]
UNKNOWN_SIZE = 2**32 - 1  # players then read to the end


class VoiceId(Struct):
    """A voice, named by an object."""

    id: VoiceName


class AudioOptions(Struct):
    """The voice and the format of a chat's audio."""

    voice: VoiceName | VoiceId
    format: Annotated[str, Meta(max_length=64, extra_json_schema={"enum": ["pcm16", "wav"]})]

    def check(self, *, stream: bool, choices: int) -> None:
        if self.format != "pcm16" and (stream or self.format != "wav"):
            problem = "audio.format must be pcm16, or wav if the reply is not streamed."
            raise ApiError(problem, "audio", code="unsupported_parameter")
        if choices > 1:
            problem = "With audio, n must be 1. Send a request for each choice."
            raise ApiError(problem, "n", code="unsupported_parameter")


class Audio(Struct, kw_only=True):
    """A message's audio, or what one chunk adds to it. The server keeps none, so it has expired."""

    id: str | UnsetType = UNSET
    transcript: str | UnsetType = UNSET
    data: bytes | UnsetType = UNSET  # base64 in JSON
    expires_at: int | UnsetType = UNSET


def name_of(voice: str | VoiceId) -> str:
    return voice if isinstance(voice, str) else voice.id


def wav_header(size: int | None) -> bytes:
    """The WAV header for `size` bytes of samples, or for a stream, which `wave` cannot write."""
    sizes = (UNKNOWN_SIZE, UNKNOWN_SIZE) if size is None else (36 + size, size)
    layout = struct.pack("<HHIIHH", 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    return struct.pack(
        "<4sI8sI16s4sI", b"RIFF", sizes[0], b"WAVEfmt ", len(layout), layout, b"data", sizes[1]
    )
