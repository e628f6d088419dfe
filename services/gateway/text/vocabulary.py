"""The bytes of every token, read from tokenizer.json.

With this table, detokenizing is a look-up and UTF-8 decoding. It needs no context, so a token that
starts with a space keeps it wherever it stands.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from msgspec.json import encode

from sluice.shared.errors import SluiceError

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """The bytes and the piece of each of the model's token ids. Unknown ids have no bytes."""

    def __init__(self, spec: dict[str, Any], size: int) -> None:
        """`spec` is the content of tokenizer.json."""
        spell = _speller(spec.get("decoder"))
        vocab = spec["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram lists (piece, score) in the order of the ids
            vocab = {piece: token for token, (piece, _) in enumerate(vocab)}
        self.token_bytes = [b""] * size
        self.pieces = [""] * size  # as tokenizer.json spells them
        for piece, token in vocab.items():
            if token < size:
                self.token_bytes[token], self.pieces[token] = spell(piece), piece

        self.bytes_without_special = self.token_bytes.copy()
        for added in spec.get("added_tokens") or []:
            token, content, special = added["id"], added["content"], added.get("special")
            if token < size:
                self.pieces[token] = content
                literal = special or spell is _spell_byte_level
                self.token_bytes[token] = content.encode() if literal else spell(content)
                self.bytes_without_special[token] = b"" if special else self.token_bytes[token]
        self._adds_a_space = _adds_a_space(spec.get("decoder"))
        self.entries = LogprobEntries(self.token_bytes, self.label)
        self.entries_by_id = LogprobEntries(self.token_bytes, label_by_id)
        self.entries_with_id = LogprobEntries(self.token_bytes, label_by_id, with_id=True)

    def bytes_showing(self, markers: Collection[str]) -> list[bytes]:
        """Hide special tokens, except those among the markers that a parser must see."""
        shown = zip(self.pieces, self.token_bytes, self.bytes_without_special, strict=True)
        return [data if piece in markers else hidden for piece, data, hidden in shown]

    def decode(self, tokens: list[int]) -> str:
        """Decode a whole text, without the space that the tokenizer puts before one."""
        data = bytearray()  # `join` would hold 80 bytes for each token
        for token in tokens:
            data += self.token_bytes[token]
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self._adds_a_space else text

    def label(self, token: int) -> str:
        """A token's name in logprobs. Parts of characters are spelled out, so that they differ."""
        data = self.token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class LogprobEntries:
    """Each token's entry in chat's logprobs, as JSON with a %b in place of the logprob.

    An entry is made when it is first needed. All of them take about 100 bytes a token.
    """

    def __init__(
        self, token_bytes: list[bytes], label: Callable[[int], str], *, with_id: bool = False
    ) -> None:
        self._with_id = with_id
        self.made = [b""] * len(token_bytes)
        self._token_bytes = token_bytes
        self._label = label

    def make(self, token: int) -> bytes:
        label = encode(self._label(token)).replace(b"%", b"%%")
        if self._with_id:
            label += b',"token_id":%d' % token
        data = encode(list(self._token_bytes[token]))
        entry = self.made[token] = b'{"token":%b,"logprob":%%b,"bytes":%b}' % (label, data)
        return entry


def label_by_id(token: int) -> str:
    return f"token_id:{token}"


def _speller(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    """Return the function from a piece of the vocabulary to its bytes."""
    if decoder is None:  # the tokenizers library then puts a space between tokens
        return lambda piece: b" " + piece.encode()
    replacements: list[tuple[str, str]] = []
    byte_fallback = False
    for step in _steps(decoder):
        match step:
            case {"type": "ByteLevel"}:
                return _spell_byte_level
            case {"type": "Metaspace"}:
                replacements.append((step.get("replacement", "▁"), " "))
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                replacements.append((old, new))
            case {"type": "ByteFallback"}:
                byte_fallback = True
            case {"type": "Fuse" | "Strip"}:
                pass  # Strip drops a text's first space, but an output continues its prompt
            case _:
                raise SluiceError(
                    f"tokenizer.json has a {step.get('type')} decoder that Sluice cannot apply. "
                    "Byte-level and SentencePiece tokenizers work."
                )

    def spell(piece: str) -> bytes:
        if byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            piece = piece.replace(old, new)
        return piece.encode()

    return spell


def _adds_a_space(decoder: dict[str, Any] | None) -> bool:
    return decoder is None or any(
        step.get("start") if step["type"] == "Strip" else step.get("prepend_scheme") != "never"
        for step in _steps(decoder)
        if step["type"] in ("Strip", "Metaspace")
    )


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder.get("type") == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    return [decoder]


# A byte-level vocabulary writes a printable byte as its Latin-1 character, and the others, in
# order, as the characters from U+0100 on.
UNPRINTABLE_BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def _spell_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(UNPRINTABLE_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # not in that alphabet, so it stands for itself
        return piece.encode()
