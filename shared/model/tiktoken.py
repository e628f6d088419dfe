"""Kimi's tokenizer as a tokenizer.json. Its folder has only ranks, and code that we never run."""

import base64
from typing import Any

# The modules whose splitting rule is the one below. A ranks file does not state its own.
MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = [
    r"[\p{Han}]+",
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}",
    f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]
# A byte-level vocabulary spells these bytes as themselves, and the others from U+0100 on.
PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
SPELLING = {byte: 256 + n for n, byte in enumerate(sorted({*range(256)} - PRINTABLE))}
MOST_SPECIAL = 1024  # ids after the ranks. Kimi reserves 256


def names_kimi_tokenizer(tokenizer_config: dict[str, Any]) -> bool:
    return any(module in str(tokenizer_config.get("auto_map")) for module in MODULES)


def tiktoken_spec(ranks: str, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """Return the tokenizer.json of a ranks file, whose lines are a piece in base64 and its id."""
    vocab = {
        base64.b64decode(piece, validate=True).decode("latin-1").translate(SPELLING): int(rank)
        for piece, rank in (line.split() for line in ranks.splitlines() if line)
    }
    if sorted(vocab.values()) != list(range(len(vocab))):
        raise ValueError("its ranks have gaps or repeats")
    split = {"type": "Split", "pattern": {"Regex": "|".join(WORDS)}, "behavior": "Isolated"}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    level |= {"use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": _special_tokens(len(vocab), tokenizer_config),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split | {"invert": False}, level]},
        "decoder": level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": _merges(vocab)},
    }


def _merges(vocab: dict[str, int]) -> list[tuple[str, str]]:
    """List every way to join two pieces into a third, by its rank, as tiktoken joins any such."""
    pairs = [
        (rank, vocab[piece[:cut]], piece[:cut], piece[cut:])
        for piece, rank in vocab.items()
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    return [(left, right) for _, _, left, right in sorted(pairs)]


def _special_tokens(first: int, tokenizer_config: dict[str, Any]) -> list[dict[str, Any]]:
    """List the tokens after the ranks. Those that the config leaves unnamed keep their places."""
    named = {int(n): token for n, token in tokenizer_config["added_tokens_decoder"].items()}
    if not all(first <= n < first + MOST_SPECIAL for n in named):
        raise ValueError(f"the ids of added_tokens_decoder do not follow its {first} ranks")
    return [
        named.get(n, {"content": f"<|reserved_token_{n}|>", "special": True}) | {"id": n}
        for n in range(first, max(named, default=0) + 1)
    ]
