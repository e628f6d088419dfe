"""Compiles grammars to llguidance matchers, for the gateway's checks and the worker's masks."""

import json
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sluice.shared.errors import SluiceError
from sluice.shared.model.added_tokens import vocabulary_ids
from sluice.shared.model.folder import read_eos_ids, read_special_tokens, read_tokenizer

LIMITS = LLParserLimits(verbose_errors=False)  # errors go to users, and need no dump of the parser


class GrammarError(Exception):
    """A grammar, or the model's tokenizer, cannot be used. The server goes on without it."""


def grammar_tokenizer(model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> LLTokenizer:
    """Build llguidance's tokenizer for a model, which takes about a second.

    Ids that only the model has are never allowed by a grammar.
    """
    try:
        spec = read_tokenizer(tokenizer_folder)
        added = spec["added_tokens"]
        spec["added_tokens"] = [token for token in added if token["id"] < vocab_size]
        ids, eos_ids = _token_ids(spec), read_eos_ids(model_folder)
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
    """Return a matcher at the grammar's start. This releases the GIL, and may take seconds."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some grammars fail only here, and the first mask is the slowest
    if matcher.is_error():
        raise GrammarError(error_of(matcher))
    return matcher


def error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().replace("<non-verbose/>", "").strip()


def _token_ids(spec: dict[str, Any]) -> dict[str, int]:
    return vocabulary_ids(spec) | {token["content"]: token["id"] for token in spec["added_tokens"]}
