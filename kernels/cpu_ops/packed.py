"""A weight as the matmul reads it: in panels, and in the narrowest type that loses nothing.

    weight [rows, inputs]  ─▶  [panels, inputs, rows of a panel]

The type follows the values, so an update to another precision changes it. Sums are in fp32
whatever it is, and it has no bearing on a result.
"""

import ctypes
import math
from collections.abc import Callable
from threading import Lock

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES, DType, OwnLayout, Runtime, Tensor

STRIP = 2  # a matmul's task has so many panels, and the last strip is filled up with zeros


class Packed(OwnLayout):
    """A weight matrix packed in panels, which can be written and read by rows."""

    def __init__(
        self,
        runtime: Runtime,
        shape: tuple[int, ...],
        dtype: DType,
        panel: int,
        on_move: Callable[[], object] = lambda: None,
    ) -> None:
        """`dtype` is that of the values which go in and come out: float32, FP8 or 4-bit codes."""
        self.shape = shape
        self.dtype = dtype
        self.stored: DType | None = None
        self.address = 0
        self._runtime = runtime
        self._panel = panel
        self._on_move = on_move  # called when addresses that were handed out no longer hold
        self._needs: dict[int, DType] = {}  # of each part that was written, by its first row
        self._lock = Lock()
        self._tensor: Tensor = None
        self._plain: Tensor = None

    def write(self, values: np.ndarray, first: int = 0) -> None:
        """Write rows from `first` on: one of the checkpoint's tensors that it is stacked from."""
        values = np.ascontiguousarray(values, NUMPY_TYPES[self.dtype]).reshape(-1, self.shape[1])
        needed = _narrowest(values) if self.dtype == "float32" else self.dtype
        with self._lock:
            self._needs[first] = needed
            stored = needed if len(set(self._needs.values())) == 1 else "float32"
            if stored != self.stored:
                self._convert(stored)
            if self._plain is not None:
                self._runtime.upload(self._plain, values, first * self.shape[1])
            if stored == "bfloat16":
                bits = values.view(np.uint16)[:, 1::2]
            else:
                bits = _bits(values.astype(NUMPY_TYPES[stored], copy=False))
            for rows, part in self._pieces(first, len(values)):
                rows[...] = bits[part].reshape(rows.shape)

    def read(self, first: int, count: int) -> np.ndarray:
        values = np.empty((count, self.shape[1]), self._panels().dtype)
        for rows, part in self._pieces(first, count):
            _bits(values)[part].reshape(rows.shape)[...] = rows
        return values.astype(NUMPY_TYPES[self.dtype], copy=False)

    def plain(self) -> Tensor:
        """Return an unpacked copy, which later writes keep up to date."""
        if self._plain is None:
            self._plain = self._runtime.tensor(self.read(0, self.shape[0]), self.dtype)
        return self._plain

    def _pieces(self, first: int, count: int) -> list[tuple[np.ndarray, slice]]:
        """View some rows as [panels, rows, inputs]: a ragged head, whole panels, a ragged tail."""
        panels, size, end = _bits(self._panels()).swapaxes(1, 2), self._panel, first + count
        head = min(end, first + -first % size)
        tail = max(head, end - end % size)
        return [
            (panels[a // size : -(-b // size), a % size :][:, : b - a], slice(a - first, b - first))
            for a, b in ((first, head), (head, tail), (tail, end))
            if a < b
        ]

    def _panels(self) -> np.ndarray:
        assert self.stored, "nothing has been written"
        return host_view(self._tensor, self.stored)

    def _convert(self, stored: DType) -> None:
        rows, inputs = self.shape
        panels = STRIP * -(-rows // (STRIP * self._panel))
        tensor = self._runtime.empty((panels, inputs, self._panel), stored)
        if len(self._needs) > 1:
            with np.errstate(all="ignore"):  # over rows that are still to be written
                host_view(tensor, stored)[...] = self._panels()
        else:
            _bits(host_view(tensor, stored))[-STRIP:] = 0
        self._tensor, self.stored, self.address = tensor, stored, tensor.data_ptr()
        self._on_move()


def host_view(tensor: Tensor, dtype: DType) -> np.ndarray:
    """View a CPU tensor as a NumPy array, which does not keep it alive."""
    kind, shape = NUMPY_TYPES[dtype], tuple(tensor.shape)
    memory = (ctypes.c_char * (math.prod(shape) * kind.itemsize)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), kind).reshape(shape)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _narrowest(values: np.ndarray) -> DType:
    used = np.bitwise_or.reduce(_bits(values), axis=None)
    if not used & 0xFFFF:
        return "bfloat16"
    with np.errstate(over="ignore"):
        in_half = not used & 0x1FFF and np.array_equal(values.astype(np.float16), values)
    return "float16" if in_half else "float32"
