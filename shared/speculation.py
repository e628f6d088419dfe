"""Parses --speculative-config, which takes vLLM's JSON, and says what drafts cost."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from sluice.shared.errors import SluiceError

Method = Literal["ngram", "suffix", "mtp", "eagle3"]
DraftCount = Annotated[int, msgspec.Meta(ge=1, le=16)]
EXAMPLE = '{"method": "suffix"}'
DEFAULT_TOKENS: dict[Method, int] = {"ngram": 4, "suffix": 8, "mtp": 3, "eagle3": 3}
OTHER_NAMES: dict[str, Method] = {"ngram_gpu": "ngram", "[ngram]": "ngram"}
MTP_FAMILIES = "deepseek", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5"
OTHER_NAMES |= {f"{family}_mtp": "mtp" for family in MTP_FAMILIES}
MOST_RUNS_WITH_DRAFTS = 256  # beyond this a step is bound by arithmetic, so drafts are not free
# How a step's reading and arithmetic overlap on an H200: 1 adds them, infinity takes the larger.
OVERLAP = 1.3


class Speculation(NamedTuple):
    """The settings of speculative decoding."""

    tokens: int = 0  # the most drafts that a row runs in a step; 0 is off
    shortest: int = 2  # ngram: a draft follows a match of at least this many tokens...
    longest: int = 5  # ...and a match of more than this many is no better
    method: Method = "ngram"
    history: int = 1 << 20  # suffix: how many tokens it remembers
    shares: bool = True  # suffix: whether a request draws on others of its key and salt
    model: str = ""  # eagle3: the head's folder, or its name on the hub
    revision: str | None = None


NO_SPECULATION = Speculation()


class StepCosts(msgspec.Struct, frozen=True):
    """A model of a decoding step's time, in units of a step with no arithmetic and no KV."""

    token: float = 0.0  # the arithmetic of one token
    context: float = 0.0  # reading one token's KV
    experts: float = 0.0  # reading all routed experts...
    chosen: float = 0.0  # ...of which a token chooses this share
    draft_pass: float = 0.0  # of a draft head, which makes one more draft for every row

    def of_tokens(self, tokens: int) -> float:
        """The time of a step of so many tokens, attention aside."""
        more_experts = 1 - (1 - self.chosen) ** tokens - self.chosen
        reading, arithmetic = 1 + self.experts * more_experts, self.token * tokens
        return float((reading**OVERLAP + arithmetic**OVERLAP) ** (1 / OVERLAP))


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    """The flag's JSON, under vLLM's keys."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: DraftCount | None = None
    prompt_lookup_min: DraftCount | None = None
    prompt_lookup_max: DraftCount | None = None
    suffix_decoding_max_cached_tokens: Annotated[int, msgspec.Meta(ge=4096, le=1 << 26)] = 1 << 20
    suffix_decoding_max_cached_requests: Annotated[int, msgspec.Meta(ge=0)] | None = None


def read_speculation(text: str | None) -> Speculation:
    default = NO_SPECULATION
    if text is None:
        return default
    try:
        config = msgspec.json.decode(text, type=_Config)
    except msgspec.DecodeError as error:
        raise SluiceError(f"--speculative-config is not valid: {error}. Try {EXAMPLE}.") from error
    if (method := method_of(config.method, config.model)) == "none":
        return default
    if method not in DEFAULT_TOKENS:
        raise SluiceError(
            f"--speculative-config asks for drafts by {method!r}. "
            f"Sluice has {', '.join(DEFAULT_TOKENS)} and none."
        )
    if method == "eagle3" and not config.model:
        raise SluiceError('In --speculative-config, eagle3 needs "model": the folder of its head.')
    if method == "mtp" and config.method and config.model:
        raise SluiceError('In --speculative-config, mtp takes no "model": it uses the served one.')
    longest = config.prompt_lookup_max or max(default.longest, config.prompt_lookup_min or 0)
    shortest = config.prompt_lookup_min or min(default.shortest, longest)
    if shortest > longest:
        raise SluiceError("In --speculative-config, prompt_lookup_min is above prompt_lookup_max.")
    return Speculation(
        config.num_speculative_tokens or DEFAULT_TOKENS[method],
        shortest,
        longest,
        method,
        config.suffix_decoding_max_cached_tokens,
        config.suffix_decoding_max_cached_requests != 0,
        config.model or "",
        config.revision,
    )


def method_of(method: str | None, model: str | None) -> str:
    """Name the method that a config means, whether or not Sluice has it."""
    name = method or model or "ngram"
    name = OTHER_NAMES.get(name, name)
    if method or name in DEFAULT_TOKENS:
        return name
    return "eagle3" if "eagle3" in name.lower() else "draft_model"
