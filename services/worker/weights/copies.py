"""Copies of the weights off the device: one in pinned host memory, and private ones on disk."""

import contextlib
import ctypes
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.runtime.device import CpuDevice, Memory
from sluice.services.worker.weights.load import TensorReader, for_each_tensor, read_weights
from sluice.services.worker.weights.parameters import NO_VALUES, Parameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import count_threads, cut_into_pieces

# Pinning more at once would hold up the steps that run meanwhile. And each call takes milliseconds,
# so the thousands of experts' tensors share slabs.
SLAB_BYTES = 1 << 26
ALIGNMENT = 64


class HostCopy:
    """The weights in pinned host memory, from where they reach a card at the speed of its bus.

    The memory is pinned once, in slabs. A tensor lies in the pieces that are hashed.
    """

    def __init__(self, meta_params: Parameters) -> None:
        self.digest: str | None = None  # None unless it holds a whole set
        self._meta_params = meta_params
        self._device = meta_params.runtime.device
        self._chunks: dict[str, list[Memory]] = {}
        self._slabs: dict[str, list[Memory]] = {}  # that each tensor's chunks lie in
        self._tied: set[str] = set()  # the tensors that this set has no values for

    def begin(self) -> None:
        """Give up the present set, and pin the memory for another."""
        self.reserve()
        self.digest, self._tied = None, set(self._meta_params.ties)

    def reserve(self) -> None:
        """Pin the memory for a set, unless that is done."""
        if not self._chunks:
            ties = self._meta_params.ties
            what = "a copy of the weights in host memory"
            CpuDevice().require(self._meta_params.nbytes, what, "Free some.")
            self._pin([name for name in self._meta_params.named if name not in ties])

    def pieces(self, name: str) -> list[np.ndarray]:
        """Return the memory of a tensor as arrays of bytes, to read or to fill."""
        self._tied.discard(name)
        return [chunk.host_view(np.uint8) for chunk, _ in self._chunks_of(name)]

    def all_pieces(self) -> dict[str, list[np.ndarray]]:
        return {name: self.pieces(name) for name in self._meta_params.named.keys() - self._tied}

    def drop(self, name: str) -> None:
        """Leave a tensor out of this set. Only a tied one's memory is given back."""
        if name in self._meta_params.ties:
            self._tied.add(name)
            self._chunks.pop(name, None)
            self._slabs.pop(name, None)

    def fill(self, reader: TensorReader, digest: str) -> None:
        """Read a set of weights, whose digest is given, into host memory."""
        self.begin()
        read_weights(self._meta_params, reader, self.put)
        self.digest = digest

    def download(self, params: Parameters, digest: str) -> None:
        """Copy the device's weights, whose digest is given, to host memory."""

        def get(name: str) -> None:
            if params.is_tied(name):
                return None
            if params.named[name].is_packed:
                return self.put(name, params.download(name))
            self._tied.discard(name)
            for chunk, offset in self._chunks_of(name):
                self._device.copy(chunk.address, params.address(name) + offset, chunk.nbytes)

        self.begin()
        list(for_each_tensor(params, get))
        self._device.synchronize()
        self.digest = digest

    def upload(self, params: Parameters) -> None:
        """Copy the weights from host memory to the device."""
        for name in params.ties:
            params.set_tied(name, name in self._tied)
        for name, param in params.named.items():
            if params.is_tied(name):
                continue
            if param.is_packed:
                params.runtime.upload(param.tensor, self.tensor(name), param.offset)
                continue
            for chunk, offset in self._chunks_of(name):
                self._device.copy(params.address(name) + offset, chunk.address, chunk.nbytes)
        self._device.synchronize()

    def tensor(self, name: str) -> np.ndarray:
        if name in self._tied:
            return NO_VALUES
        chunks = [chunk.host_view(np.uint8) for chunk in self._chunks[name]]
        return np.concatenate(chunks).view(NUMPY_TYPES[self._meta_params.named[name].dtype])

    def free(self) -> None:
        self.digest, self._chunks, self._slabs = None, {}, {}

    def put(self, name: str, values: np.ndarray) -> None:
        self._tied.discard(name)
        for chunk, offset in self._chunks_of(name):
            ctypes.memmove(chunk.address, values.ctypes.data + offset, chunk.nbytes)

    def _chunks_of(self, name: str) -> Iterator[tuple[Memory, int]]:
        """Return a tensor's pinned chunks with their offsets. A tied one's are pinned now."""
        if name not in self._chunks:
            self._pin([name])
        chunks = self._chunks[name]
        return zip(chunks, accumulate((chunk.nbytes for chunk in chunks), initial=0), strict=False)

    def _pin(self, names: list[str]) -> None:
        """Lay these tensors' pieces end to end in new slabs."""
        sizes: list[int] = []
        places = []
        for name in names:
            for piece in cut_into_pieces(self._meta_params.named[name].nbytes):
                nbytes = piece.stop - piece.start
                if not sizes or sizes[-1] + nbytes > SLAB_BYTES:
                    sizes.append(0)
                places.append((name, len(sizes) - 1, sizes[-1], nbytes))
                sizes[-1] += -(-nbytes // ALIGNMENT) * ALIGNMENT
        with ThreadPoolExecutor(count_threads()) as threads:
            slabs = list(threads.map(self._device.pinned_beside_work, sizes))
        for name, number, start, nbytes in places:
            array = slabs[number].host_view(np.uint8)[start : start + nbytes]
            chunk = Memory(slabs[number].address + start, nbytes, array)
            self._chunks.setdefault(name, []).append(chunk)
            self._slabs.setdefault(name, []).append(slabs[number])


class DiskCopies:
    """Private copies of weights on disk: a folder for each digest, and a raw file a tensor."""

    def __init__(self, root: Path, meta_params: Parameters) -> None:
        self._root = root
        self._meta_params = meta_params
        self._unfinished: set[str] = set()

    def has(self, digest: str) -> bool:
        return (self._root / digest).is_dir()

    def begin(self) -> str:
        """Start an empty copy, and return its temporary name. `rename` or `discard` ends it."""
        self._unfinished.add(copy := f"unfinished-{uuid.uuid4().hex}")
        with self._discarding_on_error(copy):
            (self._root / copy).mkdir(mode=0o700, parents=True)
        return copy

    def put(self, copy: str, name: str, pieces: Iterable[np.ndarray]) -> None:
        """Write one tensor, in the served type."""
        path = self._root / copy / f"{name}.{self._meta_params.named[name].dtype}"
        try:
            with path.open("wb", buffering=0) as file:
                for piece in pieces:
                    rest = piece.reshape(-1).view(np.uint8).data
                    while rest:
                        rest = rest[file.write(rest) :]
        except OSError as error:
            raise self._cannot_copy(error) from error

    def write(self, pieces_of: Callable[[str], list[np.ndarray]], hurry: bool = True) -> str:
        """Write a copy of the weights, and return its temporary name. A tied tensor is empty."""

        def write(name: str) -> None:
            if pieces := [piece for piece in pieces_of(name) if piece.size]:
                self.put(copy, name, pieces)

        with self._discarding_on_error(copy := self.begin()), _threads(hurry) as threads:
            list(threads.map(write, self._meta_params.named))
        return copy

    def rename(self, copy: str, digest: str) -> None:
        shutil.rmtree(self._root / digest, ignore_errors=True)
        with self._discarding_on_error(copy):
            (self._root / copy).rename(self._root / digest)
        self._unfinished.discard(copy)

    def discard(self, copy: str) -> None:
        shutil.rmtree(self._root / copy, ignore_errors=True)
        self._unfinished.discard(copy)

    def drop(self, copy: str, name: str) -> None:
        for path in (self._root / copy).glob(f"{name}.*"):
            path.unlink()

    def reader(self, copy: str, writable: bool = False) -> TensorReader:
        """Return a reader that maps a copy's files.

        It raises OSError, KeyError or ValueError if a file is missing or of another size.
        """
        files = {path.stem: path for path in (self._root / copy).iterdir()}

        def read(name: str) -> np.ndarray:
            if name in self._meta_params.ties and name not in files:
                return NO_VALUES
            values = np.memmap(files[name], np.uint8, "r+" if writable else "r").view(np.ndarray)
            stored = NUMPY_TYPES[files[name].suffix[1:]]
            return values.view(stored).reshape(self._meta_params.named[name].shape)

        return read

    def prune(self, keep: Collection[str | None], hurry: bool) -> None:
        for folder in self._root.glob("*"):
            if folder.name not in keep and folder.name not in self._unfinished:
                with _threads(hurry) as threads:
                    threads.map(Path.unlink, list(folder.glob("*")))
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _discarding_on_error(self, copy: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard(copy)
            if isinstance(error, OSError):
                raise self._cannot_copy(error) from error
            raise

    def _cannot_copy(self, error: OSError) -> SluiceError:
        return SluiceError(f"Cannot copy the weights to {self._root}: {error.strerror}.")


def _threads(hurry: bool) -> ThreadPoolExecutor:
    """With no hurry, leave most cores to a commit and to the steps that follow it."""
    return ThreadPoolExecutor(count_threads() if hurry else -(-count_threads() // 4))
