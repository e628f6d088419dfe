"""A KV store in a folder: one file an entry, whose modification time is its last use.

It keeps no index, so replicas can share it and a crash leaves nothing to repair. It touches only
the subfolders that it names itself.

An entry's path is a plain string. pathlib interns every name, and some releases of Python 3.12
never free an interned string, so the process would grow with each block that it ever stored.
"""

import contextlib
import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from threading import Lock, Thread

import numpy as np

from sluice.services.cache_transfer.store import HEADER, VERSION, Store
from sluice.shared.errors import SluiceError

NAME = f"sluice-kv-v{VERSION}"
SLACK = 0.1  # the share of the size that one count frees, and that may be written until the next


class FolderStore(Store):
    """The Store for a --kv-store that is a path."""

    def __init__(self, folder: Path, size: int) -> None:
        self._root = folder / NAME
        self._size = size
        self._room = 0  # bytes that may be written before the folder is counted again
        self._lock = Lock()
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SluiceError(f"Cannot use {folder} as --kv-store: {error.strerror}.") from error
        self._empty_trash()

    def has(self, keys: list[bytes]) -> Iterable[bool]:
        return (os.path.exists(self._path(key)) for key in keys)

    def touch(self, keys: list[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):
            with contextlib.suppress(OSError):
                os.utime(self._path(key), ns=(now - age, now - age))

    def clear(self) -> None:
        """Empty the store with a rename, which takes the same short time at any size."""
        with contextlib.suppress(FileNotFoundError):
            self._root.rename(self._root.with_name(f"{NAME}-trash-{uuid.uuid4().hex}"))
        self._empty_trash()

    def _get(self, key: bytes, block: np.ndarray) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                if os.fstat(file.fileno()).st_size != HEADER.size + block.nbytes:
                    return b""
                header = file.read(HEADER.size)
                file.readinto(block.data)
                return header
        except FileNotFoundError:
            return None

    def _put(self, key: bytes, header: bytes, block: np.ndarray) -> None:
        path = self._path(key)
        unfinished = f"{path}.{uuid.uuid4().hex}"
        # No fsync: after a power cut, the checksum makes a torn entry a miss.
        with self._lock:
            if not self._make_room(len(header) + block.nbytes):
                return
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(os.path.dirname(path)).mkdir(exist_ok=True)
            try:
                with open(unfinished, "wb") as file:
                    file.write(header)
                    file.write(block.data)
                os.replace(unfinished, path)
            finally:
                _remove(unfinished)

    def _delete(self, key: bytes) -> None:
        _remove(self._path(key))

    def _path(self, key: bytes) -> str:
        return f"{self._root}/{key[:1].hex()}/{key.hex()}"

    def _make_room(self, nbytes: int) -> bool:
        if nbytes > self._size:
            return False
        if nbytes > self._room:
            self._room = max(nbytes, int(self._size * SLACK))
            self._shrink_to(self._size - self._room)
        self._room -= nbytes
        return True

    def _shrink_to(self, size: int) -> None:
        files = []
        for name in glob.iglob("*/*", root_dir=self._root):
            path = f"{self._root}/{name}"
            with contextlib.suppress(FileNotFoundError):  # another replica evicts too
                status = os.stat(path)
                files.append((status.st_mtime_ns, status.st_size, path))
        for _, nbytes, path in sorted(files, reverse=True):
            if (size := size - nbytes) < 0:
                _remove(path)

    def _empty_trash(self) -> None:
        for trash in self._root.parent.glob(f"{NAME}-trash-*"):
            Thread(target=shutil.rmtree, args=[trash, True], daemon=True).start()


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
