"""Integer tables on the device, in one allocation, so that a step's writes travel together."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sluice.kernels.runtime.base import Pointer
from sluice.kernels.runtime.device import Device

ALIGNMENT = 32  # in elements


@dataclass(frozen=True)
class Table:
    """One int32 table's shape, and its place in the allocation."""

    offset: int
    shape: tuple[int, int]
    pointer: Pointer


class Tables:
    """The named tables, and the host's queue of writes, which the op set applies each step."""

    def __init__(self, device: Device, shapes: dict[str, tuple[int, int]]) -> None:
        sizes = [-(-math.prod(shape) // ALIGNMENT) * ALIGNMENT for shape in shapes.values()]
        device.require(4 * sum(sizes), "the row state", "Lower --max-num-seqs or --max-model-len.")
        self.memory = device.allocate(4 * sum(sizes))
        zeros = np.zeros(sum(sizes), np.int32)
        device.copy(self.memory.address, zeros.ctypes.data, zeros.nbytes)
        self._tables: dict[str, Table] = {}
        offset = 0
        for (name, shape), size in zip(shapes.items(), sizes, strict=True):
            pointer = Pointer(self.memory.address + 4 * offset, "int32")
            self._tables[name] = Table(offset, shape, pointer)
            offset += size
        self._starts: list[int] = []
        self._values: list[np.ndarray] = []

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def host_view(self, name: str) -> np.ndarray:
        table = self._tables[name]
        flat = self.memory.host_view(np.int32)[table.offset :]
        return flat[: math.prod(table.shape)].reshape(table.shape)

    def write(self, name: str, values: ArrayLike, row: int = 0, column: int = 0) -> None:
        """Queue consecutive values. A step's writes have no order, so they must not overlap."""
        table = self._tables[name]
        flat = np.asarray(values, np.int32).ravel()
        start = row * table.shape[1] + column
        assert start >= 0 and start + len(flat) <= table.shape[0] * table.shape[1], name
        self._starts.append(table.offset + start)
        self._values.append(flat)

    def write_each(self, names: list[str], values: np.ndarray, row: int, column: int) -> None:
        """Queue values[n] for the same place in the n-th of these tables, which have one shape."""
        rows, columns = self._tables[names[0]].shape
        assert 0 <= row < rows and 0 <= column <= columns - values.shape[1], names[0]
        self._starts += [self._tables[name].offset + row * columns + column for name in names]
        self._values += list(values)

    def distance(self, first: str, second: str) -> int:
        return self._tables[second].offset - self._tables[first].offset

    @property
    def has_writes(self) -> bool:
        return bool(self._starts)

    def take_writes(self) -> tuple[np.ndarray, np.ndarray]:
        """Empty the queue, and return the writes' indices in the allocation, and values."""
        lengths = np.array([len(values) for values in self._values], np.int32)
        values = np.concatenate(self._values)
        shifts = np.array(self._starts, np.int32) - (np.cumsum(lengths, dtype=np.int32) - lengths)
        self.discard_writes()
        return np.arange(len(values), dtype=np.int32) + np.repeat(shifts, lengths), values

    def apply_writes(self) -> None:
        """Make the queued writes, to tables that are in host memory."""
        indices, values = self.take_writes()
        self.memory.host_view(np.int32)[indices] = values

    def discard_writes(self) -> None:
        self._starts, self._values = [], []
