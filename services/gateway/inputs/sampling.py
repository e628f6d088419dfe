"""From a request's fields and the model's defaults to the ChoiceParams that a worker trusts."""

import logging
import random
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import GREEDY_BELOW, Options, Sampling, Stops
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import generation_config_path, read_json
from sluice.shared.protocol.messages import MAX_STOP_IDS, ChoiceParams, LogprobsMode, TokenRules

log = logging.getLogger(__name__)

MIN_TOP_P = 1e-9  # keeps only the best token of any vocabulary, and is not 0 in float32
MAX_BIAS = 100.0
TOKEN_ID = re.compile(r"-?[0-9]{1,18}")

# The other settings that change what transformers generates, with the value that changes nothing.
UNAPPLIED_DEFAULTS: dict[str, Any] = {
    "max_length": 20,  # transformers' own default, which older versions wrote into every config
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_return_sequences": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": [],
    "force_words_ids": [],
    "constraints": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": [],
    "force_bos_token_to_be_generated": False,
    "remove_invalid_values": False,
    "token_healing": False,
    "watermarking_config": None,
}


class Defaults(Sampling, kw_only=True):
    """The sampling defaults in a model's generation_config.json."""

    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    do_sample: bool | None = None
    stop_strings: Stops | None = None

    def __post_init__(self) -> None:
        if self.do_sample is False:
            self.temperature = 0.0


class SamplingRules:
    """Makes ChoiceParams from a job's options, the model's defaults and its EOS ids."""

    def __init__(
        self,
        vocab_size: int,
        eos_ids: set[int],
        defaults: Defaults,
        mode: LogprobsMode,
        seed: int | None = None,
        most_tokens: int | None = None,
    ) -> None:
        """`seed` fixes the seeds that unseeded requests get. `most_tokens` caps every output."""
        self._seeds = random.Random(None if seed is None else str(seed))
        self._most_tokens = most_tokens
        self.eos_ids = {token for token in eos_ids if 0 <= token < vocab_size}
        self._vocab_size = vocab_size
        self._defaults = defaults
        self._mode = mode
        if len(self.eos_ids) > MAX_STOP_IDS:
            raise SluiceError(
                f"The model has {len(self.eos_ids)} EOS ids; Sluice takes at most {MAX_STOP_IDS}."
            )

    def resolve(self, job: Job, limit: int, rules: Sequence[TokenRules] = ()) -> list[ChoiceParams]:
        """The parameters of each choice, where a prompt and its output may hold `limit` tokens.

        A job with no stop strings is given the model's, as the gateway matches those itself.
        `rules` has those of each prompt, or is empty.
        """
        defaults = self._defaults if job.model_defaults else Defaults()
        if defaults.stop_strings and not (job.options.stop or job.options.ignore_eos):
            job.options.stop = defaults.stop_strings
        shared = self._shared(job, defaults)
        resolved = []
        for prompt, own_rules in zip_longest(job.prompts, rules):
            max_tokens = _output_budget(job, len(prompt), limit, defaults.max_new_tokens)
            if self._most_tokens:
                if job.options.min_tokens > self._most_tokens:
                    field = job.options.json_name("min_tokens")
                    problem = (
                        f"{field} is too high: outputs end at {self._most_tokens} tokens here."
                    )
                    raise ApiError(problem, field)
                max_tokens = min(max_tokens, self._most_tokens)
            # Equal prompts of one unseeded request must not draw the same tokens. A greedy
            # request, such as a health check, leaves the sequence of seeds where it is.
            if (seed := job.options.seed) is None:
                seed = (self._seeds if "temperature" in shared else random).getrandbits(63)
            for choice in range(job.options.n):
                # A scored prompt is computed afresh, so one choice does it for all. In a stream
                # each does its own, since another's scores might come after its first chunk.
                scored = job.prompt_top_logprobs if choice == 0 or job.stream else None
                params = ChoiceParams(
                    max_tokens,
                    seed=seed,
                    choice=choice,
                    prompt_logprobs=self._at_most(scored),
                    rules=own_rules,
                    routed_from=job.routes.start_in(prompt) if job.routes else None,
                    **shared,
                )
                resolved.append(params)
        return resolved

    def _shared(self, job: Job, defaults: Defaults) -> dict[str, Any]:
        options = job.options

        def setting(name: str, neutral: float) -> Any:
            values = (getattr(options, name), getattr(defaults, name), neutral)
            return next(value for value in values if value is not None)

        shared = {
            "stop_ids": self._stop_ids(options),
            "top_logprobs": self._at_most(job.top_logprobs or 0),
            "logprobs_mode": job.logprobs_mode or self._mode,
            "repetition_penalty": setting("repetition_penalty", 1.0),
            "presence_penalty": setting("presence_penalty", 0.0),
            "frequency_penalty": setting("frequency_penalty", 0.0),
            "logit_bias": self._logit_bias(options),
            "min_tokens": options.min_tokens,
            "grammar": job.grammar,
            "sampling_mask": job.masks is not None,
        }
        if ids := options.logprob_token_ids:
            check_ids(ids, self._vocab_size, "logprob_token_ids")
            shared |= {"top_logprobs": 0, "logprob_ids": tuple(dict.fromkeys(ids))}
        temperature, top_k = setting("temperature", 1.0), setting("top_k", 0)
        if temperature < GREEDY_BELOW:
            return shared
        return shared | {
            "temperature": temperature,
            "top_k": top_k if 0 < top_k < self._vocab_size else 0,
            "top_p": max(setting("top_p", 1.0), MIN_TOP_P),
            "min_p": setting("min_p", 0.0),
        }

    def _at_most(self, top_logprobs: int | None) -> int | None:
        return top_logprobs and min(top_logprobs, self._vocab_size)

    def _logit_bias(self, options: Options) -> tuple[tuple[int, float], ...]:
        if wrong := [key[:40] for key in options.logit_bias if not TOKEN_ID.fullmatch(key)]:
            problem = f"The keys of logit_bias must be token ids, not {str(wrong[:8])[1:-1]}."
            raise ApiError(problem, "logit_bias")
        bias = {int(token): value for token, value in options.logit_bias.items()}
        check_ids(list(bias), self._vocab_size, "logit_bias")
        return tuple((token, max(-MAX_BIAS, min(value, MAX_BIAS))) for token, value in bias.items())

    def _stop_ids(self, options: Options) -> tuple[int, ...]:
        check_ids(options.stop_token_ids, self._vocab_size, "stop_token_ids")
        ids = set(options.stop_token_ids) | (set() if options.ignore_eos else self.eos_ids)
        if len(ids) > MAX_STOP_IDS:
            raise ApiError(
                f"stop_token_ids and the model's EOS ids make {len(ids)} ids together; "
                f"the most is {MAX_STOP_IDS}.",
                "stop_token_ids",
            )
        return tuple(sorted(ids))


