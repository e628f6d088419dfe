"""A JSON schema's rules for a string, as a terminal for text with no quotes and no escapes."""

import re

from sluice.services.gateway.text.grammar.lark import regex
from sluice.services.gateway.text.grammar.schema_keywords import HEX, Schema

ANY = "(?s:.*)"
LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = rf"(\d{{4}}-({DAY})|{LEAP_YEAR}-02-29)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
GROUP = HEX + "{1,4}"
# With `::`, an IPv6 address has up to seven groups in all.
SHORT_IPV6 = [
    (f"({GROUP}:){{{n}}}:" if n else "::") + (f"(({GROUP}:){{0,{6 - n}}}{GROUP})?" if n < 7 else "")
    for n in range(8)
]
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({HOURS})?|{HOURS}|\d+W)",
    "email": rf"{ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": "|".join([f"({GROUP}:){{7}}{GROUP}", *SHORT_IPV6]),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{HEX}{{2}})*",
}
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
    if "pattern" in schema:
        patterns.append(whole_text_pattern(schema["pattern"]))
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
