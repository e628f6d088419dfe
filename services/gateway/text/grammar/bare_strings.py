"""A JSON schema's rules for a string, as a terminal for text with no quotes and no escapes."""

import re

from sluice.services.gateway.text.grammar.lark import regex
from sluice.services.gateway.text.grammar.schema_keywords import Schema
from sluice.services.gateway.text.grammar.string_formats import FORMATS

ANY = "(?s:.*)"
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^]\\])*+]|.", re.DOTALL)


def bare_string(schema: Schema) -> str:
    least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    length = (
        "*" if not least and most is None else f"{{{least},{'' if most is None else int(most)}}}"
    )
    patterns = [f"(?s:.{length})"]
    if "format" in schema:
        patterns.append(FORMATS[schema["format"]])
    for part in (schema, *schema.get("allOf", [])):
        if "pattern" in part:
            patterns.append(whole_text_pattern(part["pattern"]))
    return " & ".join(map(regex, patterns))


def whole_text_pattern(pattern: str) -> str:
    """Restate a pattern that may match anywhere as one for a whole text, with no anchors."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return "|".join(
        "".join([*([] if parts[:1] == ["^"] else [ANY]), *_unanchored(parts)])
        + ("" if parts[-1:] == ["$"] else ANY)
        for parts in branches
    )


def _unanchored(parts: list[str]) -> list[str]:
    return parts[parts[:1] == ["^"] : len(parts) - (parts[-1:] == ["$"])]
