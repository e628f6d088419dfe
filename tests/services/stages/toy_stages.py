"""Small stages and payload functions, which tests name in --stages."""

import time
from pathlib import Path

import numpy as np

from sluice.services.stages.model import StageModel
from sluice.shared.errors import SluiceError


class Shout(StageModel):
    def forward(self, request, data):
        return data.upper()


class Numbered(StageModel):
    """Its "audio" is the chunk, with its index and its voice. It keeps a diary in `folder`.

    A chunk that holds HOLD waits until the file `go` exists.
    """

    def __init__(self, folder):
        self.voices = ["ann", "bob"]
        self._folder = Path(folder)

    def forward(self, request, data):
        self._note("forward", request.id, request.index)
        while b"HOLD" in data and not (self._folder / "go").exists():
            time.sleep(0.01)
        if b"REFUSE" in data:
            raise SluiceError("It will not say that.")
        if b"CRASH" in data:
            raise RuntimeError("a secret")
        padding = b"." * 2**20 if b"LOUD" in data else b""
        return b"<%d %b %b%b>" % (request.index, request.params["voice"].encode(), data, padding)

    def release(self, request_id):
        self._note("release", request_id)

    def on_added(self, payloads):
        for request, payload in payloads.items():
            self._note("added", request, payload["voice"])

    def prefetch(self, request_id):
        self._note("prefetch", request_id)
        return False

    def _note(self, *words):
        with (self._folder / "diary").open("a") as diary:
            print(*words, file=diary)


def fussy_payload(request):
    """Return a good or a bad prewarm payload, or raise, as the voice says."""
    voice = request.params.pop("voice")
    if voice == "raises":
        raise RuntimeError("no payload today")
    payloads = {"none": None, "empty": {}, "nested": {"a": {"b": 1}}, "list": [1]}
    return payloads.get(voice, {"voice": voice, "prompt": np.array(request.prompt)})
