"""The pieces of a Lark grammar for llguidance: exact text, free text, and grammars within it.

Two facts shape them. A special token, such as <tool_call>, matches only by its id, and no text
matches it. And the lexer never goes back, so free text must be told which marker ends it.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from sluice.services.gateway.text.grammar.json_schema import closed_schema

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


class Lark:
    """A Lark grammar that is being written. Its methods return expressions to use in it."""

    def __init__(self, tokenizer: llguidance.LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self._rules: dict[str, str] = {}  # by name
        self._names: dict[tuple[str, str], str] = {}  # of what is defined, so that it is only once
        self._named: list[Grammar] = []
        self._texts: list[str] = []

    def finish(self, start: str) -> str:
        """The whole grammar, as llguidance takes it."""
        lines = [f"{name}: {body}" for name, body in ({"start": start} | self._rules).items()]
        if self._spells_a_special_token():
            lines.append(NO_FORCING)
        elif start.strip("() ") == "@part_0":
            return json.dumps({"grammars": self._named}, ensure_ascii=False)
        top = {"lark_grammar": "\n".join(lines)}
        return json.dumps({"grammars": [top, *self._named]}, ensure_ascii=False)

    def rule(self, body: str, kind: str = "rule", option: str = "") -> str:
        if (name := self._names.get((kind, body))) is None:
            name = self._names[kind, body] = f"{kind}_{len(self._rules)}"
            self._rules[name + option] = body
        return name

    def reserve(self) -> str:
        """Name a rule that may refer to itself. `define` gives its body."""
        name = f"rule_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def refer_to(self, grammar: Grammar) -> str:
        """Include a grammar that is kept apart, as a user's must be."""
        key = "part", json.dumps(grammar)
        if key not in self._names:
            self._names[key] = f"part_{len(self._named)}"
            self._named.append(grammar | {"name": self._names[key]})
        return "@" + self._names[key]

    def text(self, text: str) -> str:
        """An exact text, which is spelled in ordinary tokens."""
        self._texts.append(text)
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def marked(self, text: str) -> str:
        """An exact text, in which special tokens stand for themselves."""
        return self._joined(self._split(text))

    def free_text(self, without: Iterable[str] = (), body: str = ANY_TEXT) -> str:
        """A terminal for any text that fits `body`, and has none of some markers."""
        if markers := " | ".join(json.dumps(marker) for marker in dict.fromkeys(without) if marker):
            body += f" & ~({ANY_TEXT} ({markers}) {ANY_TEXT})"
        return self.terminal(body)

    def through(self, text: str, marker: str) -> str:
        """The terminal `text`, up to and including a marker."""
        parts = self._split(marker)
        if isinstance(parts[0], str):
            text += " " + self._joined([parts.pop(0)])
        if not parts:
            return self.lazy(text)
        return f"{self.terminal(text)} {self._joined(parts)}"

    def lazy(self, text: str) -> str:
        """A terminal that ends as soon as it can."""
        return self.rule(text, "lazy", "[lazy]")

    def _joined(self, parts: list[str | int]) -> str:
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else self.text(part) for part in parts
        )

    def _split(self, text: str) -> list[str | int]:
        """Cut a text at its special tokens, and put their ids in their place."""
        parts: list[str | int] = []
        for token in self.tokenizer.tokenize_str(text, parse_special=True):
            if self.tokenizer.is_special_token(token):
                spelling = self.tokenizer.decode_str([token])
                if spelling and spelling in text:
                    before, text = text.split(spelling, 1)
                    parts += [before, token]
        return [part for part in [*parts, text] if part != ""]

    def _spells_a_special_token(self) -> bool:
        """True if a grammar holds the text of a special token, and so must turn forcing off.

        Where a grammar leaves no choice of text, llguidance forces the tokenizer's ids for it. For
        the text of an added token, such as <think>, that is an id which no text matches, or EOS.
        Without forcing, the model spells the text in ordinary tokens.
        """
        text = json.dumps([self._named, self._texts], ensure_ascii=False).replace("\\", "")
        tokens = self.tokenizer.tokenize_str(" ".join(set(BRACKETED.findall(text))))
        return any(map(self.tokenizer.is_special_token, tokens))


def one_of(options: Collection[str]) -> str:
    """An expression for any of some others, of which an empty one stands for no text."""
    present = [option for option in dict.fromkeys(options) if option.strip()]
    if not present:
        return ""
    return f"({' | '.join(present)})" + ("" if all(map(str.strip, options)) else "?")


def regex(pattern: str) -> str:
    r"""A terminal for a user's regex. \d and \w are ASCII, as in a JSON schema's pattern."""
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def json_grammar(schema: Any, layout: dict[str, Any] = ONE_LINE) -> Grammar:
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return {"json_schema": {"x-guidance": layout} | closed_schema(schema)}


def user_grammar(grammar: str) -> Grammar:
    """A grammar in Lark or GBNF."""
    if not GBNF_RULE.search(grammar):
        return {"lark_grammar": grammar}

    def rewrite(part: re.Match[str]) -> str:
        """The converter takes no bar at the start of a line, and keeps `start` for the root."""
        if part["bar"]:
            return " |"
        return part[0] + "-rule" if part[0].replace("-rule", "") == "start" else part[0]

    return {"lark_grammar": gbnf_to_lark(GBNF_PART.sub(rewrite, grammar))}
