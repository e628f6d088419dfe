"""Refuses to start an open server on a new database, if the operator's keys are in another."""

import contextlib
import difflib
import os
import shlex
import sqlite3
from pathlib import Path

from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

SIMILARITY = 0.6  # of a mistyped name, as difflib measures it. "svr" has 0.67 with "srv"


def check_keys_not_left_behind(settings: Settings) -> None:
    """Raise if a new --port, or a typo in --data-dir or --database-url, would open the server."""
    if settings.api_key:
        return
    if settings.database_url:
        from sluice.services.gateway.db.engine import sqlite_file

        if file := sqlite_file(settings):  # PostgreSQL makes no database by itself
            _check_similar_paths(file.absolute(), "--database-url", settings.database_url)
    elif settings.data_dir:
        _check_similar_paths(settings.default_database, "--data-dir", str(settings.data_folder))
    else:
        _check_other_ports(settings)


def _check_other_ports(settings: Settings) -> None:
    own = settings.default_database
    if _needs_key(own) is not None:
        return
    for other in sorted(settings.data_folder.parent.glob("[0-9]*")):
        if other.name.isdigit() and _needs_key(other / own.name):
            raise SluiceError(
                f"The server of port {other.name} needs keys, but port {settings.port} has a data "
                f"folder of its own with none, and would answer anyone. To use those keys, give "
                f"--data-dir {other}. To serve with no key, run "
                f"`sluice keys open --port {settings.port}` once."
            )


def _check_similar_paths(file: Path, flag: str, value: str) -> None:
    if os.access(file, os.F_OK):
        return
    folder = file.parent
    one_level_off = [folder.parent / file.name, *(one / file.name for one in _entries(folder))]
    for other in (*_similar_paths(file), *one_level_off):
        with contextlib.suppress(SluiceError):  # it may be anyone's file, and of any kind
            if _needs_key(other):
                break
    else:
        return
    raise SluiceError(
        f"{flag} would make a new database, {file}, whose server would answer anyone, but {other} "
        f"needs keys. If you meant that one, correct {flag}. To serve with no key, run "
        f"`sluice keys open {flag} {shlex.quote(value)}` once."
    )


def _similar_paths(path: Path) -> list[Path]:
    """The existing paths that spell each missing part of `path` a little differently."""
    if os.access(path, os.F_OK):  # `exists` raises in a folder that is closed to us
        return [path]
    return [
        entry
        for parent in _similar_paths(path.parent)
        for entry in _entries(parent)
        if difflib.get_close_matches(path.name.lower(), [entry.name.lower()], cutoff=SIMILARITY)
    ]


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _needs_key(file: Path) -> bool | None:
    """Whether a SQLite database needs keys, or None if it never had one, nor was opened.

    A server may be using it at an older schema, so this migrates nothing.
    """
    try:
        if not file.is_file():
            return None
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if "api_keys" in tables and database.execute("SELECT 1 FROM api_keys").fetchone():
                return True
            if "access" not in tables:
                return None
            (needs_key,) = database.execute("SELECT needs_key FROM access").fetchone()
            return None if needs_key is None else bool(needs_key)
    except (sqlite3.Error, OSError) as error:
        raise SluiceError(
            f"Cannot tell whether {file} has keys: {error}. Choose a folder with --data-dir."
        ) from error
