"""Splits a service's arguments into flags and values, by the rules of vLLM's parser.

Those rules: underscores for hyphens, `--flag=value`, `--no-flag`, a unique start of a name, several
values for one flag, and `--flag.key value` for one key of a JSON flag.
"""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sluice.services.cli.vllm_table import RENAMED, SHORT
from sluice.shared.errors import SluiceError

Takes = Literal["nothing", "one", "several"]
Value = bool | str | list[str]
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}


@dataclass
class Argument:
    """One flag as it was given, under its full name."""

    flag: str
    keys: list[str]  # the path into a JSON flag, if it was dotted
    value: Value


def find_flag(spelled: str, known: Mapping[str, Takes]) -> Argument:
    """Return the flag that a spelling means. A switch's value is False for its `--no-` form."""
    name, *keys = spelled.split(".")
    name = SHORT.get(name, name.replace("_", "-"))
    names = [*known, *RENAMED, *(f"--no-{flag[2:]}" for flag in known if known[flag] == "nothing")]
    if name not in names:
        longer = [full for full in names if len(name) > 2 and full.startswith(name)]
        if len(longer) != 1:
            close = longer[:3] or difflib.get_close_matches(name, names, 1, cutoff=0.85)
            advice = f"Did you mean {' or '.join(close)}?" if close else "--help lists its flags."
            raise SluiceError(f"Sluice does not have {name}. {advice}")
        name = longer[0]
    flag, *inner = RENAMED.get(name, name).split(".")
    is_on = flag in known
    return Argument(flag if is_on else flag.replace("--no-", "--", 1), inner + keys, is_on)


def switch_value(switch: Argument, text: str) -> bool:
    if text.lower() not in TRUTH:
        raise SluiceError(f"{switch.flag} is a switch: it can only be true or false.")
    return TRUTH[text.lower()] == switch.value


def split(arguments: Iterable[str], known: Mapping[str, Takes]) -> list[Argument]:
    """Read a command line. MODEL comes back as --model."""
    words = deque(arguments)
    found: list[Argument] = []
    while words:
        word = re.sub(r"^-O(?=\d)", "-O=", words.popleft())
        if word == "--":
            return found + [Argument("--model", [], model) for model in words]
        if not word.startswith("-"):
            found.append(Argument("--model", [], word))
            continue
        spelled, equals, text = word.partition("=")
        found.append(argument := find_flag(spelled, known))
        takes = "one" if argument.keys else known[argument.flag]
        if takes == "nothing":
            if equals or (words and words[0].lower() in ("true", "false")):
                argument.value = switch_value(argument, text if equals else words.popleft())
        elif equals:
            argument.value = text
        elif argument.flag == "--hf-token" and (not words or words[0].startswith("-")):
            continue  # alone, it means the token that is saved
        elif not words:
            raise SluiceError(f"{spelled} needs a value.")
        else:
            values = [words.popleft()]
            while takes == "several" and words and not words[0].startswith("-"):
                values.append(words.popleft())
            argument.value = values if len(values) > 1 else values[0]
    return found


def merge(values: dict[str, Value], arguments: list[Argument]) -> None:
    """Put arguments into `values`, by flag. The last of a flag counts, with its dotted keys."""
    values.update({one.flag: one.value for one in arguments if not one.keys})
    for one in arguments:
        if one.keys:
            whole = inner = json_object(one.flag, values.get(one.flag, "{}"))
            for key in one.keys[:-1]:
                if not isinstance(inner.get(key), dict):
                    inner[key] = {}
                inner = inner[key]
            key, text = one.keys[-1], str(one.value)
            if key.endswith("+"):  # --flag.key+ a,b adds to a list
                earlier = inner.get(key[:-1])
                inner[key[:-1]] = (earlier if isinstance(earlier, list) else []) + text.split(",")
            else:
                inner[key] = _json_or_text(text)
            values[one.flag] = json.dumps(whole)


def json_object(flag: str, text: Value) -> dict[str, Any]:
    if not isinstance(value := _json_or_text(str(text)), dict):
        raise SluiceError(f"{flag} must be a JSON object, in single quotes for the shell.")
    return value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
