"""From a request's fields and the model's defaults to the SamplingParams that a worker trusts."""

import logging
import random
from pathlib import Path
from typing import Any

import msgspec

from sluice.services.gateway.bodies import Body, Sampling
from sluice.services.gateway.errors import ApiError
from sluice.shared.errors import SluiceError
from sluice.shared.messages import MAX_STOP_IDS, SamplingParams
from sluice.shared.model_folder import read_json

log = logging.getLogger(__name__)

GREEDY_BELOW = 1e-5
MIN_TOP_P = 1e-9  # keeps only the best token of any vocabulary, and is not 0 in float32

# Keys of generation_config.json that Sluice does not apply, with the value that changes nothing.
UNAPPLIED_DEFAULTS: dict[str, Any] = {
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "min_p": 0,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_new_tokens": 0,
    "max_new_tokens": None,
    "suppress_tokens": [],
}


class SamplingRules:
    def __init__(self, vocab_size: int, eos_ids: set[int], defaults: Sampling) -> None:
        self._vocab_size = vocab_size
        self._eos_ids = {token for token in eos_ids if 0 <= token < vocab_size}
        self._defaults = defaults
        if len(self._eos_ids) > MAX_STOP_IDS:
            raise SluiceError(
                f"The model has {len(self._eos_ids)} EOS ids; Sluice takes at most {MAX_STOP_IDS}."
            )

    def resolve(self, body: Body, max_tokens: int) -> SamplingParams:
        temperature = _first(body.temperature, self._defaults.temperature, 1.0)
        top_k = _first(body.top_k, self._defaults.top_k, 0)
        top_p = _first(body.top_p, self._defaults.top_p, 1.0)
        if temperature < GREEDY_BELOW:
            temperature, top_k, top_p = 0.0, 0, 1.0
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            top_p=max(top_p, MIN_TOP_P),
            seed=random.getrandbits(63) if body.seed is None else body.seed,
            stop_ids=self._stop_ids(body),
            top_logprobs=min(body.alternatives or 0, self._vocab_size),
        )

    def _stop_ids(self, body: Body) -> tuple[int, ...]:
        check_ids(body.stop_token_ids, self._vocab_size, "stop_token_ids")
        ids = set(body.stop_token_ids) | (set() if body.ignore_eos else self._eos_ids)
        if len(ids) > MAX_STOP_IDS:
            raise ApiError(
                f"stop_token_ids and the model's EOS ids make {len(ids)} ids together; "
                f"the most is {MAX_STOP_IDS}.",
                "stop_token_ids",
            )
        return tuple(sorted(ids))


def check_ids(tokens: list[int], vocab_size: int, field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise ApiError(
                f"{field} holds the token id {token}; ids run from 0 to {vocab_size - 1}.", field
            )


def read_eos_ids(folder: Path) -> set[int]:
    for file in ("generation_config.json", "config.json"):
        value = read_json(folder / file, optional=True).get("eos_token_id")
        if value is not None:
            try:
                return msgspec.convert(value if isinstance(value, list) else [value], set[int])
            except msgspec.ValidationError as error:
                raise SluiceError(f"{folder / file} has a bad eos_token_id: {error}") from error
    return set()


def read_defaults(folder: Path) -> Sampling:
    path = folder / "generation_config.json"
    config = read_json(path, optional=True)
    try:
        defaults = msgspec.convert(config, Sampling)
    except msgspec.ValidationError as error:
        raise SluiceError(
            f"{path} has a bad sampling default: {error}. --generation-config none ignores them."
        ) from error
    if applied := [
        f"{k}={v}" for k, v in msgspec.structs.asdict(defaults).items() if v is not None
    ]:
        log.info("Sampling defaults from generation_config.json: %s", ", ".join(applied))
    for key, neutral in UNAPPLIED_DEFAULTS.items():
        if config.get(key) not in (None, neutral):
            log.warning(
                "generation_config.json sets %s=%s, which is not applied.", key, config[key]
            )
    return defaults


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
