"""The folder where a server keeps its files, which no two servers may share."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from sluice.shared.errors import SluiceError
from sluice.shared.private_files import private_file
from sluice.shared.settings import Settings


@contextlib.contextmanager
def claim_data_folder(settings: Settings) -> Iterator[Path]:
    """Make the folder and lock it. The lock dies with this process, so it is never stale."""
    folder = settings.data_folder
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(private_file(folder / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SluiceError(
                f"Another Sluice is using the data folder {folder}. "
                "Give this one its own with --data-dir."
            ) from error
        except OSError as error:
            raise SluiceError(
                f"Cannot use the data folder {folder}: {error.strerror}. "
                "Choose another with --data-dir."
            ) from error
        yield folder


def check_other_ports(settings: Settings) -> None:
    """Refuse to start with no key if the default data folder of another port has stored keys.

    A new --port means a new default folder, so the operator's keys would be left behind.
    """
    if settings.api_key or settings.data_dir or settings.database_url:
        return
    own = settings.data_folder
    if _needs_key(own) is not None:
        return
    for other in sorted(own.parent.glob("[0-9]*")):
        if other.name.isdigit() and _needs_key(other):
            raise SluiceError(
                f"The server of port {other.name} needs keys, but port {settings.port} has a data "
                f"folder of its own with none, and would answer anyone. To use those keys, give "
                f"--data-dir {other}. To serve with no key, run "
                f"`sluice keys open --port {settings.port}` once."
            )


def _needs_key(folder: Path) -> bool | None:
    """None if it never had a key, nor was opened. A server may be using it, at an older schema."""
    file = folder / "sluice.db"
    try:
        if not file.exists():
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
