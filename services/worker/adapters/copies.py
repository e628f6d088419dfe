"""A replica's private copies of the adapters, in a folder for each digest.

They outlive the worker and the trainer's folder. A replica that has missed a load takes the copy of
a sibling on its machine, or else reads the source, and checks the digest either way.
"""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import msgspec
import numpy as np

from sluice.services.worker.adapters.packing import THREADS
from sluice.services.worker.adapters.peft import ADAPTER_FILE, PeftReader, read_peft_config
from sluice.services.worker.weights.checkpoint import read_safetensors
from sluice.services.worker.weights.finite import require_finite
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import ADAPTER_CONFIG, find_folder
from sluice.shared.protocol.control import Prepared
from sluice.shared.protocol.messages import KeepAdapters, WeightsStaged

log = logging.getLogger(__name__)

FILES = ADAPTER_CONFIG, ADAPTER_FILE
MOST_RETIRED = 8  # copies with no name or user here, for requests that are on their way
HASHED_BYTES = 1 << 22  # by one thread
UNFINISHED = "unfinished-"


class MissingAdapter(SluiceError):
    """An adapter's files are not there. On a network's file system they may still come."""


class AdapterCopies:
    """Makes, checks and prunes the copies, on a thread of its own."""

    def __init__(self, root: Path, reader: PeftReader) -> None:
        self._root = root
        self._reader = reader
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._sources: dict[str, str] = {}  # by digest
        self._staging: tuple[str, Future[WeightsStaged]] | None = None  # with its operation

    def keep(self, order: KeepAdapters) -> Future[WeightsStaged] | None:
        """Start on what the order stages, then on the copies that are lacking or not needed."""
        self._sources = {adapter.digest: adapter.source for adapter in order.adapters}
        if order.stage and (not self._staging or self._staging[0] != order.operation):
            work = self._thread.submit(self._answer, order.operation, order.stage)
            self._staging = order.operation, work
        if not order.stage:
            self._thread.submit(self._tidy, list(self._sources), order.in_use)
        return self._staging[1] if order.stage and self._staging else None

    def stage(self, source: str) -> str:
        """Copy an adapter and check it. Return its digest."""
        try:
            return self._copy(_find(source))
        except SluiceError as error:
            raise type(error)(f"Cannot load the adapter {source}. {error}") from error

    def find(self, digest: str, may_fetch: bool) -> Path:
        """Return the folder of a sound copy."""
        folder = self._root / digest
        if not (_has_digest(folder, digest) or (may_fetch and self._fetch_now(digest))):
            raise SluiceError("This replica has no copy of it, and its source has changed or gone.")
        return folder

    def _answer(self, operation: str, source: str) -> WeightsStaged:
        try:
            return WeightsStaged(Prepared(operation, self.stage(source)))
        except Exception as error:
            if not isinstance(error, SluiceError):
                log.exception("Staging an adapter failed")
            problem, is_missing = str(error) or repr(error), isinstance(error, MissingAdapter)
            return WeightsStaged(Prepared(operation, None, problem, is_missing))

    def _copy(self, source: Path, digest: str | None = None) -> str:
        """Everything is read from the copy, as the source may be written to meanwhile."""
        if not (source / ADAPTER_CONFIG).is_file():
            raise MissingAdapter(f"It has no {ADAPTER_CONFIG}.")
        read_peft_config(source)
        if not (source / ADAPTER_FILE).is_file():
            raise MissingAdapter(f"It has no {ADAPTER_FILE}. Sluice never unpickles a .bin file.")
        with self._unfinished(source) as copy:
            for name in FILES:
                shutil.copyfile(source / name, copy / name)
            self._reader.read(copy)
            for name, values in read_safetensors(copy / ADAPTER_FILE).items():
                require_finite(name, values)
            found = _digest(copy)
            if digest not in (None, found):
                raise SluiceError("It has changed.")
            if not _has_digest(self._root / found, found):
                shutil.rmtree(self._root / found, ignore_errors=True)
                copy.rename(self._root / found)
            os.utime(self._root / found)
        return found

    @contextlib.contextmanager
    def _unfinished(self, source: Path) -> Iterator[Path]:
        copy = self._root / f"{UNFINISHED}{uuid.uuid4().hex}"
        try:
            copy.mkdir(0o700, parents=True)
            yield copy
        except OSError as error:
            raise SluiceError(f"It cannot be copied to {self._root}: {error.strerror}.") from error
        except SluiceError as error:
            raise SluiceError(str(error).replace(str(copy), str(source))) from error
        finally:
            shutil.rmtree(copy, ignore_errors=True)

    def _fetch_now(self, digest: str) -> bool:
        return self._thread.submit(self._fetch, digest).result()

    def _fetch(self, digest: str) -> bool:
        sources = [str(folder) for folder in self._root.parent.glob(f"*/{digest}")]
        for source in filter(None, [*sources, self._sources.get(digest)]):
            with contextlib.suppress(SluiceError):
                return bool(self._copy(_find(source), digest))
        log.warning("The adapter %s has no copy here, and its source has changed or gone", digest)
        return False

    def _tidy(self, named: Collection[str], in_use: Collection[str]) -> None:
        for digest in named:
            if (self._root / digest).is_dir() or self._fetch(digest):
                os.utime(self._root / digest)  # so a copy is as old as the loss of its name
        others = [one for one in self._root.glob("*") if one.name not in {*named, *in_use}]
        others.sort(key=lambda one: one.stat().st_mtime_ns, reverse=True)
        for age, folder in enumerate(others):
            if age >= MOST_RETIRED or folder.name.startswith(UNFINISHED):
                shutil.rmtree(folder, ignore_errors=True)


def _find(source: str) -> Path:
    try:
        return find_folder(source, files=FILES)
    except SluiceError as error:
        raise MissingAdapter(str(error)) from error


def _digest(folder: Path) -> str:
    """Hash the tensors' file, and what of the config bears on the result."""
    data = np.memmap(folder / ADAPTER_FILE, np.uint8, "r")
    pieces = (
        data[start : start + HASHED_BYTES].data for start in range(0, len(data), HASHED_BYTES)
    )
    with ThreadPoolExecutor(THREADS) as threads:
        hashes = [one.digest() for one in threads.map(sha256, pieces)]
    return sha256(msgspec.msgpack.encode([read_peft_config(folder), hashes])).hexdigest()


def _has_digest(folder: Path, digest: str) -> bool:
    try:
        return _digest(folder) == digest
    except (SluiceError, OSError, ValueError):
        return False
