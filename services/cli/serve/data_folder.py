"""The folder where a server keeps its files, which no two servers may share."""

import contextlib
import fcntl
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
