"""What a call to `LLM` takes: prompts and sampling parameters, with vLLM's names and defaults."""

import copy
from dataclasses import asdict, dataclass
from typing import Any, NotRequired, Self, TypedDict


class TextPrompt(TypedDict):
    """A prompt as text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt as token ids. `prompt` is only handed back in the result."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


Prompt = str | list[int] | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class LoRARequest:
    """An adapter. It is loaded on its first use, and again when its number or path changes."""

    lora_name: str
    lora_int_id: int
    lora_path: str


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A constraint on the output. Give one of the first six."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """How to draw tokens and when to stop. The server checks the values, as for any request."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)


def request_fields(params: SamplingParams | None, room: int) -> dict[str, Any]:
    """The fields of a completion whose context has `room` for that many more tokens.

    With no parameters the model's defaults apply. As in vLLM's `LLM`, and unlike in the HTTP API,
    a `max_tokens` that does not fit ends at the end of the context.
    """
    fields = {"max_tokens": SamplingParams.max_tokens} if params is None else asdict(params)
    fields.pop("detokenize", None)
    room = max(room, 1)  # the server says that the prompt is too long
    fields["max_tokens"] = room if fields["max_tokens"] is None else min(fields["max_tokens"], room)
    if params and params.min_tokens <= (params.max_tokens or params.min_tokens):
        fields["min_tokens"] = min(params.min_tokens, room)
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(kw_only=True)
class PoolingParams:
    """The options of `embed` and `classify`. None is the model's own."""

    dimensions: int | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
