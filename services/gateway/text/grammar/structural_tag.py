"""Writes the grammar of a `structural_tag`: text in which tagged parts follow a schema.

vLLM takes two forms: `structures` with `triggers`, and xgrammar's tree of formats.
"""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sluice.services.gateway.text.grammar.arguments import arguments_grammar
from sluice.services.gateway.text.grammar.lark import Lark, one_of, regex, user_grammar
from sluice.services.gateway.text.parsers import formats

Count = Annotated[int, Meta(ge=0)]
Trigger = Annotated[str, Meta(min_length=1)]
STYLES = {
    "json": formats.HERMES,
    "qwen_xml": formats.QWEN3_CODER,
    "minimax_xml": formats.MINIMAX_M2,
    "deepseek_xml": formats.DEEPSEEK_V32,
    "glm_xml": formats.GLM47,
}


def _type_name(name: str) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "_", name.removesuffix("Format")).lower()


class BaseFormat(Struct, tag=_type_name, forbid_unknown_fields=True):
    """A node of the tree. Its class's name gives its `type`."""


class ConstStringFormat(BaseFormat):
    value: str


class JsonSchemaFormat(BaseFormat):
    json_schema: dict[str, Any] | bool
    style: str = "json"
    any_order: bool = False  # the schema's order is one of them
    max_whitespace_cnt: int | None = None  # we write at most one space


class AnyTextFormat(BaseFormat):
    excludes: list[str] = []
    max_chars: Count | None = None
    max_tokens: None = None


class RegexFormat(BaseFormat):
    pattern: str


class GrammarFormat(BaseFormat):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"


class SequenceFormat(BaseFormat):
    elements: Annotated[list[Format], Meta(min_length=1)]


class OrFormat(BaseFormat):
    elements: Annotated[list[Format], Meta(min_length=1)]


class TagFormat(BaseFormat):
    begin: str
    content: Format
    end: str | Annotated[list[str], Meta(min_length=1)]


