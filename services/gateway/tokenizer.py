"""Text to token ids, over either API of the tokenizers library."""

from pathlib import Path

import msgspec
import tokenizers

from sluice.services.gateway.vocabulary import Vocabulary
from sluice.shared.errors import SluiceError
from sluice.shared.model_folder import read_special_tokens, read_tokenizer


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        path = folder / "tokenizer.json"
        spec = read_tokenizer(folder)
        try:
            backend = tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())
            # From tokenizers 1.0 on, only a compiled tokenizer encodes.
            self._backend = backend.compile() if hasattr(backend, "compile") else backend
        except Exception as error:  # before 1.0 the library raises plain Exceptions
            raise SluiceError(f"{path} is not a valid tokenizer: {error}") from error
        for token in spec["added_tokens"]:  # the library numbers these itself, with no gaps
            token["id"] = self._backend.token_to_id(token["content"]) or token["id"]
        self.vocabulary = Vocabulary(spec, vocab_size)
        self.special_tokens = read_special_tokens(folder)
        self.eos_id = self._special_id("eos_token")
        self._bos_id = self._special_id("bos_token")
        self._adds_bos = self._encode("", add_special_tokens=True)[:1] == [self._bos_id]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Releases the GIL, so a thread can take a long text while the event loop runs."""
        tokens = self._encode(text, add_special_tokens=add_special_tokens)
        if add_special_tokens and self._adds_bos and tokens[:2] == [self._bos_id] * 2:
            del tokens[0]  # the text brought its own BOS
        return tokens

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # A batch of one, because before 1.0 `encode` holds the GIL.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def _special_id(self, name: str) -> int | None:
        token = self.special_tokens.get(name)
        return None if token is None else self._backend.token_to_id(token)
