"""Text to token ids, over either API of the tokenizers library."""

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from sluice.services.gateway.text.control_tokens import (
    AliasedText,
    Aliases,
    may_be_control,
    random_digits,
)
from sluice.services.gateway.text.vocabulary import Vocabulary
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_special_tokens, read_tokenizer

# Normalizers that can make a control token's spelling out of other characters.
FOLDING = re.compile(rb'"type":"(NFK[CD]|Lowercase|Precompiled|BertNormalizer|Nmt|StripAccents)"')
SPACE = r"[^\S\x1c-\x1f]"  # Python counts those four as spaces, and the library does not
WORD = re.compile(rf"{SPACE}++|[\S\x1c-\x1f]*+")
# Merging one word's pieces takes about 70 bytes of memory for each of its bytes.
MAX_WORD_BYTES = 2**21

EncodeBatch = Callable[..., list[Any]]


class Tokenizer:
    """The model's tokenizer.json, which can also read typed control tokens as plain text."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        path = folder / "tokenizer.json"
        spec = read_tokenizer(folder)
        self.folder = folder
        self.special_tokens = read_special_tokens(folder)
        added = spec["added_tokens"]
        self.flagged_special = {t["content"] for t in added if t.get("special")}
        aliased = [t for t in added if t["content"] and may_be_control(t)]
        self.aliases = Aliases([token["content"] for token in aliased])
        self.folds_characters = bool(FOLDING.search(msgspec.json.encode(spec.get("normalizer"))))
        self._splits_words = b'"ByteLevel"' in msgspec.json.encode(spec.get("pre_tokenizer"))
        try:
            self._backend, self._encode_aliased = _load(spec, aliased, self.aliases)
        except Exception as error:  # before 1.0 the library raises plain Exceptions
            raise SluiceError(f"{path} is not a valid tokenizer: {error}") from error
        self.vocabulary = Vocabulary(spec, vocab_size)
        self.eos_id = self._special_id("eos_token")
        self._bos_id = self._special_id("bos_token")
        added_ids = self._encode("", add_special_tokens=True)
        self._adds_bos = added_ids[:1] == [self._bos_id]
        self._added_after = int(added_ids[self._adds_bos :][-1:] == [self.eos_id])
        self._added_before = len(added_ids) - self._added_after

        # A vocabulary may hold a control token as a piece too, which its text would then become.
        id_of, unknown = self._backend.token_to_id, _unknown_token(spec["model"])
        self._meant = {id_of(t): self._spelled(t, unknown) for t in self.aliases.of if t != unknown}
        self._meant |= {id_of(alias): [id_of(token)] for token, alias in self.aliases.of.items()}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize a text. This releases the GIL, so the event loop runs meanwhile."""
        if isinstance(text, AliasedText) and self.aliases.of:
            tokens = self._encode_with_aliases(text, add_special_tokens=add_special_tokens)
        else:
            tokens = self._encode(text, add_special_tokens=add_special_tokens)
        if add_special_tokens and self._adds_bos and tokens[:2] == [self._bos_id] * 2:
            del tokens[0]  # the text brought its own BOS
        return tokens

    def without_added(self, tokens: list[int]) -> list[int]:
        """A text's tokens, without those that add_special_tokens put around them."""
        return tokens[self._added_before : len(tokens) - self._added_after]

    def truncated(self, tokens: list[int], kept: slice) -> list[int]:
        """Cut a text's tokens to the slice's length. Those that add_special_tokens added stay."""
        cut, own = tokens[kept], self.without_added(tokens)
        if (room := len(cut) - self._added_before - self._added_after) < 0:
            return cut
        own = own[len(own) - room :] if kept.start else own[:room]
        return tokens[: self._added_before] + own + tokens[len(tokens) - self._added_after :]

    def has_overlong_word(self, text: str) -> bool:
        """True if the library could take over MAX_WORD_BYTES of the text as a single word.

        A word is a run of spaces or of other characters. SentencePiece may not split text at all.
        """
        step = MAX_WORD_BYTES // 4  # a word that is too long has more characters than this
        if len(text) <= step:
            return False
        if not self._splits_words:
            return len(text.encode()) > MAX_WORD_BYTES
        for at in range(step, len(text), step):
            halves = text[at : at + MAX_WORD_BYTES + 1], text[at::-1][: MAX_WORD_BYTES + 1]
            ahead, behind = (found[0] if (found := WORD.match(half)) else "" for half in halves)
            if len(ahead.encode()) + len(behind[1:].encode()) > MAX_WORD_BYTES:
                return True
        return False

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # A batch of one, because before 1.0 `encode` holds the GIL.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def _encode_with_aliases(self, text: str, *, add_special_tokens: bool) -> list[int]:
        found = self._encode_aliased([text], add_special_tokens=False)[0].ids
        tokens = [each for token in found for each in self._meant.get(token, (token,))]
        alias = next(iter(self.aliases.of.values()))
        around = self._encode(alias, add_special_tokens=add_special_tokens)
        at = around.index(self._backend.token_to_id(alias))
        return around[:at] + tokens + around[at + 1 :]

    def _spelled(self, token: str, unknown: str | None) -> list[int]:
        """The ids that spell a token a character or byte at a time, or else the unknown token."""
        id_of = self._backend.token_to_id
        ids: list[Any] = []
        for character in token:
            as_bytes = [f"<0x{byte:02X}>" for byte in character.encode()]
            ids += map(id_of, as_bytes if id_of(character) is None else [character])
        return [id_of(unknown or token)] if None in ids else ids

    def _special_id(self, name: str) -> int | None:
        token = self.special_tokens.get(name)
        return None if token is None else self._backend.token_to_id(token)


def _load(
    spec: dict[str, Any], aliased: list[dict[str, Any]], aliases: Aliases
) -> tuple[Any, EncodeBatch]:
    """Return the library's tokenizer, and an encoder that reads aliased tokens' names as text."""
    added = [t | {"special": t["content"] in aliases.of} for t in spec["added_tokens"]]
    flagged = msgspec.json.encode(spec | {"added_tokens": added})
    backend = tokenizers.Tokenizer.from_str(flagged.decode())
    if isinstance(vocab := spec["model"]["vocab"], dict):
        # New ids start at the number of pieces. If the ids have gaps, some of those are taken.
        gaps = max(vocab.values(), default=0) + 1 - len(vocab)
        backend.add_tokens([f"<{random_digits()}>" for _ in range(gaps)])
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                aliases.of[token["content"]],
                lstrip=token.get("lstrip", False),
                rstrip=token.get("rstrip", False),
                normalized=False,
            )
            for token in aliased
        ]
    )
    if hasattr(backend, "compile"):  # from tokenizers 1.0 on, only a compiled tokenizer encodes
        compiled = backend.compile()
        return compiled, partial(compiled.encode_batch, encode_special_tokens=True)
    second = copy.copy(backend)  # before, the option belongs to the tokenizer, which threads share
    second.encode_special_tokens = True
    return backend, second.encode_batch


def _unknown_token(model: dict[str, Any]) -> str | None:
    if model.get("unk_id") is not None:  # Unigram's
        return model["vocab"][model["unk_id"]][0]
    return model.get("unk_token")
