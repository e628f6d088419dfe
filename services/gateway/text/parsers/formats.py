"""How each family of models marks its reasoning and its tool calls, under vLLM's names."""

from msgspec import Struct

from sluice.shared.errors import SluiceError


class ReasoningFormat(Struct, frozen=True):
    """The markers around a model family's reasoning."""

    start: str = "<think>"
    end: str = "</think>"
    answer_start: str = ""  # ERNIE wraps its answer too
    answer_end: str = ""

    @property
    def markers(self) -> list[str]:
        return list(filter(None, [self.start, self.end, self.answer_start, self.answer_end]))


class ToolFormat(Struct, frozen=True, kw_only=True):
    """The markers and the layout of a model family's tool calls, which are written as

        opening (start before_name NAME before_arguments ARGUMENTS after_arguments end)+ closing

    with `between` between two of them. A grammar writes just that; the parser takes more.
    """

    opening: str = ""
    start: str
    before_name: str
    before_arguments: str
    after_arguments: str
    end: str
    between: str | None  # None if the family's templates take one call a turn
    closing: str = ""
    separator: str = ""  # a marker beside the name, if the name is not in a JSON object
    optional_start: str = ""

    @property
    def markers(self) -> list[str]:
        parts = [self.opening, self.start, self.separator, self.end, self.closing]
        return list(filter(None, [*parts, self.optional_start]))


HERMES = ToolFormat(
    start="<tool_call>",
    before_name='\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n",
    end="</tool_call>",
    between="\n",
)
LLAMA3_JSON = ToolFormat(
    start="",
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    end="",
    between=None,
    optional_start="<|python_tag|>",
)


def _deepseek(name: str) -> str:
    """Spell a DeepSeek marker, with full-width bars and SentencePiece's mark for a space."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


DEEPSEEK = {
    "opening": _deepseek("tool calls begin"),
    "start": _deepseek("tool call begin"),
    "separator": _deepseek("tool sep"),
    "end": _deepseek("tool call end"),
    "closing": _deepseek("tool calls end"),
}
DEEPSEEK_V3 = ToolFormat(
    **DEEPSEEK,
    before_name="function" + DEEPSEEK["separator"],
    before_arguments="\n```json\n",
    after_arguments="\n```",
    between="\n",
)
DEEPSEEK_V31 = ToolFormat(
    **DEEPSEEK,
    before_name="",
    before_arguments=DEEPSEEK["separator"],
    after_arguments="",
    between="",
)
TOOL_FORMATS = {
    "hermes": HERMES,
    "qwen25": HERMES,
    "ernie45": HERMES,
    "llama3_json": LLAMA3_JSON,
    "llama4_json": LLAMA3_JSON,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "none": None,
}

THINK = ReasoningFormat()
ERNIE = ReasoningFormat(answer_start="<response>", answer_end="</response>")
REASONING_FORMATS = {
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "glm45": THINK,
    "ernie45": ERNIE,
    "none": None,
}


def choose_tool_format(name: str, template: str) -> ToolFormat | None:
    if name != "auto":
        _check_name("--tool-call-parser", name, list(TOOL_FORMATS))
        return TOOL_FORMATS[name]
    if DEEPSEEK["start"] in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if HERMES.start in template:
        # Qwen3-Coder and GLM put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    if "<|start_header_id|>" in template and "parameters" in template:
        return LLAMA3_JSON
    return None


def choose_reasoning_format(name: str, template: str) -> ReasoningFormat | None:
    if name != "auto":
        _check_name("--reasoning-parser", name, list(REASONING_FORMATS))
        return REASONING_FORMATS[name]
    if THINK.start in template or THINK.end in template:
        return ERNIE if ERNIE.answer_start in template else THINK
    return None


def _check_name(flag: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise SluiceError(f"{flag} cannot be {name!r}. Sluice has auto, {', '.join(known)}.")
