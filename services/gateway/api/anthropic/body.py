"""The JSON bodies of the two Messages routes, and every check that needs no model."""
# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are Structs)

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sluice.services.gateway.api.anthropic.blocks import InputBlock, TextBlock
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import FunctionName, ReasoningEffort
from sluice.services.gateway.inputs.options import Name, NonNegativeInt, Options, Stops

# Fields for what only Anthropic's servers keep or run.
HOSTED_FIELDS = ("mcp_servers", "container", "compaction")


class InputMessage(Struct):
    """One turn of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class ClientTool(Struct):
    """A tool that the client runs."""

    name: FunctionName
    type: str | None = None  # null or "custom"
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "custom"):
            problem = (
                f"The tool type {self.type!r} is not supported: only Anthropic's models know it. "
                "Offer a tool with an input_schema, and run it in the client."
            )
            raise ApiError(problem, "tools", code="unsupported_parameter")


class ToolUsePolicy(Struct, frozen=True):
    """Whether the model may, must or must not call tools, and whether several at once."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None  # with the type "tool"
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    """Whether the model reasons first, and for at most how many tokens."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: NonNegativeInt | None = None


class OutputFormat(Struct):
    """The JSON schema of the answer."""

    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class OutputConfig(Struct, frozen=True):
    """How hard the model reasons, and the form of its answer."""

    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountBody(Options, kw_only=True):
    """Messages, their system prompt and their tools."""

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    model: str | None = None
    system: str | list[TextBlock] = ""
    tools: Annotated[list[ClientTool], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: ToolUsePolicy = ToolUsePolicy("auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where older clients put output_config.format
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def screen(cls, fields: dict[str, Any]) -> None:
        if fields.get("thread"):  # on this code, the SDK's tool runner goes on with no thread
            problem = "This server keeps no threads. Send all the messages, with no thread."
            raise ApiError(problem, "thread", code="thread_unsupported_request")
        for name in HOSTED_FIELDS:
            if fields.get(name):
                problem = f"{name} is not supported, as only Anthropic's servers have it."
                raise ApiError(problem, name, code="unsupported_parameter")
        for name, neutral in (("n", 1), ("prompt_logprobs", None), ("logprobs", False)):
            if fields.get(name, neutral) != neutral:
                problem = f"{name} is not supported here. Chat Completions has it."
                raise ApiError(problem, name, code="unsupported_parameter")
        super().screen(fields)


class MessagesBody(CountBody, kw_only=True):
    """Messages, their system prompt and their tools, and how to reply to them."""

    max_tokens: NonNegativeInt
    stop_sequences: Stops = []
    stream: bool = False
    cache_salt: Name = ""
    priority: int = 0
    request_id: Name = ""
