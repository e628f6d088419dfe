"""A model's parameters: it declares them by their checkpoint names, and they are filled later."""

import math
from dataclasses import dataclass

import numpy as np

from sluice.kernels.ops import Linear
from sluice.kernels.runtime.base import NUMPY_TYPES, DType, Runtime, Tensor


@dataclass(frozen=True)
class Slot:
    """Where one tensor of a checkpoint goes."""

    tensor: Tensor
    offset: int
    shape: tuple[int, ...]


class Parameters:
    def __init__(self, runtime: Runtime, dtype: DType) -> None:
        self.runtime = runtime
        self.dtype = dtype
        self.slots: dict[str, Slot] = {}
        self.ignored: set[str] = set()  # names that a checkpoint may have, and that go nowhere
        self.nbytes = 0

    def declare(self, shapes: dict[str, tuple[int, ...]]) -> Tensor:
        """One tensor that holds the named ones, stacked along their first axis."""
        first = next(iter(shapes.values()))
        shape = (sum(part[0] for part in shapes.values()), *first[1:])
        self.nbytes += math.prod(shape) * NUMPY_TYPES[self.dtype].itemsize
        tensor, offset = self._allocate(shape), 0
        for name, part in shapes.items():
            self.slots[name] = Slot(tensor, offset, part)
            offset += math.prod(part)
        return tensor

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        """Several linear layers on the same input, as one."""
        return Linear(
            self.declare({f"{name}.weight": (size, inputs) for name, size in outputs.items()}),
            self.declare({f"{name}.bias": (size,) for name, size in outputs.items()})
            if bias
            else None,
        )

    def address(self, name: str) -> int:
        slot = self.slots[name]
        return slot.tensor.data_ptr() + slot.offset * NUMPY_TYPES[self.dtype].itemsize

    def download(self, name: str) -> np.ndarray:
        values = np.empty(self.slots[name].shape, NUMPY_TYPES[self.dtype])
        self.runtime.device.copy(values.ctypes.data, self.address(name), values.nbytes)
        self.runtime.device.synchronize()
        return values

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return self.runtime.empty(shape, self.dtype)


class Census(Parameters):
    """Allocates nothing. A model built on it tells what it needs before any memory is taken."""

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return None
