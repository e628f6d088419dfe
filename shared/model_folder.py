"""Finding a model's files: a folder as it is, or a hub name through the download cache."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub import errors as hub_errors

from sluice.shared.errors import SluiceError

# Nothing else is fetched: no pickle and no code.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
IF_MISSING = {
    "config.json": "Sluice serves a whole model in transformers' layout, not a LoRA adapter or "
    "a GGUF file.",
    "tokenizer.json": "Sluice reads no other kind of tokenizer. Save one with transformers' "
    "AutoTokenizer, or name the base model with --tokenizer.",
}


def find_folder(name: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """Return the folder of a model, downloading what is missing, with progress."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise SluiceError(f"{name} is a file. Give the model's folder, or its name on the hub.")
    if path.is_absolute() or name.startswith("."):
        raise SluiceError(f"The model folder {name} does not exist.")
    patterns = SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES
    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
    except hub_errors.GatedRepoError as error:
        raise SluiceError(
            f"{name} is gated. Accept its terms on huggingface.co, and set HF_TOKEN."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise SluiceError(f"{name} has no revision {revision}.") from error
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        problem = f"{name} is not a folder, and could not be downloaded"
        raise download_error(problem, "and set HF_TOKEN if the model is private", error) from error
    return Path(folder)


def download_error(problem: str, advice: str, error: Exception) -> SluiceError:
    cause = str(error).strip().partition("\n")[0]
    return SluiceError(
        f"{problem} from huggingface.co. Check the name and the network, {advice}. ({cause})"
    )


def read_text(path: Path) -> str:
    """Read a text file however it was saved: UTF-8 or UTF-16, with a BOM or CRLF."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except FileNotFoundError as error:
        advice = IF_MISSING.get(path.name, "")
        raise SluiceError(f"{path.parent} has no {path.name}. {advice}".strip()) from error
    except (OSError, UnicodeDecodeError) as error:
        raise SluiceError(f"Cannot read {path}: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a JSON object. An optional file that is missing reads as an empty one."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SluiceError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise SluiceError(f"{path} must hold a JSON object.")
    return value


def read_eos_ids(folder: Path) -> set[int]:
    """The model's own. Its tokenizer's `eos_token` ends a reply too."""
    for file in ("generation_config.json", "config.json"):
        value = read_json(folder / file, optional=True).get("eos_token_id")
        if value is not None:
            try:
                return msgspec.convert(value if isinstance(value, list) else [value], set[int])
            except msgspec.ValidationError as error:
                raise SluiceError(f"{folder / file} has a bad eos_token_id: {error}") from error
    return set()


def read_tokenizer(folder: Path) -> dict[str, Any]:
    """The content of tokenizer.json, with the tokens that only tokenizer_config.json adds."""
    # Some files keep these two from training, where they would cut or pad a prompt unseen.
    spec = read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}
    config = read_json(folder / "tokenizer_config.json", optional=True)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    try:
        added = {token["id"]: token for token in spec.get("added_tokens") or []}
        known = {token["content"] for token in added.values()}
        for key, token in (config.get("added_tokens_decoder") or {}).items():
            if token["content"] not in known:
                added.setdefault(int(key), flags | token | {"id": int(key)})
        return spec | {"added_tokens": [added[key] for key in sorted(added)]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SluiceError(f"The tokenizer in {folder} has bad added tokens: {error!r}") from error


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Return `bos_token`, `eos_token` and the like, which chat templates use by those names."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in read_json(folder / file, optional=True).items():
            content: Any = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                tokens[name] = content
    return tokens
