"""The JSON bodies of OpenAI's two generation routes, and every check that needs no model."""
# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are Structs)

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.audio import AudioOptions
from sluice.services.gateway.inputs.options import (
    Name,
    NonNegativeInt,
    Options,
    PromptImage,
    SchemaField,
    StreamOptions,
    StructuredOutputs,
    TopCount,
)

ROLES = ("system", "developer", "user", "assistant", "tool")
# A template may read any key of a message, so it stays a dict. chat_messages.py checks it.
MESSAGE_SCHEMA = {
    "required": ["role"],
    "properties": {"role": {"enum": list(ROLES)}, "content": {"type": ["string", "array", "null"]}},
}
MessageField = Annotated[dict[str, Any], Meta(extra_json_schema=MESSAGE_SCHEMA)]
Messages = Annotated[list[MessageField], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
# Any name that can stand between a format's markers as it is.
FunctionName = Annotated[str, Meta(max_length=256, pattern=r'^[^"\\<{\s\x00-\x1f]+$')]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]
Prompts = str | list[int | str | list[int]]


class NamedSchema(Struct):
    """The JSON schema of a response format."""

    schema: SchemaField | None = None


class ResponseFormat(Struct):
    """Whether the answer is text, any JSON object, JSON of a schema, or text with tags."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: SchemaField | None = None  # where other servers take it
    # A structural tag has `format`, or else the other two.
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] = []
    triggers: list[str] = []

    def constraint(self) -> StructuredOutputs | None:
        if self.schema is not None or (self.json_schema and self.type != "json_schema"):
            problem = 'A schema goes in json_schema.schema, with the type "json_schema".'
            raise ApiError(problem, "response_format")
        if self.type == "structural_tag":
            return StructuredOutputs(structural_tag=msgspec.json.encode(self).decode())
        if self.type != "json_schema":
            return StructuredOutputs(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema is None:
            raise ApiError("response_format needs json_schema.schema.", "response_format")
        return StructuredOutputs(json=self.json_schema.schema)


class Function(Struct, omit_defaults=True):
    """A function that the model may call."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    """A tool that is offered to the model."""

    type: Literal["function"] = "function"
    function: Function


class ChosenFunction(Struct):
    """The name of the function that must be called."""

    name: str


class ChosenTool(Struct):
    """A tool_choice that names one function."""

    function: ChosenFunction
    type: Literal["function"] = "function"


Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


class Body(Options, kw_only=True):
    """What completions and chat share."""

    model: str | None = None
    response_format: ResponseFormat | None = None
    guided_json: SchemaField | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None
    echo: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None is the server's
    cache_salt: Name = ""
    priority: int = 0
    request_id: Name = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def constraints(self) -> dict[str, StructuredOutputs | None]:
        found = super().constraints()
        if self.response_format:
            found["response_format"] = self.response_format.constraint()
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                found[f"guided_{kind}"] = StructuredOutputs(**{kind: value})
        return found


class CompletionBody(Body, kw_only=True):
    """One or more prompts, and how to continue them."""

    prompt: Prompts
    content_parts: tuple[PromptImage, ...] = ()  # of every prompt
    max_tokens: Annotated[int, Meta(ge=0)] | None = 16
    logprobs: TopCount | None = None
    add_special_tokens: bool = True
    routed_experts_prompt_start: NonNegativeInt = 0


class Conversation(Body, kw_only=True):
    """Messages, their tools, and how to reply: the one form into which each chat API translates."""

    messages: Messages
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity | None = None  # a hint, which few templates read
    documents: list[dict[str, Any]] = []
    add_generation_prompt: bool | None = None  # true unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False  # the template writes them

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        if self.forces_a_call and not self.callable_functions:
            raise ApiError("tool_choice asks for a function that is not in tools.", "tool_choice")

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, ChosenTool):
            return [f for f in functions if f.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions


class ChatBody(Conversation, kw_only=True):
    """A conversation, its tools, and how to reply to it."""

    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    include_reasoning: bool = True
    routed_experts_prompt_start: NonNegativeInt = 0
    modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1)] | None = None
    audio: AudioOptions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if ("audio" in (self.modalities or ())) != bool(self.audio):
            problem = (
                'For audio, give both modalities: ["text", "audio"] and audio: {voice, format}.'
            )
            raise ApiError(problem, "audio" if self.audio else "modalities")
        if self.audio:
            self.audio.check(stream=self.stream, choices=self.n)


def split_prompts(given: Prompts, field: str) -> list[str] | list[list[int]]:
    """List the prompts in any of OpenAI's four forms: a text, token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    try:
        if not given or isinstance(given[0], int):
            return [msgspec.convert(given, list[int])]
        if len(given) > limits.MAX_PROMPTS:
            problem = f"{field} holds {len(given)} prompts; the most is {limits.MAX_PROMPTS}."
            raise ApiError(problem, field)
        if isinstance(given[0], str):
            return msgspec.convert(given, list[str])
        return msgspec.convert(given, list[list[int]])
    except msgspec.ValidationError as error:
        raise ApiError(
            f"{field} must be a string, a list of token ids, or a list of either kind.", field
        ) from error
