"""A model's parameters: it declares them by their checkpoint names, and they are filled later."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, DType, OwnLayout, Runtime, Tensor
from sluice.shared.errors import SluiceError
from sluice.shared.model.quantization import BLOCK, Quantization

SCALE = "_scale"  # after the name of a weight in FP8, the name of its scales
KV_SCALES = (".k_scale", ".v_scale")  # after a layer's attention, the scales of its KV in FP8
NO_VALUES = np.empty(0, np.float32)  # the content of a tensor that is tied to another


def is_weight_scale(name: str) -> bool:
    return name.endswith(f".weight{SCALE}")


def weight_of(name: str) -> str:
    """The weight that a scale belongs to. Any other tensor stands for itself."""
    return name.removesuffix(SCALE) if is_weight_scale(name) else name


@dataclass(frozen=True)
class Slot:
    """Where one tensor of a checkpoint goes."""

    tensor: Tensor
    offset: int
    shape: tuple[int, ...]
    dtype: DType = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_TYPES[self.dtype].itemsize

    @property
    def is_packed(self) -> bool:
        """Then it has no address, and only `upload` and `download` reach it."""
        return isinstance(self.tensor, OwnLayout)


class Parameters:
    def __init__(
        self, runtime: Runtime, dtype: DType, quantization: Quantization | None = None
    ) -> None:
        self.runtime = runtime
        self.dtype = dtype
        self.quantization = quantization
        self.slots: dict[str, Slot] = {}
        self.ties: dict[str, str] = {}  # a tensor that may share the slot of the one that it names
        self.ignored_modules: list[str] = []  # how the names start of tensors that go nowhere
        self.widened: set[str] = set()  # never served in FP8, though a checkpoint may have them so
        self.nbytes = 0

    def declare(self, shapes: Mapping[str, tuple[int, ...]], dtype: DType | None = None) -> Tensor:
        """One tensor that holds the named ones, stacked along their first axis."""
        first, dtype = next(iter(shapes.values())), dtype or self.dtype
        shape = (sum(part[0] for part in shapes.values()), *first[1:])
        is_weight = len(shape) == 2 and not is_weight_scale(next(iter(shapes)))
        tensor, offset = (self._allocate_weight if is_weight else self._allocate)(shape, dtype), 0
        for name, part in shapes.items():
            self.slots[name] = Slot(tensor, offset, part, dtype)
            self.nbytes += self.slots[name].nbytes
            offset += math.prod(part)
        return tensor

    def declare_tied(self, name: str, other: str) -> None:
        """A weight that is `other`, for as long as the loaded weights have no values for it."""
        self.slots[name], self.ties[name] = self.slots[other], other

    def is_tied(self, name: str) -> bool:
        return name in self.ties and self.slots[name] is self.slots[self.ties[name]]

    def set_tied(self, name: str, tied: bool) -> None:
        """Give such a weight memory of its own, or take it away. Graphs that read it go stale."""
        if tied == self.is_tied(name):
            return
        shared = self.slots[self.ties[name]]
        if tied:
            self.slots[name] = shared
            self.nbytes -= shared.nbytes
        else:
            self.declare({name: shared.shape}, shared.dtype)

    def linear(
        self, outputs: dict[str, int], inputs: int, bias: bool, wide: bool = False
    ) -> Linear:
        """Several linear layers on the same input, as one. A wide one is never served in FP8."""
        in_fp8 = self.quantization and not wide and not all(map(self.quantization.spares, outputs))
        weights = {f"{name}.weight": (size, inputs) for name, size in outputs.items()}
        if wide:
            self.widened.update(weights)
        biases = {f"{name}.bias": (size,) for name, size in outputs.items()}
        return Linear(
            self.declare(weights, FP8 if in_fp8 else None),
            self.declare(biases) if bias else None,
            self.declare(self._scale_shapes(weights), "float32") if in_fp8 else None,
        )

    def address(self, name: str) -> int:
        slot = self.slots[name]
        return slot.tensor.data_ptr() + slot.offset * NUMPY_TYPES[slot.dtype].itemsize

    def download(self, name: str) -> np.ndarray:
        if self.is_tied(name):
            return NO_VALUES
        if (slot := self.slots[name]).is_packed:
            return slot.tensor.read(slot.offset // slot.shape[1], slot.shape[0])
        values = np.empty(slot.shape, NUMPY_TYPES[slot.dtype])
        self.runtime.device.copy(values.ctypes.data, self.address(name), values.nbytes)
        self.runtime.device.synchronize()
        return values

    def _scale_shapes(self, weights: Mapping[str, tuple[int, int]]) -> dict[str, tuple[int, ...]]:
        blocks, shapes = self.quantization and self.quantization.blocks, {}
        for name, (lines, inputs) in weights.items():
            if blocks and (lines % BLOCK or inputs % BLOCK):
                raise SluiceError(
                    f"{name} is {lines} by {inputs}. Scales by block need multiples of {BLOCK}."
                )
            shapes[name + SCALE] = (lines // BLOCK, inputs // BLOCK) if blocks else (lines, 1)
        return dict(shapes)

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.runtime.empty(shape, dtype)

    def _allocate_weight(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self._allocate(shape, dtype)


class Census(Parameters):
    """Allocates nothing. A model built on it tells what it needs before any memory is taken."""

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return None
