"""The fields that every generation route takes: how to draw tokens, and when to stop."""
# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are Structs)

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sluice.services.gateway.http import limits
from sluice.services.gateway.inputs.unsupported import Generating
from sluice.shared.protocol.messages import MAX_LOGIT_BIAS, MAX_LOGPROB_IDS, MAX_TOP_LOGPROBS

GREEDY_BELOW = 1e-5
MAX_ALLOWED_IDS = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 128, 1024

NonNegativeInt = Annotated[int, Meta(ge=0)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME_LENGTH)]
StopString = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
Stops = StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]
BadWord = Annotated[str, Meta(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]
SchemaField = dict[str, Any] | str  # a JSON schema, or its text


class Sampling(Generating, kw_only=True):
    """The fields that generation_config.json can give defaults for."""

    temperature: Annotated[float, Meta(ge=0, le=limits.MAX_TEMPERATURE)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: (
        Annotated[float, Meta(ge=limits.MIN_REPETITION_PENALTY, le=limits.MAX_REPETITION_PENALTY)]
        | None
    ) = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class StructuredOutputs(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A constraint on the answer. Give one of json, regex, choice, grammar and json_object."""

    json: SchemaField | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    structural_tag: str | None = None


class Options(Sampling, kw_only=True):
    """The sampling, stop and constraint fields that every generation route takes."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    max_tokens: NonNegativeInt | None = None
    min_tokens: NonNegativeInt = 0
    seed: int | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=MAX_LOGIT_BIAS)] = {}
    allowed_token_ids: (
        Annotated[list[int], Meta(min_length=1, max_length=MAX_ALLOWED_IDS)] | None
    ) = None
    bad_words: Annotated[list[BadWord], Meta(max_length=MAX_BAD_WORDS)] = []
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None  # -1 is no limit
    stop: Stops = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: TopCount | None = None
    logprob_token_ids: Annotated[list[int], Meta(max_length=MAX_LOGPROB_IDS)] = []
    structured_outputs: StructuredOutputs | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def constraints(self) -> dict[str, StructuredOutputs | None]:
        """Each field that can constrain the output, in the one form."""
        return {"structured_outputs": self.structured_outputs}

    @classmethod
    def json_name(cls, field: str) -> str:
        """A field's name in this route's JSON, for errors."""
        return cls.__struct_encode_fields__[cls.__struct_fields__.index(field)]


class PromptImage(Struct):
    """An image, for the next image token of a prompt."""

    type: Literal["image_url"]
    url: str


class StreamOptions(Struct, frozen=True):
    """Whether a stream reports usage: at its end, or in every chunk."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
