"""Copies of the weights off the device: one in pinned host memory, and private ones on disk."""

import ctypes
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.runtime.device import CpuDevice, Memory
from sluice.services.worker.weights.load import TensorReader, for_each_tensor, read_weights
from sluice.services.worker.weights.parameters import NO_VALUES, Parameters
from sluice.shared.errors import SluiceError

PIECE_BYTES = 1 << 26  # pinning more at once would hold up the steps that run meanwhile


class HostCopy:
    """From here the weights reach a card at the speed of its bus. The memory is pinned once."""

    def __init__(self, census: Parameters) -> None:
        self.digest: str | None = None  # None unless it holds a whole set
        self._census = census
        self._device = census.runtime.device
        self._pieces: dict[str, list[Memory]] = {}
        self._tied: set[str] = set()  # the tensors that this set has no values for

    def fill(self, source: TensorReader) -> str:
        self._prepare_to_overwrite()
        self.digest = read_weights(self._census, source, self._put)
        return self.digest

    def download(self, params: Parameters, digest: str) -> None:
        def get(name: str) -> None:
            if params.is_tied(name):
                return None
            if params.slots[name].is_packed:
                return self._put(name, params.download(name))
            self._tied.discard(name)
            for piece, offset in self._spans(name):
                self._device.copy(piece.address, params.address(name) + offset, piece.nbytes)

        self._prepare_to_overwrite()
        list(for_each_tensor(params, get))
        self._device.synchronize()
        self.digest = digest

    def upload(self, params: Parameters) -> None:
        for name in params.ties:
            params.set_tied(name, name in self._tied)
        for name, slot in params.slots.items():
            if params.is_tied(name):
                continue
            if slot.is_packed:
                params.runtime.upload(slot.tensor, self.tensor(name), slot.offset)
                continue
            for piece, offset in self._spans(name):
                self._device.copy(params.address(name) + offset, piece.address, piece.nbytes)
        self._device.synchronize()

    def tensor(self, name: str) -> np.ndarray:
        if name in self._tied:
            return NO_VALUES
        pieces = [piece.host_view(np.uint8) for piece in self._pieces[name]]
        return np.concatenate(pieces).view(NUMPY_TYPES[self._census.slots[name].dtype])

    def free(self) -> None:
        self.digest, self._pieces = None, {}

    def _put(self, name: str, values: np.ndarray) -> None:
        self._tied.discard(name)
        for piece, offset in self._spans(name):
            ctypes.memmove(piece.address, values.ctypes.data + offset, piece.nbytes)

    def _prepare_to_overwrite(self) -> None:
        if not self._pieces:
            what = "a copy of the weights in host memory"
            CpuDevice().require(self._census.nbytes, what, "Free some.")
        self.digest, self._tied = None, set(self._census.ties)

    def _spans(self, name: str) -> Iterator[tuple[Memory, int]]:
        nbytes = self._census.slots[name].nbytes
        offsets = range(0, nbytes, PIECE_BYTES)
        if name not in self._pieces:
            sizes = (min(PIECE_BYTES, nbytes - offset) for offset in offsets)
            self._pieces[name] = [self._device.pinned_beside_work(size) for size in sizes]
        return zip(self._pieces[name], offsets, strict=True)


class DiskCopies:
    """A folder for each set of weights, named by its digest, with a file of raw bytes a tensor."""

    def __init__(self, root: Path, census: Parameters) -> None:
        self._root = root
        self._census = census

    def has(self, digest: str) -> bool:
        return (self._root / digest).is_dir()

    def write(self, source: TensorReader) -> str:
        """Return the copy's temporary name.

        Only the kernel reads the source's bytes. So if a trainer truncates a mapped checkpoint
        meanwhile, that is an error here, where reading it ourselves would be a SIGBUS.
        """
        folder = self._root / f"unfinished-{uuid.uuid4().hex}"

        def write(name: str) -> None:
            if not (values := source(name)).size:
                return
            with (folder / f"{name}.{values.dtype}").open("wb", buffering=0) as file:
                rest = values.reshape(-1).view(np.uint8).data
                while rest:
                    rest = rest[file.write(rest) :]

        try:
            folder.mkdir(mode=0o700, parents=True)
            list(for_each_tensor(self._census, write))
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError):
                problem = f"Cannot copy the weights to {self._root}: {error.strerror}."
                raise SluiceError(problem) from error
            raise
        return folder.name

    def rename(self, copy: str, digest: str) -> None:
        shutil.rmtree(self._root / digest, ignore_errors=True)
        (self._root / copy).rename(self._root / digest)

    def drop(self, copy: str, name: str) -> None:
        for path in (self._root / copy).glob(f"{name}.*"):
            path.unlink()

    def source(self, copy: str, writable: bool = False) -> TensorReader:
        """It raises OSError, KeyError or ValueError if a file is missing or of another size."""
        files = {path.stem: path for path in (self._root / copy).iterdir()}

        def read(name: str) -> np.ndarray:
            if name in self._census.ties and name not in files:
                return NO_VALUES
            values = np.memmap(files[name], np.uint8, "r+" if writable else "r").view(np.ndarray)
            stored = NUMPY_TYPES[files[name].suffix[1:]]
            return values.view(stored).reshape(self._census.slots[name].shape)

        return read

    def prune(self, keep: Collection[str | None]) -> None:
        for folder in self._root.glob("*"):
            if folder.name not in keep:
                shutil.rmtree(folder, ignore_errors=True)
