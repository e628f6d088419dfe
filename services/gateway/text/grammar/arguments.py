"""Writes the grammar of a function's arguments, for the formats in which they are not JSON.

llguidance compiles a schema only to JSON. So the objects, lists and strings that a format spells
its own way are written here, and any value that it spells as JSON is left to llguidance.
"""

import json
from typing import Any

from sluice.services.gateway.text.grammar.bare_strings import (
    STRING_KEYWORDS,
    bare_string,
    whole_text_pattern,
)
from sluice.services.gateway.text.grammar.json_schema import closed_schema
from sluice.services.gateway.text.grammar.lark import ONE_LINE, Lark, one_of, regex
from sluice.services.gateway.text.grammar.schema_keywords import Schema
from sluice.services.gateway.text.grammar.schema_shapes import COUNTS, SchemaShapes
from sluice.services.gateway.text.parsers.formats import (
    LiteralArguments,
    TaggedArguments,
    ToolFormat,
)
from sluice.shared.grammar.matcher import compile_grammar

LENIENT = ONE_LINE | {"lenient": True, "coerce_one_of": True}
PYTHON_STRING = r"""/'([^'\\\n]|\\[\\'"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*'/"""
CONSTANTS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


def arguments_grammar(lark: Lark, form: ToolFormat, schema: Any, *, lenient: bool = False) -> str:
    """An expression for the arguments. If `lenient`, it leaves out what it cannot enforce."""
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    closed = closed_schema(schema)
    if isinstance(form.arguments, TaggedArguments):
        return TagWriter(lark, closed, lenient, form, form.arguments).arguments()
    if isinstance(form.arguments, LiteralArguments):
        return LiteralWriter(lark, closed, lenient, form.arguments).arguments()
    return lark.refer_to({"json_schema": {"x-guidance": LENIENT if lenient else ONE_LINE} | closed})


class ObjectWriter:
    """What the syntaxes share: which keys an object has, and in what order."""

    def __init__(self, lark: Lark, schema: Schema, lenient: bool) -> None:
        self._lark = lark
        self._root = schema
        self._layout = LENIENT if lenient else ONE_LINE
        self._shapes = SchemaShapes(schema, lenient)

    def _root_shapes(self) -> list[Schema]:
        if not (shapes := [s for s in self._shapes.of(self._root) if s["type"] == "object"]):
            raise ValueError("the schema allows no object")
        return shapes

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            schema = schema | {"$defs": self._root.get("$defs", {})}
        return self._lark.refer_to({"json_schema": {"x-guidance": self._layout} | schema})

    def _bare_string(self, shape: Schema) -> str:
        if "enum" in shape:
            return one_of(
                [self._lark.text(value) if value else "/(.{0})/" for value in shape["enum"]]
            )
        if len(shape.keys() & {*STRING_KEYWORDS, "allOf"}) > 1:
            # If no text fits them all, only a JSON grammar says so before a reply runs into it.
            compile_grammar(
                self._lark.tokenizer, json.dumps({"grammars": [{"json_schema": shape}]})
            )
        return bare_string(shape)

    def _members(
        self, shape: Schema, any_key: str, *, sort: bool = False
    ) -> list[tuple[str, Any, str]]:
        """List an object's keys, as terminals, each with its schema and how often it may stand."""
        lark, required = self._lark, shape.get("required", [])
        for keyword in shape.keys() & COUNTS:
            self._shapes.cannot_enforce(keyword)
        others = shape.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | shape.get("properties", {})
        names = list(dict.fromkeys([*shape.get("properties", {}), *required]))
        members = [
            (lark.text(name), properties[name], "" if name in required else "?")
            for name in (sorted(names, key=str.lower) if sort else names)
            if name in required or self._shapes.of(properties[name])
        ]
        if names:
            any_key += f" & ~({' | '.join(map(lark.text, names))})"
        for pattern, schema in shape.get("patternProperties", {}).items():
            matching = regex(whole_text_pattern(pattern))
            members.append((lark.terminal(f"{any_key} & {matching}"), schema, "*"))
            any_key += f" & ~{matching}"
        if others is not False:
            members.append((lark.terminal(any_key), others, "*"))
        return members


