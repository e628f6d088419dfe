"""What a model's folder means, by transformers' rules: which weights, tokens and templates.

A hub name becomes a folder through the download cache.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub import errors as hub_errors

from sluice.shared.errors import SluiceError
from sluice.shared.model.added_tokens import TokenFiles
from sluice.shared.model.tiktoken import names_kimi_tokenizer, tiktoken_spec

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"  # sentence-transformers' list of what follows the model
RANKS_FILE = "tiktoken.model"
VOCABULARY_FILES = ["tokenizer.json", RANKS_FILE]
TOKEN_FILES = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]
# Besides the weights, nothing else is fetched: no pickle and no code.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    ADAPTER_CONFIG,
    *VOCABULARY_FILES,
    *TOKEN_FILES,
    *PROCESSOR_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    MODULES,
    "*Pooling*/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
IF_MISSING = {
    "config.json": "Sluice serves a whole model in transformers' layout, not a LoRA adapter or "
    "a GGUF file.",
    "tokenizer.json": "Of other kinds of tokenizer, Sluice reads only Kimi's. Save one with "
    "transformers' AutoTokenizer, or name the base model with --tokenizer.",
}


def find_folder(
    name: str, revision: str | None = None, *, weights: bool = False, files: Sequence[str] = ()
) -> Path:
    """Return the folder of a model, downloading what is missing, or `files`, with progress."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise SluiceError(f"{name} is a file. Give the model's folder, or its name on the hub.")
    if path.is_absolute() or name.startswith("."):
        raise SluiceError(f"The model folder {name} does not exist.")
    if re.fullmatch(r".*ERNIE-4\.5-.*-Paddle", name, re.IGNORECASE):
        raise _paddle_layout(name)
    if not weights:
        return _download(name, revision, list(files) or SMALL_FILES)
    # An index may be left from an older save, so shards come only once they are known to count.
    asked = [*SMALL_FILES, SINGLE_FILE, INDEX]
    folder = _download(name, revision, asked)
    while missing := [file for file in missing_weight_files(folder) if file not in asked]:
        asked += missing
        folder = _download(name, folder.name, asked)  # a snapshot is named by its commit
    return folder


def hub_name_or_folder(model: str) -> str:
    """Return the hub name of a folder in the download cache, and any other name as it is."""
    cached = re.search(r"/models--([^/]+)/snapshots/\w+$", model)
    return cached[1].replace("--", "/") if cached else model


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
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


def weights_entry(folder: Path) -> str:
    """Return the name of the file that holds the weights, or of the index of their shards."""
    named = read_json(folder / "config.json", optional=True).get("transformers_weights")
    if named is None:
        use_index = (folder / INDEX).exists() and not (folder / SINGLE_FILE).exists()
        return INDEX if use_index else SINGLE_FILE
    if not str(named).endswith((".safetensors", ".safetensors.index.json")):
        raise SluiceError(
            f"{folder / 'config.json'} has the transformers_weights {named!r}. "
            "Sluice reads only safetensors."
        )
    return _inside(folder / "config.json", named)


