"""Builds one llguidance grammar from a request's structured outputs, tools and reasoning."""

import json
import re
from typing import Any

import llguidance
from msgspec import Struct

from sluice.services.gateway.inputs.options import StructuredOutputs
from sluice.services.gateway.text.grammar.arguments import arguments_grammar
from sluice.services.gateway.text.grammar.lark import (
    ANY_TEXT,
    ONE_LINE,
    Lark,
    json_grammar,
    one_of,
    regex,
    user_grammar,
)
from sluice.services.gateway.text.grammar.structural_tag import structural_tag_grammar
from sluice.services.gateway.text.parsers.formats import (
    CHANNELS,
    HARMONY,
    HARMONY_IN_TEMPLATE,
    NEXT_MESSAGE,
    LiteralArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
)
from sluice.shared.grammar.matcher import GrammarError, compile_grammar

JSON_PIECE = re.compile(r'"[^"]*"|[:,] |.')
NINE_CHARACTERS = "/[A-Za-z0-9]{9}/"
# Whatever a malformed schema can raise on its way into a grammar.
SCHEMA_ERRORS = (GrammarError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class ToolCallConstraint(Struct):
    """The tool calls that a reply may make: their format, and each function's schema."""

    form: ToolFormat
    schemas: dict[str, dict[str, Any]]  # of each function's arguments
    required: bool
    parallel: bool
    not_strict: tuple[str, ...] = ()  # functions whose schemas hold only as far as they can


class ReplyStructure(Struct):
    """What a grammar allows: free reasoning, and then a constrained answer or tool calls."""

    answer: StructuredOutputs | None = None
    calls: ToolCallConstraint | None = None
    reasoning: ReasoningFormat | None = None
    reasoning_is_open: bool = False


class GrammarWriter:
    """Writes the grammar of one reply."""

    def __init__(
        self, tokenizer: llguidance.LLTokenizer, *, tries_each_function: bool = False
    ) -> None:
        """`tries_each_function` compiles each schema alone, which finds the one at fault."""
        self._lark = Lark(tokenizer)
        self._tries_each_function = tries_each_function

    def write(self, structure: ReplyStructure) -> str:
        calls, has_channels = structure.calls, structure.reasoning == CHANNELS
        options = []
        if structure.answer:
            header = self._final_header() if has_channels else ""
            options.append(f"{header} {self._answer(structure.answer)}")
        if calls:
            free_text = not (structure.answer or calls.required)
            write = self._call_messages if calls.form == HARMONY else self._call_options
            options += write(calls, free_text=free_text)
        return self._lark.finish(f"{self._thought(structure)} {one_of(options)}")

    def _thought(self, structure: ReplyStructure) -> str:
        if (form := structure.reasoning) is None:
            return ""
        lark = self._lark
        before, after = ("", lark.marked(NEXT_MESSAGE)) if form == CHANNELS else (r'"\n"?', "")
        rest = f"{lark.through(ANY_TEXT, form.end)} " + (after or r"/\n{1,3}/?")
        if structure.reasoning_is_open:
            return rest
        return f"({before} {lark.marked(form.start)} {rest})?"

    def _answer(self, answer: StructuredOutputs) -> str:
        lark = self._lark
        if answer.structural_tag is not None:
            return structural_tag_grammar(lark, answer.structural_tag)
        if answer.regex is not None:
            return lark.refer_to({"lark_grammar": f"start: {regex(answer.regex)}"})
        if answer.choice is not None:
            # One terminal: as separate ones, a choice that begins another could cut it short.
            choices = " | ".join(map(lark.text, answer.choice))
            return lark.refer_to({"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"})
        if answer.grammar is not None:
            return lark.refer_to(user_grammar(answer.grammar))
        layout: dict[str, Any] = ONE_LINE
        if answer.disable_any_whitespace:
            layout = {"whitespace_flexible": False}
        elif answer.whitespace_pattern:
            layout = {"whitespace_pattern": answer.whitespace_pattern}
        schema = {"type": "object"} if answer.json is None else answer.json
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return lark.refer_to(json_grammar(schema, layout))

    def _call_options(self, calls: ToolCallConstraint, *, free_text: bool) -> list[str]:
        """The ways to write the calls, and with `free_text`, text before them or instead."""
        lark, form = self._lark, calls.form
        arguments = self._arguments_by_name(calls)
        call = self._call(form, arguments)
        more = ""
        if calls.parallel and form.between is not None:
            more = f"({lark.marked(form.between + ('' if form.listed else form.start))} {call})*"
        more += " " + lark.marked("]" if form.listed else form.closing)
        # The models that write tags put newlines around their calls, and mean no further one.
        has_tags = isinstance(form.arguments, TaggedArguments)
        if ending := form.optional_end or "\n" * (has_tags and not form.closing):
            more += f" ({lark.marked(ending)})?"
        listing = "/ ?\\[/" if form.listed else ""
        optional = f"({lark.marked(form.optional_start)})?" if form.optional_start else ""
        first = form.opening + form.start
        if not free_text:
            gap = r"/\n{1,2}/?" if has_tags else optional
            return [f"{gap} {lark.marked(first)} {listing} {call} {more}"]
        if not first:
            text, heads = self._before_bare_calls(form, arguments)
            return [f"{optional} {listing} {call} {more}", f"{heads} {more}", text]
        trigger = (form.opening or form.start).strip()
        text = lark.free_text([trigger, form.start, form.inner_start])
        rest = lark.marked(first.removeprefix(trigger))
        return [f"{lark.through(text, trigger)} {rest} {listing} {call} {more}", text]

    def _before_bare_calls(self, form: ToolFormat, arguments: dict[str, str]) -> tuple[str, str]:
        """Free text, and text with a first call, for a format that has no marker.

        There the parser knows a call by its function's name, so the text ends at any such name.
        """
        lark, options = self._lark, []
        text = lark.terminal(rf"{ANY_TEXT} & ~/\s*(\[\s*)?\{{(?s:.*)/")  # in any order of keys
        for name, rule in arguments.items():
            if isinstance(form.arguments, LiteralArguments):
                head = lark.lazy(rf"{text} /\[\s*/ {lark.text(name + form.before_arguments)}")
                options.append(f"{head} {rule}")
            else:
                key = r'/\{\s*("type"\s*:\s*"function"[\s,]*)?"name"\s*:\s*"/'
                head = lark.lazy(f"{text} {key} {lark.text(name + form.before_arguments[0])}")
                tail = lark.marked(form.after_arguments)
                options.append(f"{head} {lark.marked(form.before_arguments[1:])} {rule} {tail}")
        return text, one_of(options)

    def _call_messages(self, calls: ToolCallConstraint, *, free_text: bool) -> list[str]:
        """Harmony's options: a call, in either order of its header, or else a final message."""
        lark, arguments = self._lark, self._arguments_by_name(calls)
        forms = HARMONY, HARMONY_IN_TEMPLATE
        call = one_of([f"{lark.marked(f.start)} {self._call(f, arguments)}" for f in forms])
        if not free_text:
            return [call]
        text = lark.free_text(["<|channel|>", "<|start|>", CHANNELS.end])
        preamble = lark.marked("<|channel|>commentary<|message|>")
        preamble += f" {lark.through(text, CHANNELS.end)} {lark.marked(NEXT_MESSAGE)}"
        final = f"{self._final_header()} {text} ({lark.marked('<|return|>')})?"
        return [f"({preamble})? ({call} | {final})"]

    def _final_header(self) -> str:
        headers = CHANNELS.answer_start, "<|channel|>final <|constrain|>json<|message|>"
        return one_of([self._lark.marked(header) for header in headers])

    def _call(self, form: ToolFormat, arguments: dict[str, str]) -> str:
        """A rule for one call to any function, from after its start marker."""
        lark = self._lark
        functions = [f"{self._header(form, name)} {rule}" for name, rule in arguments.items()]
        tail = lark.marked(form.after_arguments + form.end)
        if form.id_marker and form.name_is_in_json:
            tail = f'({lark.text(form.id_marker)} "\\"" {NINE_CHARACTERS} "\\"")? {tail}'
        return lark.rule(f"{one_of(functions)} {tail}")

    def _header(self, form: ToolFormat, name: str) -> str:
        """What stands between a call's start marker and its arguments."""
        lark = self._lark
        if form.name_is_in_json and not form.start:
            # In JSON's own pieces, or the lexer could not turn to an answer that begins alike.
            pieces = JSON_PIECE.findall(form.before_name + name + form.before_arguments)
            return " ".join(map(lark.text, pieces))
        call_id = ""
        if form.ids == "numbered":
            call_id = "/:[0-9]{1,6}/"
        elif form.id_marker and not form.name_is_in_json:
            call_id = f"({lark.marked(form.id_marker)} {NINE_CHARACTERS})?"
        before, after = lark.marked(form.before_name), lark.marked(form.before_arguments)
        return f"{before} {lark.text(form.name_prefix + name)} {call_id} {after}"

    def _arguments_by_name(self, calls: ToolCallConstraint) -> dict[str, str]:
        not_strict = set(calls.not_strict)
        return {
            name: self._arguments(calls.form, name, schema, name in not_strict)
            for name, schema in calls.schemas.items()
        }

    def _arguments(
        self, form: ToolFormat, name: str, schema: dict[str, Any], not_strict: bool
    ) -> str:
        """The grammar of a function's arguments. If not strict, it enforces what it can."""
        if not self._tries_each_function:
            return arguments_grammar(self._lark, form, schema)
        for lenient in (False, True) if not_strict else (False,):
            try:
                alone = Lark(self._lark.tokenizer)
                start = arguments_grammar(alone, form, schema, lenient=lenient)
                compile_grammar(alone.tokenizer, alone.finish(start))
                return arguments_grammar(self._lark, form, schema, lenient=lenient)
            except SCHEMA_ERRORS as error:
                if not not_strict:
                    raise GrammarError(f"the parameters of {name}: {error}") from error
        return arguments_grammar(self._lark, form, {"type": "object"})
