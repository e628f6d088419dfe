"""How each family of models marks its reasoning and its tool calls, under vLLM's names.

The parser reads these descriptions, and so does the grammar's writer. A grammar writes a format to
the character; the parser also takes other blanks, and the slips that models make.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace


class ReasoningFormat(Struct, frozen=True, kw_only=True):
    """The markers around a model family's reasoning."""

    start: str = "<think>"
    end: str = "</think>"
    answer_start: str = ""  # ERNIE and Harmony mark the answer too
    answer_end: str = ""
    may_omit_start: bool = False
    stays_in_content: bool = False

    @property
    def markers(self) -> list[str]:
        return list(filter(None, [self.start, self.end, self.answer_start, self.answer_end]))


class TaggedArguments(Struct, frozen=True, kw_only=True, tag=True):
    """Arguments in XML-like tags. A string stands as it is, and any other value as JSON:

        key_start KEY key_end (string_start | json_start) pad VALUE pad value_end after

    Unless the two starts differ, only the function's schema tells the string "1" from a number.
    """

    key_start: str
    key_end: str
    string_start: str = ""
    json_start: str = ""
    pad: str = ""
    value_end: str
    after: str = "\n"


class LiteralArguments(Struct, frozen=True, kw_only=True, tag=True):
    """Arguments as literals with bare keys, such as city="Oslo", days=2), after a bracket."""

    closing: str
    assign: str
    quote: str = ""  # a marker around strings, which then have no escapes. If none, as in Python
    sorts_keys: bool = False


class ToolFormat(Struct, frozen=True, kw_only=True):
    """The markers and the layout of a model family's tool calls, which are written as

        opening (start CALL end)+ closing        or, if `listed`, as      start [CALL, ...]

    with `between` between two of them, and where CALL is

        before_name name_prefix NAME before_arguments ARGUMENTS after_arguments
    """

    opening: str = ""
    start: str = ""  # if there is none, only the name of an offered function shows a call
    before_name: str = ""
    name_prefix: str = ""
    before_arguments: str = ""
    arguments: TaggedArguments | LiteralArguments | None = None  # None is a JSON object
    after_arguments: str = ""
    end: str = ""
    between: str | None = ""  # None if the family's templates take one call a turn
    closing: str = ""
    listed: bool = False
    optional_start: str = ""
    optional_end: str = ""
    # Mistral's ids have nine letters or digits. Kimi's are functions.NAME:NUMBER.
    ids: Literal["any", "nine", "numbered"] = "any"
    id_marker: str = ""  # what stands before the id, if the model may write one
    stop_tokens: tuple[str, ...] = ()  # that end a turn, whatever generation_config.json says

    @property
    def name_is_in_json(self) -> bool:
        return self.before_name.lstrip().startswith("{")

    @property
    def inner_start(self) -> str:
        """A tag inside `start` that begins a call by itself, as Qwen3-Coder may omit the outer."""
        tag = self.before_name.strip()
        return tag if tag.startswith("<") else ""

    @property
    def markers(self) -> list[str]:
        """All the fixed text of the format, in which its special tokens stand."""
        parts = [self.opening, self.start, self.before_name, self.before_arguments]
        parts += [self.after_arguments, self.end, self.closing, self.id_marker]
        parts += [self.optional_start, self.optional_end]
        parts += astuple(self.arguments) if self.arguments else ()
        return [part.strip() for part in parts if isinstance(part, str) and part.strip()]