def read_weight_map(index: Path) -> dict[str, str]:
    """Return the file of each tensor, from a safetensors index."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise SluiceError(f"{index} has no weight_map from tensors to files.")
    refuse_paddle_layout(index.parent, weight_map)
    for file in set(weight_map.values()):
        _inside(index, file)
    return weight_map


def missing_weight_files(folder: Path) -> list[str]:
    entry = weights_entry(folder)
    is_index = entry.endswith(".json") and (folder / entry).exists()
    files = set(read_weight_map(folder / entry).values()) if is_index else {entry}
    return sorted(file for file in files if not (folder / file).exists())


def _inside(source: Path, file: str) -> str:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise SluiceError(f"{source} names {file}, which is outside the model's folder.")
    return file


def refuse_adapter(folder: Path) -> None:
    """Refuse a folder with a PEFT adapter, which transformers would apply to the weights."""
    if (folder / ADAPTER_CONFIG).exists():
        raise SluiceError(
            f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}), which Sluice does not apply. "
            "Merge it with PEFT's merge_and_unload() and save that to a new folder. If the weights "
            f"beside it are the ones to serve, remove {ADAPTER_CONFIG}."
        )


def refuse_paddle_layout(folder: Path | str, tensors: Iterable[str]) -> None:
    """Refuse ERNIE as PaddlePaddle saves it, with fused and transposed weights."""
    if any(name.startswith("ernie.") for name in tensors):
        raise _paddle_layout(str(folder))


def _paddle_layout(name: str) -> SluiceError:
    models = re.findall(r"ERNIE-4\.5-[\d.]+B(?:-A\d+B)?(?:-Base)?", name, re.IGNORECASE)
    variant = f", baidu/{models[-1]}-PT" if models else ""
    return SluiceError(
        f"{name} has ERNIE's weights in PaddlePaddle's layout. Sluice reads transformers' layout "
        f"on every runtime, so serve the -PT variant{variant}."
    )


def generation_config_path(folder: Path) -> Path:
    """Return the file with the generation settings. Older models keep them in config.json."""
    own = folder / "generation_config.json"
    return own if own.exists() else folder / "config.json"


def read_eos_ids(folder: Path) -> set[int]:
    """Return the EOS ids in the model's configs. Its tokenizer's `eos_token` ends a reply too."""
    for file in ("generation_config.json", "config.json"):
        config = read_json(folder / file, optional=True)
        value, text = config.get("eos_token_id"), config.get("text_config")
        if value is None and isinstance(text, dict):
            value = text.get("eos_token_id")
        if value is not None:
            try:
                return msgspec.convert(value if isinstance(value, list) else [value], set[int])
            except msgspec.ValidationError as error:
                raise SluiceError(f"{folder / file} has a bad eos_token_id: {error}") from error
    return set()


def read_tokenizer(folder: Path) -> dict[str, Any]:
    """Return tokenizer.json's content, with the tokens that only the files beside it add."""
    # Some files keep these two from training, where they would cut or pad a prompt unseen.
    spec = _read_vocabulary(folder) | {"truncation": None, "padding": None}
    if not isinstance(model := spec.get("model"), dict) or "vocab" not in model:
        raise SluiceError(f"{folder / 'tokenizer.json'} is not a valid tokenizer: it has no vocab.")
    try:
        return spec | {"added_tokens": _token_files(folder).merged_with(spec)}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SluiceError(f"The tokenizer in {folder} has bad added tokens: {error!r}") from error


def _read_vocabulary(folder: Path) -> dict[str, Any]:
    if (path := folder / "tokenizer.json").exists():
        return read_json(path)
    config = read_json(folder / "tokenizer_config.json", optional=True)
    if not names_kimi_tokenizer(config):
        return read_json(path)  # which says what is missing
    try:
        return tiktoken_spec(read_text(folder / RANKS_FILE), config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SluiceError(f"{folder / RANKS_FILE} makes no valid tokenizer: {error!r}") from error


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Return `bos_token`, `eos_token` and the like, which chat templates use by those names."""
    return {name: token["content"] for name, token in _token_files(folder).named_tokens().items()}


def _token_files(folder: Path) -> TokenFiles:
    return TokenFiles(*(read_json(folder / file, optional=True) for file in TOKEN_FILES))


def read_chat_templates(folder: Path) -> dict[str, str]:
    """Return the chat templates by name. The usual one is `default`.

    Jinja files replace all that tokenizer_config.json has. transformers reads chat_template.json
    only for a processor, so that comes last.
    """
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths.setdefault("default", default)
    templates = {name: read_text(path) for name, path in paths.items()}
    for file in ("tokenizer_config.json", "chat_template.json"):
        if "default" not in templates:
            templates = _templates_in(folder / file) | templates
    return templates


def _templates_in(path: Path) -> dict[str, str]:
    found = read_json(path, optional=True).get("chat_template") or {}
    try:
        if isinstance(found, list):
            found = {named["name"]: named["template"] for named in found}
        return msgspec.convert(
            {"default": found} if isinstance(found, str) else found, dict[str, str]
        )
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise SluiceError(f"{path} has a bad chat_template: {error!r}") from error
