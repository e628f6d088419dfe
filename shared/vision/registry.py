"""The families whose images are served, and reading a folder's tower under the settings."""

from pathlib import Path

import msgspec

from sluice.shared.errors import SluiceError
from sluice.shared.model.config import read_served_config, with_defaults
from sluice.shared.model.fields import RawConfig, without_nulls
from sluice.shared.model.folder import PROCESSOR_FILES, read_json
from sluice.shared.model.overrides import read_config_json
from sluice.shared.model.quantization import UnsupportedError
from sluice.shared.settings import Settings
from sluice.shared.vision import gemma4, qwen, smolvlm
from sluice.shared.vision.config import VisionConfig

# By `model_type`. Each takes config.json, its text model's keys and its image processor's config.
READERS = {
    "idefics3": smolvlm.read_smolvlm,
    "smolvlm": smolvlm.read_smolvlm,
    "qwen3_vl": qwen.read_qwen3_vl,
    "qwen3_vl_moe": qwen.read_qwen3_vl,
    "qwen3_5": qwen.read_qwen3_5,
    "qwen3_5_moe": qwen.read_qwen3_5,
    "gemma4": gemma4.read_gemma4,
    "gemma4_unified": gemma4.read_gemma4_unified,
}


class TextOnlyError(Exception):
    """Says why a model is served without images."""


def find_vision(folder: Path, settings: Settings) -> VisionConfig | None:
    """Return the tower that is served, if any."""
    try:
        return read_vision(folder, settings)
    except TextOnlyError:
        return None


def read_vision(folder: Path, settings: Settings) -> VisionConfig:
    """Read the tower to serve. Raise TextOnlyError if there is none."""
    config = without_nulls(read_json(folder / "config.json"))
    kind, asked = str(config.get("model_type")), settings.mm_processor_kwargs
    if not isinstance(config.get("vision_config"), dict):
        raise TextOnlyError("This model reads only text.")
    if settings.language_model_only:
        raise TextOnlyError("The server runs with --language-model-only.")
    if not settings.most_images:
        raise TextOnlyError("The server's --limit-mm-per-prompt allows no image.")
    if (served := read_served_config(folder, settings)).pooling:
        raise TextOnlyError("Sluice embeds and scores only text.")
    if kind not in READERS:
        raise TextOnlyError(f"Sluice serves only the text of {kind} models.")
    if not (processor := _processor_config(folder)):
        raise TextOnlyError(f"The model's folder has no {PROCESSOR_FILES[1]}.")
    config["vision_config"] = without_nulls(config["vision_config"])
    text = with_defaults(read_config_json(folder, settings.hf_overrides), served.family)
    try:
        vision = READERS[kind](config, text, _overridden(processor, asked))
    except UnsupportedError as error:
        raise TextOnlyError(f"This model's images need {error}, which Sluice lacks.") from error
    except (msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
        problem = f"there is no {error}" if isinstance(error, KeyError) else error
        raise SluiceError(
            f"Cannot serve the images of {folder}{' with --mm-processor-kwargs' * bool(asked)}: "
            f"{problem}. --language-model-only serves its text."
        ) from error
    if unknown := asked.keys() - vision.processor_keys:
        raise SluiceError(
            f"--mm-processor-kwargs sets {min(unknown)}. For {kind}, Sluice reads "
            f"{', '.join(vision.processor_keys)}."
        )
    return vision


def _processor_config(folder: Path) -> RawConfig:
    """Read the image processor's config, from the file that transformers prefers."""
    joint, own = (read_json(folder / name, optional=True) for name in PROCESSOR_FILES)
    nested = joint.get("image_processor")
    return without_nulls(nested if isinstance(nested, dict) else own)


def _overridden(processor: RawConfig, asked: RawConfig) -> RawConfig:
    if isinstance(size := asked.get("size"), dict):  # or the file's older keys would beat it
        older = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        asked = {older[key]: size[key] for key in older if key in size} | asked
        asked["size"] = dict(processor.get("size", {})) | size
    return processor | asked
