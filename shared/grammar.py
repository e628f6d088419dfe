"""llguidance's view of a tokenizer. The gateway checks grammars with it, and the worker masks."""

import json
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sluice.shared.errors import SluiceError
from sluice.shared.model_folder import read_eos_ids, read_json, read_special_tokens

LIMITS = LLParserLimits(verbose_errors=False)  # errors go to users, and need no dump of the parser


class GrammarError(Exception):
    """A grammar, or the model's tokenizer, cannot be used. The server goes on without it."""


def grammar_tokenizer(model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> LLTokenizer:
    """Takes about a second. Ids that only the model has are never allowed by a grammar."""
    try:
        spec = read_json(tokenizer_folder / "tokenizer.json")
        spec |= {"truncation": None, "padding": None}
        added = spec.get("added_tokens") or []
        spec["added_tokens"] = [token for token in added if token["id"] < vocab_size]
        eos_ids = read_eos_ids(model_folder)
        eos_ids.add(_id_of(read_special_tokens(tokenizer_folder).get("eos_token"), spec))
        if not (usable := sorted(token for token in eos_ids if 0 <= token < vocab_size)):
            raise ValueError("it has no EOS token to end a reply with")
        return LLTokenizer(json.dumps(spec), n_vocab=vocab_size, eos_token=usable)
    except (SluiceError, ValueError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise GrammarError(
            f"This model's tokenizer cannot be used with grammars: {cause}"
        ) from error


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the grammar's start. This releases the GIL, and may take seconds."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some grammars fail only here, and the first mask is the slowest
    if matcher.is_error():
        raise GrammarError(error_of(matcher))
    return matcher


def error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().replace("<non-verbose/>", "").strip()


def _id_of(piece: str | None, spec: dict[str, Any]) -> int:
    """-1 if the tokenizer has no such token."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists (piece, score) in the order of the ids
        vocab = {entry[0]: token for token, entry in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    return added.get(piece, vocab.get(piece, -1))