class TriggeredTagsFormat(BaseFormat):
    triggers: Annotated[list[Trigger], Meta(min_length=1)]
    tags: Annotated[list[TagFormat], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[str] = []


class TagsWithSeparatorFormat(BaseFormat):
    tags: Annotated[list[TagFormat], Meta(min_length=1)]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class OptionalFormat(BaseFormat):
    content: Format


class PlusFormat(BaseFormat):
    content: Format


class StarFormat(BaseFormat):
    content: Format


class RepeatFormat(BaseFormat):
    content: Format
    min: Count
    max: Annotated[int, Meta(ge=-1)]  # -1 is no limit


Format = (
    ConstStringFormat | JsonSchemaFormat | AnyTextFormat | RegexFormat | GrammarFormat
    | SequenceFormat | OrFormat | TagFormat | TriggeredTagsFormat | TagsWithSeparatorFormat
    | OptionalFormat | PlusFormat | StarFormat | RepeatFormat
)  # fmt: skip


class TaggedSchema(Struct):
    """One of the older form's `structures`."""

    begin: str
    end: str
    schema: dict[str, Any] | None = None


class StructuralTag(Struct):
    """Either form."""

    format: Format | None = None
    structures: list[TaggedSchema] = []
    triggers: list[Trigger] = []


def structural_tag_grammar(lark: Lark, text: str) -> str:
    try:
        given = msgspec.json.decode(text, type=StructuralTag)
    except msgspec.DecodeError as error:
        raise ValueError(f"structural_tag is not valid or not supported: {error}") from error
    tags = [TagFormat(s.begin, JsonSchemaFormat(s.schema or {}), s.end) for s in given.structures]
    if bool(tags) == bool(given.format):
        raise ValueError("structural_tag needs either format, or structures and triggers")
    return FormatWriter(lark).write(given.format or TriggeredTagsFormat(given.triggers, tags), "")


class FormatWriter:
    """Writes a tree of formats."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def write(self, node: Format, end: str | None) -> str:
        """An expression for the node and then `end`, which free text needs to know where it stops.

        That is "" at the end of the reply, and None if what follows is no fixed text.
        """
        lark = self._lark
        match node:
            case ConstStringFormat():
                return lark.marked(node.value + (end or ""))
            case AnyTextFormat():
                length = "*" if node.max_chars is None else f"{{0,{node.max_chars}}}"
                return self._free_text(node.excludes, end, f"/(?s:.{length})/")
            case RegexFormat():
                return lark.through(regex(node.pattern), end) if end else regex(node.pattern)
            case SequenceFormat():
                return self._sequence(node.elements, end)
            case OrFormat():
                return one_of([self.write(element, end) for element in node.elements])
            case OptionalFormat():
                return one_of([self.write(node.content, end), lark.marked(end or "")])
            case TagFormat():
                ends = [node.end] if isinstance(node.end, str) else node.end
                rest = [self.write(node.content, own + (end or "") or end) for own in ends]
                return f"{lark.marked(node.begin)} {one_of(rest)}"
            case TriggeredTagsFormat():
                return self._triggered(node, end)
        return f"{self._self_ending(node)} {lark.marked(end or '')}"

    def _self_ending(self, node: Format) -> str:
        lark = self._lark
        if isinstance(node, GrammarFormat):
            return lark.refer_to(user_grammar(node.grammar))
        if isinstance(node, JsonSchemaFormat):
            if node.style not in STYLES:
                raise ValueError(f"a json_schema's style must be one of {', '.join(STYLES)}")
            schema = {} if node.json_schema is True else node.json_schema
            return arguments_grammar(lark, STYLES[node.style], schema)
        if isinstance(node, TagsWithSeparatorFormat):
            tag = lark.rule(one_of([self.write(tag, None) for tag in node.tags]))
            more = "" if node.stop_after_first else f"({lark.marked(node.separator)} {tag})*"
            return f"({tag} {more})" + ("" if node.at_least_one else "?")
        assert isinstance(node, PlusFormat | StarFormat | RepeatFormat)
        count = "+" if isinstance(node, PlusFormat) else "*"
        if isinstance(node, RepeatFormat):
            count = f"{{{node.min},{'' if node.max < 0 else node.max}}}"
        content = self.write(node.content, None)
        return f"({content}){count}" if content.strip() and count != "{0,0}" else ""

    def _sequence(self, elements: list[Format], end: str | None) -> str:
        """Write from the last element back, giving each the fixed text that begins the next."""
        parts: list[str] = []
        for element in reversed(elements):
            if isinstance(element, ConstStringFormat):
                end = element.value + (end or "") or end
                continue
            begin = element.begin if isinstance(element, TagFormat) else ""
            parts.append(self.write(replace(element, begin="") if begin else element, end))
            end = begin or None
        return " ".join([self._lark.marked(end or ""), *reversed(parts)])

    def _triggered(self, node: TriggeredTagsFormat, end: str | None) -> str:
        lark, without = self._lark, [*node.excludes, *node.triggers]
        first, later = [], []
        for tag in node.tags:
            if not (trigger := next(filter(tag.begin.startswith, node.triggers), "")):
                raise ValueError(f"the tag {tag.begin!r} begins with none of the triggers")
            rest = self.write(replace(tag, begin=tag.begin.removeprefix(trigger)), None)
            first.append(f"{lark.marked(trigger)} {rest}")
            later.append(f"{lark.through(lark.free_text([*without, end or '']), trigger)} {rest}")
        if node.stop_after_first:
            if node.at_least_one:
                return f"{one_of(first)} {lark.marked(end or '')}"
            called = f"{one_of(later)} {lark.marked(end or '')}"
            return one_of([called, self._free_text(without, end)])
        lead = one_of(first) if node.at_least_one else ""
        return f"{lead} {one_of(later)}* {self._free_text(without, end)}"

    def _free_text(self, without: list[str], end: str | None, body: str = "/(?s:.*)/") -> str:
        if end is None:
            raise ValueError(
                "free text must end the reply, or be followed by a tag or a fixed text"
            )
        text = self._lark.free_text([*without, end], body)
        return self._lark.through(text, end) if end else text
