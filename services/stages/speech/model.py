"""The speech stage's model: a bounded cache of voices, which prewarm fills ahead of the text."""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import wait

from sluice.services.stages.model import StageModel, StageRequest, Steps
from sluice.services.stages.speech.catalog import MAX_DOWNLOADED_VOICES, Catalog
from sluice.services.stages.speech.downloads import Downloads
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import INSTALL_SPEECH
from sluice.shared.protocol.prewarm import Payload

try:
    from sluice.services.stages.speech.voice import Voice
except ImportError as error:
    raise SluiceError(f"--speech-model needs {error.name}. {INSTALL_SPEECH}.") from error

log = logging.getLogger(__name__)

WARM_UP_TEXT = "Hi."


class Speech(StageModel):
    """The text-to-speech StageModel, with an LRU cache of loaded Piper voices."""

    def __init__(
        self,
        source: str,
        max_voices: int = 4,
        threads: int | None = None,
        max_downloads: int = MAX_DOWNLOADED_VOICES,
    ) -> None:
        if threads is None:  # on a CPU, the language model needs the rest
            threads = min(4, max(1, _cores() // 2))
        if not all(type(count) is int and count > 0 for count in (max_voices, threads)):
            raise SluiceError("The speech stage's max_voices and threads must be integers above 0.")
        if type(max_downloads) is not int or max_downloads < 0:
            raise SluiceError("The speech stage's max_downloads must be an integer, 0 or more.")
        self.loaded: OrderedDict[str, Voice] = OrderedDict()  # the least recently used is first
        self._catalog = Catalog(source, max_downloads)
        self._downloads = Downloads(self._catalog)
        self.voices = self._catalog.names
        self._max_voices, self._threads = max_voices, threads
        self._phases: dict[str, Iterator[bool]] = {}  # by request, as is the next
        self._speaking: dict[str, str] = {}

    def forward(self, request: StageRequest, data: bytes) -> bytes:
        steps = self.forward_in_steps(request, data)
        try:
            while True:
                if awaited := next(steps):
                    wait([awaited])
        except StopIteration as end:
            return end.value

    def forward_in_steps(self, request: StageRequest, data: bytes) -> Steps:
        """Speak a chunk, one model pass a step. No voice is held between steps."""
        if not (text := data.decode().strip()):
            return b""
        name = self._speaking[request.id] = str(request.params["voice"])
        if name not in self.loaded:
            yield from self._downloads.wait_for(name, request.tenant)
        speed, sounds = float(request.params["speed"]), list[bytes]()
        for ids in self._voice(name).passes(text, speed):
            if sounds:
                yield None
            sounds.append(self._voice(name).synthesize(ids, speed))
        return b"".join(sounds)

    def release(self, request_id: str) -> None:
        self._phases.pop(request_id, None)
        self._speaking.pop(request_id, None)

    def on_added(self, payloads: dict[str, Payload]) -> None:
        for request, payload in payloads.items():
            self._phases[request] = self._prewarm(str(payload["voice"]))

    def prefetch(self, request_id: str) -> bool:
        return next(self._phases[request_id], False)

    def _prewarm(self, name: str) -> Iterator[bool]:
        """Start a download, or load and warm. The stage looks for real work at each `yield`."""
        if name not in self.loaded:
            if not self._catalog.has_files(name):
                self._downloads.start(name, tenant="")
                return
            yield True
            if self._is_full and set(self.loaded) <= set(self._speaking.values()):
                return  # a hint does not push out a voice that is speaking
        self._voice(name)
        yield True
        if name in self.loaded and not self.loaded[name].is_warm:
            self.loaded[name].speak(WARM_UP_TEXT)

    @property
    def _is_full(self) -> bool:
        return len(self.loaded) >= self._max_voices

    def _voice(self, name: str) -> Voice:
        if name not in self.loaded:
            voice = Voice(*self._catalog.fetch(name), self._threads)
            if self._is_full:
                speaking = set(self._speaking.values())
                del self.loaded[min(self.loaded, key=speaking.__contains__)]
            self.loaded[name] = voice
            log.info("Loaded the voice %s", name)
        self.loaded.move_to_end(name)
        return self.loaded[name]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