class TagWriter(ObjectWriter):
    """Writes arguments in XML-like tags: strings as they are, and other values as JSON."""

    def __init__(
        self, lark: Lark, schema: Schema, lenient: bool, form: ToolFormat, tags: TaggedArguments
    ) -> None:
        super().__init__(lark, schema, lenient)
        self._tags = tags
        # The parser could take any of these for a value's end.
        self._ends = [tags.value_end, tags.key_start, form.after_arguments.strip() or form.end]

    def arguments(self) -> str:
        lark, options = self._lark, []
        for shape in self._root_shapes():
            members = self._members(shape, r"""/[^<>"'\s]+/""")
            start = lark.marked(self._tags.key_start)
            options.append(" ".join(f"({start} {k} {self._value(s)}){n}" for k, s, n in members))
        return f'{one_of(options)} "\\n"?'

    def _value(self, schema: Any) -> str:
        """All that follows a key."""
        lark, tags, shapes = self._lark, self._tags, self._shapes.of(schema)
        if not shapes:
            raise ValueError("a required parameter can have no value")
        strings = [shape for shape in shapes if shape["type"] == "string"]
        others = [shape for shape in shapes if shape["type"] != "string"]
        options = []
        if strings:
            text = one_of([self._bare_string(shape) for shape in strings])
            if tags.string_start == tags.json_start and (nesting := _brackets(others)):
                text += rf" & ~/\s*[{nesting}](?s:.*)/"  # which the parser would read as JSON
            text = lark.free_text(self._ends, text) + (f" {lark.text(tags.pad)}?" * bool(tags.pad))
            start = lark.marked(tags.key_end + tags.string_start + tags.pad)
            options.append(f"{start} {lark.through(text, tags.value_end)}")
        if others:
            values = [self._json({"anyOf": others})]
            values += [lark.text(CONSTANTS[c][1]) for shape in others for c in _constants(shape)]
            start = lark.marked(tags.key_end + tags.json_start + tags.pad)
            options.append(f"{start} {one_of(values)} {lark.marked(tags.pad + tags.value_end)}")
        return lark.rule(f"{one_of(options)} {lark.marked(tags.after)}")


class LiteralWriter(ObjectWriter):
    """Writes arguments as Python's or Gemma's literals."""

    def __init__(self, lark: Lark, schema: Schema, lenient: bool, syntax: LiteralArguments) -> None:
        super().__init__(lark, schema, lenient)
        self._syntax = syntax
        self._rules: dict[str, str] = {}  # by schema, which may hold itself

    def arguments(self) -> str:
        return one_of([self._object(shape, top=True) for shape in self._root_shapes()])

    def _value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = name = self._lark.reserve()
            if not (shapes := self._shapes.of(schema)):
                raise ValueError("a required parameter can have no value")
            self._lark.define(name, one_of([self._shape(shape) for shape in shapes]))
        return self._rules[key]

    def _shape(self, shape: Schema) -> str:
        lark, kind = self._lark, shape["type"]
        if constants := _constants(shape):
            return one_of([lark.text(word) for each in constants for word in CONSTANTS[each]])
        if kind == "string":
            return self._string(shape)
        if kind == "object":
            return self._object(shape)
        return self._array(shape) if kind == "array" else self._json(shape)

    def _string(self, shape: Schema) -> str:
        lark, quote = self._lark, self._syntax.quote
        if quote:
            text = lark.free_text([quote], self._bare_string(shape))
            return f"{lark.marked(quote)} {lark.through(text, quote)}"
        if "enum" in shape:
            return one_of([self._quoted(value) for value in shape["enum"]])
        is_free = shape.keys().isdisjoint(STRING_KEYWORDS)
        return one_of([self._json(shape), *[PYTHON_STRING] * is_free])

    def _quoted(self, text: str) -> str:
        spellings = json.dumps(text, ensure_ascii=False), repr(text)
        return one_of([self._lark.text(spelling) for spelling in spellings])

    def _array(self, shape: Schema) -> str:
        first, rest = shape.get("prefixItems", []), shape.get("items", True)
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        if not self._shapes.of(rest):
            most = len(first) if most is None else min(most, len(first))
        first = (first or [rest])[:most]
        if most is not None and least > most:
            raise ValueError("an array's minItems is more than it can hold")
        items = ""
        if first and (most is None or most > len(first)):
            more = "" if most is None else most - len(first)
            items = f"(/, ?/ {self._value(rest)}){{{max(least - len(first), 0)},{more}}}"
        for index, item in reversed(list(enumerate(first))):
            items = f"({'/, ?/' * bool(index)} {self._value(item)} {items}){'?' * (index >= least)}"
        return f'"[" {items} "]"'

    def _object(self, shape: Schema, *, top: bool = False) -> str:
        lark, syntax = self._lark, self._syntax
        is_bare = top or syntax.quote  # a Python dict's keys have quotes
        any_key = r"""/[^\s"'<,:=(){}\[\]\\]+/""" if is_bare else r"""/[^"'\\\n]*/"""
        assign = lark.text(syntax.assign) if is_bare else "/: ?/"
        # From the last key back: all that may follow an earlier key, and all that may stand first.
        after, firsts = "", [""]
        for key, schema, count in self._members(shape, any_key, sort=syntax.sorts_keys)[::-1]:
            key = key if is_bare else lark.terminal(f""""\\"" {key} "\\"" | "'" {key} "'" """)
            member = lark.rule(f"{key} {assign} {self._value(schema)}")
            with_it = lark.rule(f"(/, ?/ {member}){count} {after}")
            first = f"{member} {with_it if count == '*' else after}"
            after, firsts = with_it, [first, *firsts] if count else [first]
        if top:  # whose opening bracket ends the call's header
            return f"{one_of(firsts)} {lark.text(syntax.closing)}"
        return f'"{{" {one_of(firsts)} "}}"'


def _constants(shape: Schema) -> list[bool | None]:
    """The values of a shape that is a boolean or null."""
    if shape["type"] == "boolean":
        return list(shape.get("enum", [True, False]))
    return [None] if shape["type"] == "null" else []


def _brackets(shapes: list[Schema]) -> str:
    types = {shape["type"] for shape in shapes}
    return "{" * ("object" in types) + r"\[" * ("array" in types)