def _deepseek(name: str) -> str:
    """Spell a DeepSeek marker, with full-width bars and SentencePiece's mark for a space."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


HERMES = ToolFormat(
    start="<tool_call>",
    before_name='\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n",
    end="</tool_call>",
    between="\n",
)
LLAMA3_JSON = ToolFormat(
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    between=None,
    optional_start="<|python_tag|>",
)
XLAM = ToolFormat(
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    between=", ",
    listed=True,
)
MISTRAL_LIST = replace(XLAM, start="[TOOL_CALLS]", ids="nine", id_marker=', "id": ')
MISTRAL = ToolFormat(
    start="[TOOL_CALLS]", before_arguments="[ARGS]", ids="nine", id_marker="[CALL_ID]"
)
DEEPSEEK_V31 = ToolFormat(
    opening=_deepseek("tool calls begin"),
    start=_deepseek("tool call begin"),
    before_arguments=_deepseek("tool sep"),
    end=_deepseek("tool call end"),
    closing=_deepseek("tool calls end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    before_name="function" + _deepseek("tool sep"),
    before_arguments="\n```json\n",
    after_arguments="\n```",
    between="\n",
)
KIMI = ToolFormat(
    opening="<|tool_calls_section_begin|>",
    start="<|tool_call_begin|>",
    name_prefix="functions.",
    before_arguments="<|tool_call_argument_begin|>",
    end="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
    ids="numbered",
)
QWEN3_CODER = ToolFormat(
    start="<tool_call>",
    before_name="\n<function=",
    before_arguments=">\n",
    arguments=TaggedArguments(
        key_start="<parameter=", key_end=">", pad="\n", value_end="</parameter>"
    ),
    after_arguments="</function>\n",
    end="</tool_call>",
    between="\n",
)
GLM_TAGS = TaggedArguments(
    key_start="<arg_key>",
    key_end="</arg_key>",
    string_start="<arg_value>",
    json_start="<arg_value>",
    value_end="</arg_value>",
    after="",
)
GLM47 = ToolFormat(
    start="<tool_call>", arguments=GLM_TAGS, end="</tool_call>", stop_tokens=("<|observation|>",)
)
GLM45 = replace(
    GLM47,
    before_arguments="\n",
    arguments=replace(GLM_TAGS, key_end="</arg_key>\n", after="\n"),
    between="\n",
)
DSML = "\uff5cDSML\uff5c"
DEEPSEEK_V32 = ToolFormat(
    opening=f"<{DSML}function_calls>\n",
    start=f"<{DSML}invoke",
    before_name=' name="',
    before_arguments='">\n',
    arguments=TaggedArguments(
        key_start=f'<{DSML}parameter name="',
        key_end='" string=',
        string_start='"true">',
        json_start='"false">',
        value_end=f"</{DSML}parameter>",
    ),
    end=f"</{DSML}invoke>",
    between="\n",
    closing=f"\n</{DSML}function_calls>",
)
MINIMAX_M2 = ToolFormat(
    opening="<minimax:tool_call>\n",
    start="<invoke",
    before_name=' name="',
    before_arguments='">\n',
    arguments=TaggedArguments(
        key_start='<parameter name="', key_end='">', value_end="</parameter>"
    ),
    end="</invoke>",
    between="\n",
    closing="\n</minimax:tool_call>",
)
GEMMA4 = ToolFormat(
    start="<|tool_call>",
    before_name="call:",
    before_arguments="{",
    arguments=LiteralArguments(closing="}", assign=":", quote='<|"|>', sorts_keys=True),
    end="<tool_call|>",
    stop_tokens=("<|tool_response>",),
)
PYTHONIC = ToolFormat(
    before_arguments="(",
    arguments=LiteralArguments(closing=")", assign="="),
    between=", ",
    listed=True,
    optional_start="<|python_start|>",
    optional_end="<|python_end|>",
)

# A Harmony reply is a series of messages, each with a header that names its channel.
NEXT_MESSAGE = "<|start|>assistant"
CHANNELS = ReasoningFormat(
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    answer_start="<|channel|>final<|message|>",
)
HARMONY = ToolFormat(
    start="<|channel|>commentary to=",
    name_prefix="functions.",
    before_arguments=" <|constrain|>json<|message|>",
    end="<|call|>",
    between=None,
    optional_start=NEXT_MESSAGE,
    stop_tokens=("<|call|>", "<|return|>"),
)
HARMONY_IN_TEMPLATE = replace(
    HARMONY, start=" to=", before_arguments="<|channel|>commentary json<|message|>"
)

# Where a name has two forms, the template chooses. `auto` tries them all, in this order.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "qwen3_coder": (QWEN3_CODER,),
    "qwen3_xml": (QWEN3_CODER,),
    "glm45": (GLM45, GLM47),
    "glm47": (GLM47, GLM45),
    "hermes": (HERMES,),
    "qwen25": (HERMES,),
    "qwen3_json": (HERMES,),
    "ernie45": (HERMES,),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "gemma4": (GEMMA4,),
    "openai": (HARMONY,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "kimi_k2": (KIMI,),
    "minimax_m2": (MINIMAX_M2,),
    "llama3_json": (LLAMA3_JSON,),
    "llama4_json": (LLAMA3_JSON,),
    "xlam": (XLAM,),
    "pythonic": (PYTHONIC,),
    "llama4_pythonic": (PYTHONIC,),
    "none": (),
}

THINK = ReasoningFormat()
R1 = ReasoningFormat(may_omit_start=True)
ERNIE = ReasoningFormat(answer_start="<response>", answer_end="</response>")
GEMMA_THOUGHT = ReasoningFormat(start="<|channel>thought", end="<channel|>")
MISTRAL_THINK = ReasoningFormat(start="[THINK]", end="[/THINK]")
REASONING_FORMATS = {
    "qwen3": THINK,
    "deepseek_r1": R1,
    "deepseek_v3": THINK,
    "glm45": THINK,
    "glm47": THINK,
    "kimi_k2": THINK,
    "nemotron_v3": THINK,
    "minimax_m2": THINK,
    "minimax_m2_append_think": ReasoningFormat(stays_in_content=True),
    "ernie45": ERNIE,
    "gemma4": GEMMA_THOUGHT,
    "mistral": MISTRAL_THINK,
    "openai_gptoss": CHANNELS,
    "none": None,
}
