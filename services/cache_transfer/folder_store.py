"""A store in a folder: one file an entry, with its time of last use as its modification time.

It keeps no index, so replicas can share it and a crash leaves nothing to repair. It touches only
the subfolders that it names itself.
"""

import contextlib
import os
import shutil
import time
import uuid
from itertools import takewhile
from pathlib import Path
from threading import Lock, Thread

import numpy as np

from sluice.services.cache_transfer.store import HEADER, VERSION, Store
from sluice.shared.errors import SluiceError

NAME = f"sluice-kv-v{VERSION}"
SLACK = 0.1  # the share of the size that one count frees, and that may be written until the next


class FolderStore(Store):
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

    def count(self, keys: list[bytes]) -> int:
        return sum(1 for _ in takewhile(lambda key: self._path(key).exists(), keys))

    def touch(self, keys: list[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):
            with contextlib.suppress(OSError):
                os.utime(self._path(key), ns=(now - age, now - age))

    def clear(self) -> None:
        """A rename, so that it takes the same short time at any size."""
        with contextlib.suppress(FileNotFoundError):
            self._root.rename(self._root.with_name(f"{NAME}-trash-{uuid.uuid4().hex}"))
        self._empty_trash()

    def _get(self, key: bytes, block: np.ndarray) -> bytes | None:
        try:
            with self._path(key).open("rb") as file:
                if os.fstat(file.fileno()).st_size != HEADER.size + block.nbytes:
                    return b""
                header = file.read(HEADER.size)
                file.readinto(block.data)
                return header
        except FileNotFoundError:
            return None

    def _put(self, key: bytes, header: bytes, block: np.ndarray) -> None:
        path = self._path(key)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
        # No fsync: after a power cut, the checksum makes a torn entry a miss.
        with self._lock:
            if not self._make_room(len(header) + block.nbytes):
                return
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            try:
                with unfinished.open("wb") as file:
                    file.write(header)
                    file.write(block.data)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def _delete(self, key: bytes) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._root / key[:1].hex() / key.hex()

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
        for path in self._root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):  # another replica evicts too
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        for _, nbytes, path in sorted(files, reverse=True):
            if (size := size - nbytes) < 0:
                path.unlink(missing_ok=True)

    def _empty_trash(self) -> None:
        for trash in self._root.parent.glob(f"{NAME}-trash-*"):
            Thread(target=shutil.rmtree, args=[trash, True], daemon=True).start()
