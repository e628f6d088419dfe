"""One loaded Piper voice: text in, 24 kHz samples out."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import soxr
from piper import PiperConfig, PiperVoice, SynthesisConfig

from sluice.services.stages.speech.noise import with_fixed_noise
from sluice.services.stages.speech.spoken_text import spoken_text
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_json
from sluice.shared.pipeline import SAMPLE_RATE

# Piper's other phonemizers need packages and downloads of their own.
PHONEME_TYPES = ("espeak", "text")
# Of one pass, whose memory grows with its sound. Digits and emoji make many from little text.
MAX_PHONEMES = 400
SAFE_PHONEMES = 600  # not far past this, espeak drops the rest of a clause without a sign
PEAK = 0.9 * 32767


class Voice:
    """A Piper voice in an ONNX Runtime session."""

    def __init__(self, model: Path, config: Path, threads: int) -> None:
        self.is_warm = False
        fields = read_json(config)
        if (kind := fields.get("phoneme_type", "espeak")) not in PHONEME_TYPES:
            raise SluiceError(f"{model.stem} needs the {kind} phonemizer. Choose another voice.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # A spinning thread would take a core from the language model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False  # it would keep the longest sentence's memory
        try:
            graph = with_fixed_noise(model.read_bytes())
            session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self._piper = PiperVoice(session, PiperConfig.from_dict(fields))
        except Exception as error:  # protobuf's and ONNX Runtime's errors share no narrower base
            raise SluiceError(f"{model.name} is not a whole Piper voice: {error!r}") from error

    def speak(self, text: str, speed: float = 1.0) -> bytes:
        return b"".join(self.synthesize(ids, speed) for ids in self.passes(text, speed))

    def passes(self, text: str, speed: float) -> list[list[int]]:
        """The phoneme ids of each pass of the model that the text takes."""
        piper, passes = self._piper, []
        for sentence in self._sentences(spoken_text(text, piper.config.espeak_voice).split()):
            for phonemes in _runs(sentence, int(MAX_PHONEMES * min(speed, 1))):
                known = [phoneme for phoneme in phonemes if phoneme in piper.config.phoneme_id_map]
                if any(phoneme.isalpha() for phoneme in known):
                    passes.append(piper.phonemes_to_ids(known))
        return passes

    def synthesize(self, ids: list[int], speed: float) -> bytes:
        pace = SynthesisConfig(length_scale=self._piper.config.length_scale / speed)
        sound = self._piper.phoneme_ids_to_audio(ids, pace)
        self.is_warm = True
        return self._as_pcm(np.asarray(sound).ravel())

    def _sentences(self, words: list[str]) -> list[list[str]]:
        if all(unicodedata.category(mark).startswith("P") for mark in "".join(words)):
            return []  # alone, a mark would be read by its name
        sentences = self._piper.phonemize(" ".join(words))
        if len(words) > 1 and any(len(sentence) > SAFE_PHONEMES for sentence in sentences):
            half = len(words) // 2
            return self._sentences(words[:half]) + self._sentences(words[half:])
        return sentences

    def _as_pcm(self, sound: np.ndarray) -> bytes:
        resampled = soxr.resample(sound, self._piper.config.sample_rate, SAMPLE_RATE)
        gain = PEAK / np.abs(resampled).max(initial=0.01)
        return (resampled * gain).astype("<i2").tobytes()


def _runs(phonemes: list[str], most: int) -> Iterator[list[str]]:
    """Cut between words, where there are any."""
    while len(phonemes) > most:
        cut = next((at for at in range(most, 0, -1) if phonemes[at] == " "), most)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    yield phonemes
