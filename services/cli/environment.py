"""Reading SLUICE_ENV_FILE, and refusing variables whose mistakes would leave a server open."""

import codecs
import difflib
import io
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

PREFIX, ENV_FILE = "SLUICE_", "SLUICE_ENV_FILE"
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
JOINED_LINE = re.compile(r"SLUICE_[A-Z_]+=")
PLACEHOLDER = re.compile(r"\$\{.*\}|\$[A-Z_]+")
SERVICE_LINK = re.compile(r"_(SERVICE_HOST|PORT)(_|$)")  # Kubernetes sets these for each Service

# Each variable that restricts a server, and the setting that makes its loss harmless.
RESTRICTING = {
    "SLUICE_API_KEY": "api_key",
    "VLLM_API_KEY": "api_key",
    "SLUICE_ADMIN_KEY": "admin_key",
    "SLUICE_ALLOWED_WEIGHT_SOURCES": "allowed_weight_sources",
    ENV_FILE: "api_key",
    "SLUICE_CONFIG": "api_key",
    "SLUICE_DATABASE_URL": "api_key",  # these two say where the stored keys are
    "SLUICE_DATA_DIR": "api_key",
}
KEY_WORDS = {"KEY", "KEYS", "TOKEN", "SECRET", "PASSWORD", "AUTH"}
OTHER_NAMES = {
    "SLUICE_DATABASE_URL": re.compile(r"SLUICE_(DB|DATABASE|POSTGRES)(_(UR[LI]|DSN|PATH))?"),
    "SLUICE_DATA_DIR": re.compile(r"SLUICE_DATA(_?(FOLDER|DIRECTORY|PATH|HOME|ROOT))?"),
    ENV_FILE: re.compile(r"SLUICE_(DOT_?)?ENV(_PATH)?"),
    "SLUICE_CONFIG": re.compile(r"SLUICE_CONF(IG)?(_(FILE|PATH|YAML))?"),
}
# How alike a name must be to one of those. Without our prefix it may well be another program's.
OWN_LIKENESS, OTHER_LIKENESS = 0.85, 0.92


def drop_service_link() -> None:
    """Unset the SLUICE_PORT=tcp://ADDRESS that Kubernetes sets for a Service named sluice."""
    if re.match(r"(tcp|udp|sctp)://", link := os.environ.get("SLUICE_PORT", "")):
        del os.environ["SLUICE_PORT"]
        problem = f"SLUICE_PORT={link} comes from a Kubernetes Service, and is ignored"
        print(f"Warning: {problem}, as are its other variables.", file=sys.stderr)


def read_env_file(known: Collection[str]) -> None:
    """Set the variables in the file that SLUICE_ENV_FILE names. Those that are set already stay."""
    if not (path := os.environ.get(ENV_FILE)):
        return
    values = {}
    for line, name, value in _assignments(path):
        if problem := _problem_of(name, value, known):
            raise SluiceError(f"{ENV_FILE}, {path}, line {line}: {problem}")
        values[name] = value
    for name, value in values.items():
        if value and not os.environ.get(name):
            os.environ[name] = os.fsdecode(value.encode())  # which any locale can hold


def check_variables(settings: Settings, known: Collection[str]) -> None:
    """Refuse an empty or misspelt variable that was to restrict the server. Warn of other typos."""
    for name, value in os.environ.items():
        upper = name.upper()  # Settings reads either case
        if upper in RESTRICTING:
            if not value and not _is_covered(upper, settings):
                raise SluiceError(f"{name} is set, but empty. Give it a value, or unset it.")
        elif upper not in known and not SERVICE_LINK.search(upper):
            meant = _restricting_variable_like(upper)
            if meant and not _is_covered(meant, settings):
                raise SluiceError(
                    f"Sluice does not read {name}. If it means {meant}, rename it; else unset it."
                )
            if upper.startswith(PREFIX):
                print(f"Warning: {_unknown(name, known)}", file=sys.stderr)


def _assignments(path: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, name and value. An error never quotes a line, which may be a secret."""
    from dotenv.parser import parse_stream

    try:
        data = Path(path).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise SluiceError(f"Cannot read {ENV_FILE}, {path}: {error}") from error
    if not text.strip():
        raise SluiceError(f"{ENV_FILE}, {path}, is empty.")
    for name, value, (source, line), failed in parse_stream(io.StringIO(text, newline=None)):
        line += source[: -len(source.lstrip()) or None].count("\n")  # blank lines before it
        if name is None and not failed and "\0" not in source:
            continue
        if name is None or value is None or "\0" in value or not NAME.fullmatch(name):
            raise SluiceError(f"{ENV_FILE}, {path}, line {line}: It should be NAME=VALUE.")
        yield line, name, value


def _problem_of(name: str, value: str, known: Collection[str]) -> str | None:
    upper = name.upper()
    if joined := JOINED_LINE.search(value):
        return f"{joined[0]} is inside the value of {name}. Give it a line of its own."
    if upper == ENV_FILE:
        return "One file cannot name another."
    if upper in RESTRICTING:
        if os.environ.get(name):
            return None
        if not value:
            return f"{name} is empty. Give it a value, or remove the line."
        if PLACEHOLDER.fullmatch(value):
            return f"{name} refers to another variable, but the file's values are not expanded."
    elif upper not in known:
        if upper.startswith(PREFIX):
            return _unknown(name, known)
        if meant := _closest(PREFIX + upper, OTHER_LIKENESS) or _restricting_variable_like(upper):
            return f"Sluice does not read {name}. Did you mean {meant}?"
    return None


def _is_covered(variable: str, settings: Settings) -> bool:
    own_setting = getattr(settings, variable.removeprefix(PREFIX).lower(), None)
    return bool(own_setting or getattr(settings, RESTRICTING[variable]))


def _restricting_variable_like(name: str) -> str | None:
    seems_own = difflib.get_close_matches(name[: len(PREFIX)], [PREFIX], 1, OWN_LIKENESS)
    if close := _closest(name, OWN_LIKENESS if seems_own else OTHER_LIKENESS):
        return close
    if name.startswith(PREFIX) and KEY_WORDS & set(name.split("_")):
        return "SLUICE_ADMIN_KEY" if "ADMIN" in name else "SLUICE_API_KEY"
    return next((meant for meant, other in OTHER_NAMES.items() if other.fullmatch(name)), None)


def _closest(name: str, likeness: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, RESTRICTING, 1, likeness)), None)


def _unknown(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name.upper(), known, 1, OWN_LIKENESS)
    return f"Sluice does not read {name}." + (f" Did you mean {close[0]}?" if close else "")
