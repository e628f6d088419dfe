"""Merges the added and special tokens of a tokenizer's files, as transformers does.

A tokenizer_config.json with `added_tokens_decoder` is complete. Without that key, the older
special_tokens_map.json and added_tokens.json count too.
"""

from dataclasses import dataclass
from typing import Any

JsonDict = dict[str, Any]

# In the order in which transformers gives ids to those that the vocabulary lacks.
STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]


@dataclass(frozen=True)
class TokenFiles:
    """The contents of the three files beside tokenizer.json that may add tokens."""

    config: JsonDict  # tokenizer_config.json
    special_map: JsonDict  # special_tokens_map.json
    added: JsonDict  # added_tokens.json

    def named_tokens(self) -> dict[str, JsonDict]:
        """Return the special tokens that have a name, such as `eos_token`."""
        settings = self._settings()
        own = [name for name in settings if name.endswith("_token")]
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            settings, own = settings | extra, own + list(extra)
        return {
            name: _token(settings[name], special=True)
            for name in dict.fromkeys(STANDARD_NAMES + own)
            if _is_token(settings.get(name))
        }

    def merged_with(self, spec: JsonDict) -> list[JsonDict]:
        """Return the `added_tokens` of tokenizer.json's `spec`, with those that these files add."""
        own = sorted(spec.get("added_tokens") or [], key=lambda token: token["id"])
        tokens = {token["content"]: _token(token) for token in own}
        named = list(self.named_tokens().values())
        specials = {token["content"] for token in named}
        for token in self._listed({token["id"] for token in own}, specials):
            tokens[token["content"]] = token
        for token in named + self._unnamed_tokens():
            tokens.setdefault(token["content"], token)
        for content in specials:
            tokens[content]["special"] = True
        return _numbered(list(tokens.values()), vocabulary_ids(spec))

    def _settings(self) -> JsonDict:
        if "added_tokens_decoder" not in self.config:
            return self.config | self.special_map
        # transformers would leave out a name that only the map has, and a template would print "".
        return {k: v for k, v in self.special_map.items() if k in STANDARD_NAMES} | self.config

    def _unnamed_tokens(self, *, of_map: bool = True) -> list[JsonDict]:
        def listed(settings: JsonDict, key: str) -> list[Any]:
            return settings[key] if isinstance(settings.get(key), list) else []

        extra, older = "extra_special_tokens", "additional_special_tokens"
        tokens = listed(self.config, extra) or listed(self.config, older)
        if "added_tokens_decoder" not in self.config:
            tokens = tokens + listed(self.special_map, extra)
            if of_map and not tokens:
                tokens = listed(self.special_map, older)
        return [_token(token, special=True) for token in tokens]

    def _listed(self, taken: set[int], named: set[str]) -> list[JsonDict]:
        """Return the tokens that come with an id, in the order of those ids."""
        if "added_tokens_decoder" in self.config:
            decoder = self.config["added_tokens_decoder"] or {}
            return [_token(decoder[key]) for key in sorted(decoder, key=int)]
        special = named | {token["content"] for token in self._unnamed_tokens(of_map=False)}
        return [
            _token(content, special=content in special)
            for content in sorted(self.added, key=self.added.__getitem__)
            if self.added[content] not in taken
        ]


def vocabulary_ids(spec: JsonDict) -> dict[str, int]:
    """Return the id of each token in a tokenizer.json's model, without its added tokens."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists (piece, score) in the order of the ids
        return {entry[0]: token for token, entry in enumerate(vocab)}
    return vocab


def _is_token(value: Any) -> bool:
    content = value.get("content") if isinstance(value, dict) else value
    return isinstance(content, str) and content != ""


def _token(value: str | JsonDict, *, special: bool = False) -> JsonDict:
    given: JsonDict = {"content": value} if isinstance(value, str) else value
    special = special or given.get("special", False)
    defaults = dict.fromkeys(FLAGS, False) | {"normalized": not special}
    flags = {flag: given.get(flag, defaults[flag]) for flag in FLAGS}
    return {"content": given["content"], **flags, "special": special}


def _numbered(tokens: list[JsonDict], vocabulary: dict[str, int]) -> list[JsonDict]:
    """Number the tokens as the tokenizers library does: with no gaps, whatever the files say."""
    new = [token["content"] for token in tokens if token["content"] not in vocabulary]
    ids = {content: len(vocabulary) + n for n, content in enumerate(new)}
    numbered = [
        {"id": vocabulary.get(token["content"], ids.get(token["content"]))} | token
        for token in tokens
    ]
    return sorted(numbered, key=lambda token: token["id"])
