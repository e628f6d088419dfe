"""Restates what zod and pydantic write in the JSON Schema keywords that llguidance implements."""

import re
from typing import Any

from sluice.services.gateway.text.grammar.string_formats import FORMATS, HEX

Schema = dict[str, Any]

FORMAT_PATTERNS = {
    f"uuid{n}": f"^{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}$"
    for n in range(1, 9)
}
WIDEST_BOUND = 10**18  # llguidance takes no bound far past this, such as a float32's
ANNOTATIONS = ("deprecated", "contentSchema", "discriminator")
NAME_KEYWORDS = {"type", "title", "description", "format", "pattern", "enum", "const"}
NAME_KEYWORDS |= {"minLength", "maxLength"}
LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
# How zod's patterns with look-aheads begin. The email's forbid a leading dot, and two in a row.
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
ZOD_FORMATS = {"duration": r"^P(?:(\d+W)|(?!.*W)", "hostname": r"^(?=.{1,253}\.?$)"}
EMAIL = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@"


def with_supported_keywords(schema: Schema) -> Schema | bool:
    """Changes one schema in place, after its subschemas. What cannot be enforced stays."""
    if schema.get("not") in ({}, True):
        return False
    for keyword in ANNOTATIONS:
        schema.pop(keyword, None)
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    for keyword, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(bound := schema.get(keyword), int | float) and bound * sign > WIDEST_BOUND:
            schema[keyword] = sign * WIDEST_BOUND
    _restate_string(schema)
    _restate_other_keys(schema)
    _restate_property_names(schema)
    if isinstance(branches := schema.get("anyOf"), list) and any(map(_is_number, branches)):
        # A reply that fits one branch fits the union: pydantic's Decimal is a number or such text.
        schema["anyOf"] = [b for b in branches if not _looks_around(b)]
    return schema


def _restate_string(schema: Schema) -> None:
    name, pattern = str(schema.get("format")), str(schema.get("pattern"))
    if "format" in schema and name not in FORMATS:  # an annotation, as JSON Schema has it
        del schema["format"]
        if name in FORMAT_PATTERNS:
            schema.setdefault("pattern", FORMAT_PATTERNS[name])
    if pattern.startswith(ZOD_EMAIL):
        schema["pattern"] = EMAIL + pattern.removeprefix(ZOD_EMAIL)
    elif name in ZOD_FORMATS and pattern.startswith(ZOD_FORMATS[name]):
        del schema["pattern"]  # it spells out the format, which is enforced


def _restate_other_keys(schema: Schema) -> None:
    """Restate `unevaluatedProperties` as `additionalProperties`, where they mean the same."""
    if "unevaluatedProperties" not in schema:
        return
    composed = any(key in schema for key in ("$ref", "allOf", "anyOf", "oneOf"))
    if not composed:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    elif isinstance(schema["unevaluatedProperties"], bool):  # if False, its parts are closed
        del schema["unevaluatedProperties"]


def _restate_property_names(schema: Schema) -> None:
    """A rule for an object's keys becomes `properties` or `patternProperties`."""
    names = schema.get("propertyNames")
    names = {} if names is True else names
    if not isinstance(names, dict) or names.keys() - NAME_KEYWORDS:
        return
    _restate_string(names := dict(names))
    rule = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    if names.get("type", "string") != "string":
        return
    if rule and (schema.get("properties") or schema.get("patternProperties")):
        return
    values = schema.get("additionalProperties", True)
    if rule.keys() in ({"enum"}, {"const"}):
        keys = rule["enum"] if "enum" in rule else [rule["const"]]
        schema["properties"] = {key: values for key in keys if isinstance(key, str)}
    elif pattern := _pattern_of(rule):
        schema["patternProperties"] = {pattern: values}
    elif rule:
        return
    if rule:
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _pattern_of(rule: Schema) -> str | None:
    if rule.keys() - {"format"} == {"pattern"}:  # zod spells a format out in a pattern
        return str(rule["pattern"])
    if rule.keys() == {"format"}:
        return f"^({FORMATS[rule['format']]})$"
    if rule and rule.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    return None


def _is_number(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "number"


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(LOOK_AROUND.search(str(schema.get("pattern", ""))))
