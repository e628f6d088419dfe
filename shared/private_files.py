"""Files that only their owner can read, whatever the umask and the mode of their folder."""

import contextlib
from pathlib import Path


def private_file(path: Path) -> Path:
    """Create the file if it is missing, and make it its owner's alone. Return its path."""
    # One that exists is never opened: closing it would drop this process's SQLite locks on it.
    with contextlib.suppress(FileExistsError):
        path.resolve().touch(0o600, exist_ok=False)
    make_private(path)
    return path


def make_private(path: Path) -> None:
    """Take away the group's and others' access to a file or a folder, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)
