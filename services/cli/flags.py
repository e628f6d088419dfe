"""Flags made from the fields of Settings. Typer only collects them; Settings checks them."""

import inspect
import json
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

METAVARS = {int: "INTEGER", float: "NUMBER", Path: "PATH"}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a Settings, with MODEL and a flag for each field."""

    def run(**values: Any) -> None:
        flags = {name: values.pop(name) for name in Settings.model_fields}
        command(read_settings(flags), **values)

    parameters = [_parameter(name, field) for name, field in Settings.model_fields.items()]
    parameters += list(inspect.signature(command).parameters.values())[1:]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = command.__doc__
    return run


def read_settings(flags: dict[str, Any]) -> Settings:
    """Build Settings. A flag beats its variable, which beats the default; None is no flag."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if name == "model":
            raise SluiceError(
                "MODEL is missing. Give a Hugging Face model name or a folder after the command, "
                "or set SLUICE_MODEL."
            ) from error
        source = _flag(name) if name in given else variable_of(name)
        raise SluiceError(f"{source} cannot be {problem['input']!r}. {problem['msg']}.") from error


def as_variables(settings: Settings) -> dict[str, str]:
    """Settings as a child's environment, which other users cannot read, unlike its flags."""
    return {variable_of(name): _as_text(value) for name, value in settings}


def _as_text(value: object) -> str:
    if value is None:
        return ""  # which counts as unset, and hides a variable that a child would inherit
    return json.dumps(value) if isinstance(value, dict | tuple) else str(value)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    annotation: Any = str | None
    if name == "model":
        default = typer.Argument(None, metavar="MODEL", help=field.description, show_default=False)
    elif field.annotation is bool:
        annotation = bool | None
        on, off = _flag(name), _flag(f"no_{name}")
        text = f"{field.description} Default: {'on' if field.default else 'off'}."
        default = typer.Option(None, f"{on}/{off}", help=text, show_default=False)
    else:
        text = field.description or ""
        if field.default not in (None, "", (), {}):
            text += f" Default: {_as_text(field.default)}."
        default = typer.Option(
            None, _flag(name), metavar=_metavar(field), help=text, show_default=False
        )
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _metavar(field: FieldInfo) -> str:
    options = typing.get_args(field.annotation)
    if typing.get_origin(field.annotation) is Literal:
        return "|".join(options)
    if typing.get_origin(field.annotation) in (dict, tuple):
        return "JSON"
    plain: Any = options[0] if options else field.annotation
    return METAVARS.get(plain, "TEXT")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "SLUICE_" + name.upper()
