"""The JSON body of POST /v1/responses, and the response object that answers it."""
# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are Structs)

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from sluice.services.gateway.api.responses.items import OutputItem
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import Metadata, ReasoningEffort, Verbosity
from sluice.services.gateway.inputs.options import Name, Options, TopCount

# Fields that would change the result, and what to do instead.
UNSUPPORTED = {
    "background": "Stream the response, or send it in a batch.",
    "conversation": "Use previous_response_id.",
    "prompt": "Send its text as instructions or input.",
    "context_management": 'Shorten the input, or set truncation to "auto".',
    "messages": "Send them as input.",
    "previous_input_messages": "Send them as input.",
    "enable_response_messages": "Chat Completions has return_token_ids.",
    "return_token_ids": "Chat Completions has it.",
    "logprobs": 'Add "message.output_text.logprobs" to include.',
}
Objects = list[dict[str, Any]]  # items and tools, which items.py and tools.py check one by one


class AnswerFormat(Struct, omit_defaults=True, frozen=True):
    """Whether the answer is text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # a schema is always enforced


class TextOptions(Struct, frozen=True):
    """The form of the answer."""

    format: AnswerFormat | None = AnswerFormat("text")
    verbosity: Verbosity | None = None


class ReasoningOptions(Struct, frozen=True):
    """How much to reason. Reasoning is returned in full, and never as a summary."""

    effort: ReasoningEffort | None = None
    summary: str | None = None


class ResponseBody(Options, kw_only=True):
    """Input items, their tools, and how to respond to them."""

    model: str | None = None
    input: str | Annotated[Objects, Meta(max_length=limits.MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[Objects, Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: Annotated[int, Meta(ge=1)] | None = field(default=None, name="max_output_tokens")
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    metadata: Metadata = {}
    stream: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: Name = ""
    priority: int = 0
    request_id: Name = ""

    def __post_init__(self) -> None:
        if self.input == [] and not (self.previous_response_id or self.instructions):
            raise ApiError("input is missing or empty.", "input")
        if self.n != 1:
            raise ApiError("A response has one choice, so n must be 1.", "n")
        if self.prompt_logprobs is not None:
            raise ApiError("A response has no prompt_logprobs. Chat has them.", "prompt_logprobs")
        form = self.text.format
        if form and (form.type == "json_schema") != (form.schema is not None):
            problem = 'text.format needs both the type "json_schema" and a schema, or neither.'
            raise ApiError(problem, "text")

    @classmethod
    def screen(cls, fields: dict[str, Any]) -> None:
        for name, advice in UNSUPPORTED.items():
            if fields.get(name):
                problem = f"{name} is not supported here. {advice}"
                raise ApiError(problem, name, code="unsupported_parameter")
        super().screen(fields)

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include


class InputTokenDetails(Struct):
    """How many input tokens came from the prefix cache. Writing to it costs nothing extra."""

    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokenDetails(Struct):
    """How many output tokens were reasoning."""

    reasoning_tokens: int


class ResponseUsage(Struct):
    """The token counts of a response, or of a batch."""

    input_tokens: int
    input_tokens_details: InputTokenDetails
    output_tokens: int
    output_tokens_details: OutputTokenDetails
    total_tokens: int

    @classmethod
    def of(cls, prompt: int, cached: int, output: int, reasoning: int) -> "ResponseUsage":
        details = InputTokenDetails(cached)
        return cls(prompt, details, output, OutputTokenDetails(reasoning), prompt + output)


class IncompleteDetails(Struct):
    """Why a response is incomplete."""

    reason: Literal["max_output_tokens"]


class ResponseFailure(Struct):
    """Why a streamed response failed."""

    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class ResponseObject(Struct, kw_only=True):
    """A response, with the options that it was asked for with."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "cancelled", "failed"] = "in_progress"
    error: ResponseFailure | None = None
    incomplete_details: IncompleteDetails | None = None
    model: str
    weight_version: str = ""
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    store: bool  # whether it was stored
    background: bool = False
    instructions: str | None
    previous_response_id: str | None
    tools: Objects
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_logprobs: int
    reasoning: ReasoningOptions
    text: TextOptions
    truncation: str
    metadata: dict[str, str]
