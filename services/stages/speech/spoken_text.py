"""Rewrites written text as a person would read it aloud, where espeak would read it otherwise."""

import calendar
import re
from collections.abc import Callable

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# A sign's unit and its hundredth, each as one and as several.
CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
UNITS = {
    **{"km/h": "kilometers per hour", "mph": "miles per hour", "km": "kilometers"},
    **{"cm": "centimeters", "mm": "millimeters", "kg": "kilograms", "mg": "milligrams"},
    **{"ml": "milliliters", "lb": "pounds", "lbs": "pounds", "oz": "ounces"},
    **{"ms": "milliseconds", "MB": "megabytes", "GB": "gigabytes", "TB": "terabytes"},
    **{"°C": "degrees Celsius", "°F": "degrees Fahrenheit"},
}
FRACTIONS = {
    **{"1/2": "one half", "1/3": "one third", "2/3": "two thirds"},
    **{"1/4": "one quarter", "3/4": "three quarters"},
}
SIGN = f"[{''.join(CURRENCIES)}]"
NUMBER = r"(?:\d+(?:,\d{2,3})*(?:\.\d+)?|\.\d+)"
SCALE = r"(?i:\s(?:thousand|[mb]illion|trillion)|bn|[kmbt])\b"
ALONE_BEFORE, ALONE_AFTER = r"(?<![\w/.,:=\u2013-])", r"(?![\w/\u2013-]|[.,:]\d)"


def _money(sign: str, amount: str, scale: str | None, low: str | None = None) -> str:
    unit, units, cent, cents = CURRENCIES[sign]
    whole, _, fraction = amount.partition(".")
    start = f"{_money(sign, low, None) if '.' in low else low} to " if low else ""
    if scale:
        start = f"{low} to " if low else ""
        return f"{start}{amount} {SCALES.get(scale.lower(), scale.strip())} {units}"
    if len(fraction) != 2:
        return f"{start}{amount} {unit if amount == '1' else units}"
    large = f"{whole or 0} {unit if whole == '1' else units}"
    small = f"{int(fraction)} {cent if int(fraction) == 1 else cents}"
    if not int(fraction):
        return start + large
    return start + (f"{large} and {small}" if whole.strip("0") else small)


def _measure(found: re.Match[str]) -> str:
    words = UNITS[found[2]]
    singular = re.sub(r"s\b", "", words, count=1)
    return f"{found[1]} {singular if found[1] == '1' else words}"


# A chunk may end inside a link's text, so each half of a link is taken out by itself.
MARKUP: list[Rule] = [
    (r"(?m)^ *\[[^\]\n]+\]: +<?(?:https?:|/).*$", " "),  # a link's definition
    (r"""\]\((?:[^()\s]|\([^()\s]*\))*(?:\s+["'][^\n]*?["'])?(?:\)|$)""", ""),  # its target
    (r"(?<=[^\W\d])\]\[[^\]\n]*\]|\[\^\w+\]", ""),  # its reference, and a footnote's
    (r"(?m)^\s*(?:[-*+] \[[ xX]\]|\#+|[-*+>])(?=\s)", " "),  # headings, bullets and quotes
    (r"(?m)^[ |:=*_-]*[=*_-]{3}[ |:=*_-]*$", " "),  # rules, and a table's
    (r"(?m)^\s*```\w*$", " "),  # a fence, with its language
    (r"`+|~~|(?<!\S)\*+(?=[^\s*])|(?<=[^\s*])\*+(?!\w)", " "),  # code and emphasis
    (r"</?(?:br|b|i|u|em|strong|p|sub|sup) ?/?>", " "),
    (r"(?m)^\s*\||\|\s*$", " "),
    (r"\s\|\s", ", "),  # a pause between a table's cells
    (r"\\(?=[$*_#()\[\]])", ""),
    (r"\bhttps?://(?:www\.)?", ""),
    (r"!?\[|\]", " "),  # Piper would read [[...]] as phonemes
    (r"[\x00-\x1f\x7f]", " "),  # espeak reads some of these as commands
]
ENGLISH: list[Rule] = [
    (r"(?<!\S)~(?=\W?\d)", "about "),
    (r"(?<=\d)/(?=(?:hour|day|night|week|month|year|person|user)\b)", " per "),
    (r"(?<!\S)#(?=\d+\b)", "number "),
    (
        rf"(?:\bUS)?({SIGN}) ?(?:({NUMBER})(?:[-\u2013]\1?| [-\u2013] \1))?({NUMBER})({SCALE})?\b",
        lambda m: _money(m[1], m[3], m[4], m[2]),
    ),
    (rf"{ALONE_BEFORE}({NUMBER}) ?({SIGN})", lambda m: _money(m[2], m[1], None)),
    (
        rf"{ALONE_BEFORE}([12]\d{{3}})-(0[1-9]|1[0-2])-([0-3]\d){ALONE_AFTER}",
        lambda m: f"{calendar.month_name[int(m[2])]} {int(m[3])}, {m[1]}",
    ),
    (r"(?<=\d)\u2013(?=\d)", " to "),
    (rf"{ALONE_BEFORE}(\d{{1,3}})-(\d{{1,3}}){ALONE_AFTER}", r"\1 to \2"),
    (rf"{ALONE_BEFORE}(?:{'|'.join(FRACTIONS)}){ALONE_AFTER}", lambda m: FRACTIONS[m[0]]),
    (rf"(?<![\w.,])({NUMBER}) ?({'|'.join(UNITS)})(?![\w/])", _measure),
    (rf"{ALONE_BEFORE}(\d\d?):00{ALONE_AFTER}(?= ?[aApP]\.?[mM]\b)", r"\1"),
    (rf"{ALONE_BEFORE}(\d\d?):0([1-9]){ALONE_AFTER}", r"\1 oh \2"),
]
# espeak knows each language's name for a sign, which most put after the number.
OTHER_LANGUAGES: list[Rule] = [(rf"({SIGN}) ?(\d+(?:[.,]\d+)*)", r"\2 \1")]


def spoken_text(text: str, language: str) -> str:
    """Take Markdown out of a text, and write out what is not read as it is written."""
    is_english = language.lower().partition("-")[0] == "en"
    for pattern, replacement in MARKUP + (ENGLISH if is_english else OTHER_LANGUAGES):
        text = re.sub(pattern, replacement, text)
    return re.sub(r" (?=[.,;:!?](?: |$))", "", " ".join(text.split()))
