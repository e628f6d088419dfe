"""The stages that follow the language model, and the one place where they are configured."""

import pkgutil
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_text
from sluice.shared.settings import Settings

SAMPLE_RATE = 24_000  # "audio" is mono, in little-endian 16-bit samples
SPEECH = "speech"
PIPER = "sluice.services.stages.speech.model:Speech"
INSTALL_SPEECH = 'Install the speech extra with `pip install ".[speech]"` in Sluice\'s folder'

Reference = Annotated[str, Meta(pattern=r"^[\w.]+:[\w.]+$")]  # module:name


class StageConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of --stages."""

    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,64}\Z")]
    model: Reference  # a StageModel, which only the stage's own process imports
    takes: str  # what its chunks hold: "text" in UTF-8, "audio", or a kind of the user's own
    gives: str
    prewarm: Reference | None = None  # a payload function, which the gateway calls
    options: dict[str, Any] = {}  # the model's keyword arguments


def read_pipeline(settings: Settings) -> list[StageConfig]:
    """The later stages, in order. `--speech-model` alone is short for `[{"name": "speech"}]`."""
    entries = _entries(settings.stages) if settings.stages else []
    if settings.speech_model and not settings.stages:
        entries = [{"name": SPEECH}]
    if settings.speech_model and not any(map(_is_piper, entries)):
        raise SluiceError('With --speech-model, --stages must hold {"name": "speech"}.')
    entries = [_with_piper(entry, settings) if _is_piper(entry) else entry for entry in entries]
    try:
        stages = msgspec.convert(entries, list[StageConfig])
    except msgspec.ValidationError as error:
        raise SluiceError(f"--stages has a bad stage: {error}") from error
    _check_chain(stages)
    return stages


def check_installed(stages: list[StageConfig]) -> None:
    """Raise if a stage needs Piper and it is missing, without importing it."""
    if any(stage.model == PIPER for stage in stages) and not find_spec("piper"):
        raise SluiceError(f"--speech-model needs Piper. {INSTALL_SPEECH}.")


def choose_stage(settings: Settings, name: str | None) -> StageConfig:
    stages = {stage.name: stage for stage in read_pipeline(settings)}
    if not stages:
        raise SluiceError("There is no stage to run. Give --speech-model or --stages.")
    if name is None and len(stages) == 1:
        (name,) = stages
    if name not in stages:
        raise SluiceError(f"--stage must be one of: {', '.join(stages)}.")
    return stages[name]


def resolve(reference: str, stage: StageConfig) -> Any:
    """Import the class or the function that a stage names."""
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise SluiceError(
            f"The stage {stage.name} names {reference}, which cannot be imported: {error}. "
            "Install its module, or put its folder on PYTHONPATH."
        ) from error
    if not callable(found):
        raise SluiceError(f"The stage {stage.name} names {reference}, which cannot be called.")
    return found


def _entries(given: str) -> list[dict[str, Any]]:
    inline = given.lstrip().startswith(("[", "{"))
    text = given if inline else read_text(Path(given).expanduser())
    try:
        return msgspec.json.decode(text, type=list[dict[str, Any]])
    except msgspec.DecodeError as error:
        source = "--stages" if inline else given
        raise SluiceError(f"{source} must hold a JSON list of stages: {error}") from error


def _is_piper(entry: dict[str, Any]) -> bool:
    return entry.get("name") == SPEECH and "model" not in entry


def _with_piper(entry: dict[str, Any], settings: Settings) -> dict[str, Any]:
    if not settings.speech_model:
        raise SluiceError("The speech stage needs --speech-model, such as rhasspy/piper-voices.")
    options = entry.get("options", {})
    if isinstance(options, dict):
        options = {"source": settings.speech_model} | options
    defaults = {
        "model": PIPER,
        "takes": "text",
        "gives": "audio",
        "prewarm": "sluice.shared.protocol.prewarm:voice_payload",
    }
    return defaults | entry | {"options": options}


def _check_chain(stages: list[StageConfig]) -> None:
    if not stages:
        return
    if len({stage.name for stage in stages}) < len(stages):
        raise SluiceError("--stages has two stages with one name.")
    if stages[0].takes != "text" or stages[-1].gives != "audio":
        raise SluiceError("In --stages, the first must take text, and the last must give audio.")
    for before, after in pairwise(stages):
        if before.gives != after.takes:
            raise SluiceError(
                f"In --stages, {before.name} gives {before.gives}, but {after.name}, which "
                f"follows it, takes {after.takes}."
            )
