"""The types of settings that hold a list, a JSON object or a size such as 32k."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator
from pydantic_settings import NoDecode

UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
FIT_POOL = -1  # --max-model-len auto


def one_or_several(text: str | None) -> tuple[str, ...]:
    """Return the strings of a JSON list. Any other text is one value, commas and all."""
    if text is None:
        return ()
    try:
        return msgspec.json.decode(text, type=tuple[str, ...])
    except (msgspec.DecodeError, UnicodeError):
        return (text,)


def _from_json(value: object) -> object:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}; put JSON in single quotes for the shell") from error


def _from_json_or_commas(value: object) -> object:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return value.replace(",", " ").split()
    return _from_json(value)


def _to_json(value: object) -> object:
    return json.dumps(value) if isinstance(value, list | tuple) else value


def _from_size(value: object) -> object:
    size = isinstance(value, str) and re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value.strip())
    return int(Decimal(size[1]) * UNITS[size[2]]) if size else value


def _from_size_or_auto(value: object) -> object:
    return FIT_POOL if str(value).strip().lower() == "auto" else _from_size(value)


Tokens = Annotated[int | None, BeforeValidator(_from_size)]
TokensOrAuto = Annotated[int | None, BeforeValidator(_from_size_or_auto)]
JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(_from_json)]
Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_from_json_or_commas)]
OneOrSeveral = Annotated[str | None, BeforeValidator(_to_json)]  # read by `one_or_several`