def _output_budget(job: Job, prompt_tokens: int, limit: int, default: int | None) -> int:
    """A choice's max_tokens. It is at least 1: for `max_tokens: 0` a token is made, and dropped."""
    options, room = job.options, limit - prompt_tokens
    if room < 1:
        raise too_long(
            limit, f"{prompt_tokens}, which leaves no room for an output", job.prompt_field
        )
    budget = options.max_tokens
    if budget is None:
        budget = min(max(default, options.min_tokens), room) if default else room
    elif job.may_fill_context:
        budget = min(budget, room)
    elif budget > room:
        total = f"{prompt_tokens}, which with {budget} output tokens makes {prompt_tokens + budget}"
        raise too_long(limit, total, options.json_name("max_tokens"))
    if options.min_tokens > budget:
        field = options.json_name("min_tokens")
        raise ApiError(f"{field} is more than the {budget} tokens that the output may have.", field)
    return max(budget, 1)


def too_long(limit: int, prompt_has: str, field: str) -> ApiError:
    return ApiError(
        f"This model's maximum context length is {limit} tokens, but the prompt has {prompt_has}.",
        field,
        code="context_length_exceeded",
    )


def check_ids(tokens: list[int], vocab_size: int, field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise ApiError(
                f"{field} holds the token id {token}, which is out of vocabulary: the model has "
                f"{vocab_size} tokens, from 0.",
                field,
            )


def read_defaults(folder: Path) -> Defaults:
    path = generation_config_path(folder)
    config = read_json(path, optional=True)
    try:
        defaults = msgspec.convert(config, Defaults)
    except msgspec.ValidationError as error:
        raise SluiceError(
            f"{path} has a bad sampling default: {error}. --generation-config none ignores them."
        ) from error
    if applied := [
        f"{k}={v}" for k, v in msgspec.structs.asdict(defaults).items() if v is not None
    ]:
        log.info("Sampling defaults from %s: %s", path.name, ", ".join(applied))
    for key, neutral in UNAPPLIED_DEFAULTS.items():
        if config.get(key) not in (None, neutral):
            log.warning("%s sets %s=%s, which is not applied.", path.name, key, config[key])
    return defaults
