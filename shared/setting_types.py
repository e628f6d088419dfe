"""The types of settings whose flag or variable holds a list, or a JSON object."""

import json
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator
from pydantic_settings import NoDecode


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


JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(_from_json)]
Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_from_json_or_commas)]
OneOrSeveral = Annotated[str | None, BeforeValidator(_to_json)]  # read by `one_or_several`
