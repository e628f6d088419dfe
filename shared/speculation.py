"""Parses --speculative-config, which takes vLLM's JSON for n-gram drafts."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from sluice.shared.errors import SluiceError

DraftCount = Annotated[int, msgspec.Meta(ge=1, le=16)]
EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 4}'


class Speculation(NamedTuple):
    """The settings of n-gram speculative decoding."""

    tokens: int = 0  # the most drafts that a row runs in a step; 0 is off
    shortest: int = 2  # a draft follows a match of at least this many tokens...
    longest: int = 5  # ...and a match of more than this many is no better


NO_SPECULATION = Speculation()


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    """The flag's JSON, under vLLM's keys."""

    num_speculative_tokens: DraftCount
    method: Literal["ngram"] = "ngram"
    model: Literal["ngram", "[ngram]"] = "ngram"
    prompt_lookup_min: DraftCount | None = None
    prompt_lookup_max: DraftCount | None = None


def read_speculation(text: str | None) -> Speculation:
    default = NO_SPECULATION
    if text is None:
        return default
    try:
        config = msgspec.json.decode(text, type=_Config)
    except msgspec.DecodeError as error:
        raise SluiceError(
            f"--speculative-config is not valid: {error}. Drafts come from n-grams: {EXAMPLE}."
        ) from error
    longest = config.prompt_lookup_max or max(default.longest, config.prompt_lookup_min or 0)
    shortest = config.prompt_lookup_min or min(default.shortest, longest)
    if shortest > longest:
        raise SluiceError("In --speculative-config, prompt_lookup_min is above prompt_lookup_max.")
    return Speculation(config.num_speculative_tokens, shortest, longest)
