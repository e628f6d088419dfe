"""Refuses a weight update whose config or tokenizer means another model than the one served."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from sluice.shared.errors import SluiceError
from sluice.shared.model.added_tokens import vocabulary_ids
from sluice.shared.model.config import ModelConfig, read_model_config
from sluice.shared.model.folder import (
    TOKEN_FILES,
    VOCABULARY_FILES,
    read_chat_templates,
    read_eos_ids,
    read_tokenizer,
    refuse_adapter,
)
from sluice.shared.model.overrides import Overrides

log = logging.getLogger(__name__)

FREE_KEYS = {"dtype", "tie_word_embeddings"}  # they say only how the weights are stored
FREE_KEYS |= {"pooling"}  # stays as it was at the start
ONLY_WEIGHTS = "An update can change the weights alone."


def require_same_config(folder: Path, served: ModelConfig, overrides: Overrides) -> None:
    if not (folder / "config.json").exists():  # the tensors' names and shapes are all there is
        return refuse_adapter(folder)
    theirs, ours = map(msgspec.to_builtins, (read_model_config(folder, overrides), served))
    for key, their_value, our_value in _differences("", theirs, ours):
        if key not in FREE_KEYS:
            raise SluiceError(
                f"The config in {folder} has {key} {their_value}, and the served model has "
                f"{our_value}. {ONLY_WEIGHTS}"
            )


def _differences(key: str, theirs: Any, ours: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the innermost fields in which two configs differ, each with its two values."""
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        for name in ours:
            yield from _differences(name, theirs[name], ours[name])
    elif key == "layers":
        yield from _differences("num_hidden_layers", len(theirs), len(ours))
        for their_layer, our_layer in zip(theirs, ours, strict=False):
            yield from _differences("", their_layer, our_layer)
    elif theirs != ours:
        yield key, theirs, ours


class ServedTokenizer:
    """Checks an update's tokenizer against the files that the server started with.

    They are kept in memory, since a trainer may save over them. Parsing a tokenizer holds up the
    steps, so that is done only when an update's files are other bytes.
    """

    def __init__(self, folder: Path) -> None:
        self._files = _tokenizer_files(folder)
        self._templates, self._eos_ids = read_chat_templates(folder), read_eos_ids(folder)

    def check(self, folder: Path) -> None:
        """Refuse a folder with other tokens, and warn of other chat templates or EOS ids."""
        files = _tokenizer_files(folder)
        both = files.keys() & self._files.keys()
        if both.intersection(VOCABULARY_FILES) and files != self._files:
            self._require_same_tokens(folder)
            self._files = files
        kept = {
            "other chat templates": read_chat_templates(folder) not in ({}, self._templates),
            "other EOS ids": read_eos_ids(folder) not in (set(), self._eos_ids),
        }
        if differing := " and ".join(what for what, differs in kept.items() if differs):
            log.warning("%s has %s. An update keeps those of the served model.", folder, differing)

    def _require_same_tokens(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as served:
            for name, content in self._files.items():
                Path(served, name).write_bytes(content)
            ours = _tokens_by_id(Path(served))
        theirs = _tokens_by_id(folder)
        if differing := [token for token in theirs if theirs[token] != ours.get(token)]:
            token = min(differing)
            raise SluiceError(
                f"The tokenizer in {folder} has {theirs[token]!r} for id {token}, and the served "
                f"one has {repr(ours[token]) if token in ours else 'no such id'}. {ONLY_WEIGHTS} "
                "Start the server on this checkpoint, or with --tokenizer."
            )


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    paths = (folder / name for name in (*VOCABULARY_FILES, *TOKEN_FILES))
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def _tokens_by_id(folder: Path) -> dict[int, str]:
    spec = read_tokenizer(folder)
    added = {token["id"]: token["content"] for token in spec["added_tokens"]}
    return {token: piece for piece, token in vocabulary_ids(spec).items()} | added
