"""The speech model with real Piper voices, and no server."""

import json
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest

from sluice.services.stages.model import StageRequest
from sluice.services.stages.service import build_model
from sluice.services.stages.speech.catalog import Catalog
from sluice.services.stages.speech.model import Speech
from sluice.services.stages.speech.voice import MAX_PHONEMES, Voice
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import SAMPLE_RATE, read_pipeline
from sluice.shared.settings import Settings
from tests.support import PIPER_VOICES, VOICE


@pytest.fixture(scope="module")
def files():
    return Catalog(PIPER_VOICES).fetch(VOICE)


@pytest.fixture(scope="module")
def voice(files):
    return Voice(*files, threads=1)


@pytest.fixture
def folder(files, tmp_path):
    """One voice under three names."""
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.onnx").symlink_to(files[0])
        shutil.copy(files[1], tmp_path / name / f"{name}.onnx.json")
    return tmp_path


def say(model, name, text="Hello there.", request="r"):
    return model.forward(StageRequest(request, {"voice": name, "speed": 1.0}), text.encode())


def prewarm(model, name):
    model.on_added({"hinted": {"voice": name}})
    while model.prefetch("hinted"):
        pass
    model.release("hinted")


def test_rule_6_prewarm_loads_and_warms_the_voice_and_changes_no_sample(folder):
    warm, cold = Speech(str(folder)), Speech(str(folder))
    prewarm(warm, "a")
    loaded = warm.loaded["a"]
    assert loaded.is_warm
    assert say(warm, "a") == say(cold, "a") != b""
    assert warm.loaded["a"] is loaded


def test_the_cache_is_bounded_and_a_hint_spares_a_voice_that_speaks(folder):
    model = Speech(str(folder), max_voices=1)
    say(model, "a")
    prewarm(model, "b")
    assert list(model.loaded) == ["a"]
    model.release("r")
    prewarm(model, "b")
    assert list(model.loaded) == ["b"]


def test_the_sound_is_resampled_to_24_khz_and_follows_the_speed(voice):
    text = "The quick brown fox jumps over the lazy dog."
    samples = np.frombuffer(voice.speak(text), "<i2")
    own = sum(len(part.audio_float_array) for part in voice._piper.synthesize(text))
    assert len(samples) / SAMPLE_RATE == pytest.approx(own / 22_050, rel=0.001)
    assert samples.std() > 1000
    assert len(voice.speak(text, speed=2)) < 0.75 * samples.nbytes


@pytest.mark.parametrize(
    "text", ["**Hi** you", "# Hi `you`", "- Hi *you*", "Hi\0you", "\x01Hi you", "[[Hi you]]"]
)
def test_markup_and_control_characters_are_not_read(voice, text):
    assert voice.speak(text) == voice.speak("Hi you")


def test_text_with_nothing_to_say_makes_no_sound(voice):
    assert voice.speak("... !") == b""


def test_a_long_run_of_numbers_is_spoken_whole_in_bounded_passes(voice, monkeypatch):
    passes = []
    monkeypatch.setattr(
        voice._piper, "phoneme_ids_to_audio", lambda ids, _: passes.append(len(ids)) or np.ones(9)
    )
    voice.speak("777777")
    one = passes.pop()
    voice.speak("777777 " * 50)
    assert sum(passes) == pytest.approx(50 * one, rel=0.05)
    assert max(passes) <= 2 * MAX_PHONEMES + 3


def test_only_the_voice_that_is_asked_for_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def downloaded():
        return {path.name for path in tmp_path.glob("*/snapshots/**/*") if path.is_file()}

    catalog = Catalog(PIPER_VOICES)
    assert VOICE in catalog.names and len(catalog.names) > 1
    assert downloaded() == {"voices.json"}
    catalog.fetch(VOICE)
    assert downloaded() == {"voices.json", f"{VOICE}.onnx", f"{VOICE}.onnx.json"}


def test_a_broken_voice_is_named_and_the_others_go_on(folder, files):
    (folder / "a/a.onnx").unlink()
    (folder / "a/a.onnx").write_bytes(files[0].read_bytes()[:1000])
    config = json.loads(files[1].read_text())
    (folder / "b/b.onnx.json").write_text(json.dumps(config | {"phoneme_type": "pinyin"}))
    (folder / "c/c.onnx.json").write_text(files[1].read_text(), "utf-16", newline="\r\n")
    model = Speech(str(folder))
    with pytest.raises(SluiceError, match=r"a\.onnx is not a whole Piper voice"):
        say(model, "a")
    with pytest.raises(SluiceError, match="b needs the pinyin phonemizer"):
        say(model, "b")
    assert say(model, "c")


def test_a_source_with_no_voice_is_refused(tmp_path):
    with pytest.raises(SluiceError, match="has no voice"):
        Speech(str(tmp_path))
    with pytest.raises(SluiceError, match="must be a folder or a hub name"):
        Speech(str(tmp_path / "absent"))


def test_without_the_extra_the_stage_gives_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for module in ("model", "voice"):
        monkeypatch.delitem(sys.modules, f"sluice.services.stages.speech.{module}")
    monkeypatch.delattr("sluice.services.stages.speech.model")
    (stage,) = read_pipeline(Settings(model="m", speech_model=PIPER_VOICES))
    with pytest.raises(SluiceError, match=r"needs onnxruntime.*\[speech\]"):
        build_model(stage)


def test_no_more_voices_are_downloaded_than_the_limit(monkeypatch):
    catalog, on_disk = Catalog(PIPER_VOICES), {}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, file: on_disk.get(file))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file: on_disk.setdefault(file, file)
    )
    with pytest.raises(SluiceError, match="max_downloads"):
        for name in catalog.names:
            catalog.fetch(name)
    assert len(on_disk) == 2 * 32
    assert catalog.fetch(catalog.names[0])[0].stem == catalog.names[0]
