"""Builds one llguidance grammar from a request's structured outputs, tools and reasoning."""

import json
import re
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec import Struct

from sluice.services.gateway.inputs.options import StructuredOutputs
from sluice.services.gateway.text.grammar.json_schema import closed_schema
from sluice.services.gateway.text.parsers.formats import ReasoningFormat, ToolFormat
from sluice.shared.grammar.matcher import GrammarError, compile_grammar

ANY_TEXT = "/(?s:.*)/"
# JSON on one line, so that a model cannot spend its tokens on whitespace.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
NO_FORCING = '%llguidance {"no_forcing": true}'
BRACKETED = re.compile(r'<[^<>"]++>|\[[^][",]++]')  # how special tokens look: <think>, [INST]
GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)
GBNF_PART = re.compile(
    r""" "(?:\\.|[^"\\])*+"  |  \[(?:\\.|[^]\\])*+]  |  [\w-]++  # a string, a class or a name
    | (?:\s|\#.*+)++ (?P<bar>\|)?  # blanks and comments, with the bar after them
    """,
    re.VERBOSE,
)

Grammar = dict[str, Any]  # one item of llguidance's list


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
    """Writes a Lark grammar that refers by name to the user's own, each a grammar apart."""

    def __init__(
        self, tokenizer: llguidance.LLTokenizer, *, tries_each_function: bool = False
    ) -> None:
        """`tries_each_function` compiles each schema alone, which finds the one at fault."""
        self._tokenizer = tokenizer
        self._tries_each_function = tries_each_function
        self._rules: list[str] = []
        self._named: list[Grammar] = []

    def write(self, structure: ReplyStructure) -> str:
        options = []
        if structure.answer:
            options.append(self._refer_to(_answer_grammar(structure.answer)))
        if structure.calls:
            options += self._call_options(structure.calls, free_text=not structure.answer)
        if self._spells_a_special_token():
            self._rules.append(NO_FORCING)
        elif not structure.calls and not structure.reasoning:
            return json.dumps({"grammars": self._named}, ensure_ascii=False)
        start = f"start: {self._thought(structure)} ({' | '.join(options)})"
        top = {"lark_grammar": "\n".join([start, *self._rules])}
        return json.dumps({"grammars": [top, *self._named]}, ensure_ascii=False)

    def _spells_a_special_token(self) -> bool:
        """True if a grammar holds the text of a special token, and so must turn forcing off.

        Where a grammar leaves no choice of text, llguidance forces the tokenizer's ids for it. For
        the text of an added token, such as <think>, that is an id which no text matches, or EOS.
        Without forcing, the model spells the text in ordinary tokens.
        """
        text = json.dumps(self._named, ensure_ascii=False).replace("\\", "")
        tokens = self._tokenizer.tokenize_str(" ".join(set(BRACKETED.findall(text))))
        return any(map(self._tokenizer.is_special_token, tokens))

    def _thought(self, structure: ReplyStructure) -> str:
        if (form := structure.reasoning) is None:
            return ""
        rest = self._text_through(form.end) + r" /\n{1,3}/?"
        return rest if structure.reasoning_is_open else f"({self._literal(form.start)} {rest})?"

    def _call_options(self, calls: ToolCallConstraint, *, free_text: bool) -> list[str]:
        form, not_strict = calls.form, set(calls.not_strict)

        def literal(text: str) -> str:
            return self._literal(text, form.markers)

        functions = [
            f"{literal(form.before_name + name + form.before_arguments)} "
            + self._refer_to(self._arguments_grammar(name, schema, name in not_strict))
            for name, schema in calls.schemas.items()
        ]
        tail = literal(form.after_arguments + form.end)
        self._rules.append(f"call: ({' | '.join(functions)}) {tail}")
        rest = "call"
        if calls.parallel and form.between is not None:
            rest += f" ({literal(form.between + form.start)} call)*"
        self._rules.append(f"calls: {rest} {literal(form.closing)}")

        if calls.required or not free_text:
            return [f"{literal(form.opening + form.start)} calls"]
        if not form.start:
            return [f"{literal(form.optional_start)}? calls", r"/\s*[^{\s](?s:.*)/"]
        lead = self._text_through(form.opening or form.start)
        return [f"{lead} {literal(form.start) if form.opening else ''} calls", ANY_TEXT]

    def _arguments_grammar(self, name: str, schema: dict[str, Any], not_strict: bool) -> Grammar:
        """The grammar of a function's arguments. If not strict, it enforces what it can."""
        if not self._tries_each_function:
            return _json_grammar(schema, ONE_LINE)
        lenient = ONE_LINE | {"lenient": True, "coerce_one_of": True}
        for layout in (ONE_LINE, lenient) if not_strict else (ONE_LINE,):
            try:
                grammar = _json_grammar(schema, layout)
                compile_grammar(self._tokenizer, json.dumps({"grammars": [grammar]}))
                return grammar
            except (GrammarError, ValueError) as error:
                if not not_strict:
                    raise GrammarError(f"the parameters of {name}: {error}") from error
        return _json_grammar({"type": "object"}, ONE_LINE)

    def _text_through(self, marker: str) -> str:
        """Any text, up to and including the marker."""
        if (token := self._special_token(marker)) is not None:
            return f"{ANY_TEXT} <[{token}]>"
        name = f"text_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {ANY_TEXT} {json.dumps(marker)}")
        return name

    def _literal(self, text: str, markers: list[str] | None = None) -> str:
        """Lark for an exact text. An added token such as <tool_call> matches only by its id."""
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        tokens = [(part, self._special_token(part)) for part in parts if part]
        return " ".join(_quoted(part) if at is None else f"<[{at}]>" for part, at in tokens)

    def _special_token(self, text: str) -> int | None:
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        # A SentencePiece tokenizer may put a space first.
        if tokens and self._tokenizer.is_special_token(tokens[-1]):
            return tokens[-1] if self._tokenizer.decode_str(tokens[-1:]) == text else None
        return None

    def _refer_to(self, grammar: Grammar) -> str:
        self._named.append(grammar | {"name": f"part_{len(self._named)}"})
        return "@" + self._named[-1]["name"]


def _answer_grammar(answer: StructuredOutputs) -> Grammar:
    if answer.regex is not None:
        # \d and \w are ASCII, as in a JSON schema's pattern.
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(answer.regex, 'dw')}/"}
    if answer.choice is not None:
        # One terminal: as separate ones, a choice that begins another could cut it short.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_quoted, answer.choice))}
    if answer.grammar is not None:
        return {"lark_grammar": _as_lark(answer.grammar)}
    layout: dict[str, Any] = ONE_LINE
    if answer.disable_any_whitespace:
        layout = {"whitespace_flexible": False}
    elif answer.whitespace_pattern:
        layout = {"whitespace_pattern": answer.whitespace_pattern}
    schema = {"type": "object"} if answer.json is None else answer.json
    return _json_grammar(json.loads(schema) if isinstance(schema, str) else schema, layout)


def _as_lark(grammar: str) -> str:
    if not GBNF_RULE.search(grammar):
        return grammar

    def rewrite(part: re.Match[str]) -> str:
        """The converter takes no bar at the start of a line, and keeps `start` for the root."""
        if part["bar"]:
            return " |"
        return part[0] + "-rule" if part[0].replace("-rule", "") == "start" else part[0]

    return gbnf_to_lark(GBNF_PART.sub(rewrite, grammar))


def _json_grammar(schema: Any, layout: dict[str, Any]) -> Grammar:
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return {"json_schema": {"x-guidance": layout} | closed_schema(schema)}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
