"""The JSON bodies of the generation routes, and every check that needs no model."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.unsupported import refuse_unsupported
from sluice.shared.messages import MAX_TOP_LOGPROBS

MAX_BODY_BYTES = 8 * 2**20
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_SALT_LENGTH = 1024
MAX_TEMPERATURE = 1e6  # far past any use, and with its inverse well inside float32
INT64 = range(-(2**63), 2**63)

TokenCount = Annotated[int, Meta(ge=1)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class Sampling(Struct, kw_only=True):
    """The fields that generation_config.json can give defaults for."""

    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Sampling, kw_only=True):
    """What completions and chat share."""

    model: str | None = None
    max_tokens: TokenCount | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=MAX_SALT_LENGTH)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def alternatives(self) -> int | None:
        """How many of the best tokens to list at each position. None asks for no logprobs."""
        raise NotImplementedError


class CompletionBody(Body, kw_only=True):
    prompt_field: ClassVar[str] = "prompt"

    prompt: str | list[Any]
    max_tokens: TokenCount | None = 16
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def single_prompt(self) -> str | list[int]:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ApiError("Several prompts in one request are not supported.", "prompt")
            prompt = prompt[0]
        try:
            return prompt if isinstance(prompt, str) else msgspec.convert(prompt, list[int])
        except msgspec.ValidationError as error:
            raise ApiError("prompt must be a string or a list of token ids.", "prompt") from error


class ChatBody(Body, kw_only=True):
    prompt_field: ClassVar[str] = "messages"

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False  # the template writes them

    def __post_init__(self) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(data: bytes, kind: type[BodyT]) -> BodyT:
    try:
        # This decoder refuses NaN, infinities, invalid UTF-8 and lone surrogates.
        fields = msgspec.json.decode(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    # A null means the default, except that a completion's null max_tokens lifts the default of 16.
    fields = {k: v for k, v in fields.items() if v is not None or k == "max_tokens"}
    for name, value in fields.items():
        # A prompt is long, and its ids are checked against the vocabulary in any case.
        if name != "prompt" and _holds_huge_integer(value):
            raise ApiError(f"{name} holds an integer that does not fit in 64 bits.", name)
    refuse_unsupported(fields, kind.__struct_fields__)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        named = re.match(r"\w+", path) or re.search(r"(?<=field `)\w+", problem)
        name = named[0] if named else "body"
        raise ApiError(f"Invalid {path.rstrip('`') or name}: {problem}.", name) from error


def _holds_huge_integer(value: Any) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, int) and value not in INT64:
            return True
    return False
