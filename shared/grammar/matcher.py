"""llguidance's view of a tokenizer. The gateway checks grammars with it, and the worker masks."""

import json
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_eos_ids, read_special_tokens, read_tokenizer

LIMITS = LLParserLimits(verbose_errors=False)  # errors go to users, and need no dump of the parser


class GrammarError(Exception):
    """A grammar, or the model's tokenizer, cannot be used. The server goes on without it."""


def grammar_tokenizer(model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> LLTokenizer:
    """Takes about a second. Ids that only the model has are never allowed by a grammar."""
    try:
        spec = read_tokenizer(tokenizer_folder)
        added = spec["added_tokens"]
        spec["added_tokens"] = [token for token in added if token["id"] < vocab_size]
        ids, eos_ids = _ids_by_piece(spec), read_eos_ids(model_folder)
        if (eos := read_special_tokens(tokenizer_folder).get("eos_token")) in ids:
            eos_ids.add(ids[eos])
        if not (usable := sorted(eos_ids.intersection(ids.values()))):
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


def _ids_by_piece(spec: dict[str, Any]) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists (piece, score) in the order of the ids
        vocab = {entry[0]: token for token, entry in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in spec["added_tokens"]}
