"""A tensor's bytes where they lie, in a file, in host memory or on a card, before they are read."""

import math
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sluice.kernels.runtime.device import Device
from sluice.shared.errors import SluiceError


class MappedFile(mmap.mmap):
    """A read-only mapping that keeps its file open, so that views of it can be read by the OS."""

    path: Path
    descriptor: int
    address: int

    @classmethod
    def as_array(cls, path: Path) -> np.ndarray:
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped.descriptor = path, os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped.descriptor)
        data = np.ndarray(len(mapped), np.uint8, mapped)
        mapped.address = data.ctypes.data
        return data

    def copy_out(self, target: np.ndarray, address: int) -> None:
        """Read mapped bytes with no page faults. A truncated file is an error, and no SIGBUS."""
        rest, place = target.data, address - self.address
        while rest:
            try:
                count = os.preadv(self.descriptor, [rest], place)
            except OSError as error:
                raise SluiceError(f"Cannot read {self.path}: {error.strerror}.") from error
            if not count:
                raise SluiceError(f"{self.path} was truncated while it was read.")
            rest, place = rest[count:], place + count


@dataclass(frozen=True)
class RawTensor:
    """A contiguous tensor, with the means to copy its bytes into host memory."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[np.ndarray, int], None]  # fills an array of bytes, from this offset on

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Wrap an array, which may be a view of a MappedFile."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        owner: object = data
        while isinstance(owner, np.ndarray):
            owner = owner.base

        def read(target: np.ndarray, offset: int) -> None:
            if isinstance(owner, MappedFile):
                owner.copy_out(target, data.ctypes.data + offset)
            else:
                target[:] = data[offset : offset + target.size]

        return cls(values.dtype, values.shape, read)

    @classmethod
    def at(cls, dtype: np.dtype, shape: tuple[int, ...], address: int, device: Device) -> Self:
        """Wrap memory that a device can copy from."""

        def read(target: np.ndarray, offset: int) -> None:
            device.copy(target.ctypes.data, address + offset, target.size)
            device.synchronize()

        return cls(np.dtype(dtype), tuple(shape), read)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, start: int, shape: tuple[int, ...]) -> "RawTensor":
        """Return the tensor of this shape that begins `start` bytes into this one."""
        return RawTensor(self.dtype, shape, lambda target, at: self.read(target, start + at))

    def to_array(self) -> np.ndarray:
        """Copy the tensor into an array of its own."""
        data = np.empty(self.nbytes, np.uint8)
        self.read(data, 0)
        return data.view(self.dtype).reshape(self.shape)
