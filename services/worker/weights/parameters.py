"""A model's parameters: it declares them by their checkpoint names, and they are filled later."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import NUMPY_TYPES, DType, OwnLayout, Runtime, Tensor
from sluice.services.worker.weights.lora_parts import LoraParts
from sluice.services.worker.weights.renames import TensorNames
from sluice.shared.errors import SluiceError
from sluice.shared.model.quantization import Quantization
from sluice.shared.model.weight_formats import (
    FACTORS,
    ORDER,
    SCALE,
    SCALES,
    WIDE,
    FourBit,
    WeightFormat,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"  # a checkpoint may tie these
SCORE_HEAD = "score.weight"  # a classifier's, in place of the LM head
BESIDE_WEIGHTS = (f".weight{SCALE}", f".weight{ORDER}")  # no matmul reads these as its matrix
KV_SCALES = (".k_scale", ".v_scale")  # after a layer's attention, the scales of its KV in FP8
NO_VALUES = np.empty(0, np.float32)  # the content of a tensor that is tied to another


def is_weight_scale(name: str) -> bool:
    return name.endswith(f".weight{SCALE}")


def weight_of(name: str) -> str:
    """Return the name of the weight that a scale belongs to. Any other name stays as it is."""
    return name.removesuffix(SCALE) if is_weight_scale(name) else name


@dataclass(frozen=True)
class Parameter:
    """Where one named tensor of a checkpoint lies, within a device tensor that may fuse several."""

    tensor: Tensor
    offset: int
    shape: tuple[int, ...]
    dtype: DType = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_TYPES[self.dtype].itemsize

    @property
    def is_packed(self) -> bool:
        """True if it has a layout of its own, so only `upload` and `download` can reach it."""
        return isinstance(self.tensor, OwnLayout)


class Parameters:
    """Allocates a model's parameters as its layers declare them, and finds them by name."""

    def __init__(
        self, runtime: Runtime, dtype: DType, quantization: Quantization | None = None
    ) -> None:
        self.runtime = runtime
        self.dtype = dtype
        self.quantization = quantization
        self.named: dict[str, Parameter] = {}
        self.names = TensorNames()  # which finds those in a checkpoint or a push
        self.ties: dict[str, str] = {}  # a tensor that may share the memory of the one it names
        self.ignored_modules: list[str] = []  # how the names start of tensors that go nowhere
        self.widened: set[str] = set()  # never served in FP8, though a checkpoint may have them so
        self.four_bit: dict[str, FourBit] = {}  # the format of each weight that is served so
        self.same_order: dict[str, str] = {}  # with desc_act: the weight that each one runs with
        self.lora: LoraParts | None = None  # set before the model is built, to enable adapters
        self.nbytes = 0

    def declare(self, shapes: Mapping[str, tuple[int, ...]], dtype: DType | None = None) -> Tensor:
        """Allocate one tensor that holds the named ones, stacked along their first axis."""
        first, dtype = next(iter(shapes.values())), dtype or self.dtype
        shape = (sum(part[0] for part in shapes.values()), *first[1:])
        is_weight = len(shape) == 2 and not next(iter(shapes)).endswith(BESIDE_WEIGHTS)
        tensor, offset = (self._allocate_weight if is_weight else self._allocate)(shape, dtype), 0
        for name, part in shapes.items():
            self.named[name] = Parameter(tensor, offset, part, dtype)
            self.nbytes += self.named[name].nbytes
            offset += math.prod(part)
        return tensor

    def declare_tied(self, name: str, other: str) -> None:
        """Declare a weight that shares `other`'s memory while the checkpoint has none for it."""
        self.named[name], self.ties[name] = self.named[other], other

    def is_tied(self, name: str) -> bool:
        return name in self.ties and self.named[name] is self.named[self.ties[name]]

    def set_tied(self, name: str, tied: bool) -> None:
        """Tie a weight, or give it memory of its own. Graphs that read it go stale."""
        if tied == self.is_tied(name):
            return
        shared = self.named[self.ties[name]]
        if tied:
            self.named[name] = shared
            self.nbytes -= shared.nbytes
        else:
            self.declare({name: shared.shape}, shared.dtype)

    def linear(
        self, outputs: dict[str, int], inputs: int, bias: bool, wide: bool = False
    ) -> Linear:
        """Declare several linear layers on one input, fused. A wide one is never quantised."""
        weights = {f"{name}.weight": size for name, size in outputs.items()}
        if (format := None if wide else self._format_of(outputs)) is None:
            self.widened.update(weights)
        tensors = self._declare_in(format or WIDE, weights, inputs)
        weight = tensors[""]
        if isinstance(format, FourBit):
            weight = FourBitWeight(format, weight, *map(tensors.get, (SCALES, FACTORS, ORDER)))
            self._note_four_bit(format, weights)
        biases = {f"{name}.bias": (size,) for name, size in outputs.items()}
        return Linear(weight, self.declare(biases) if bias else None, tensors.get(SCALE))

    def address(self, name: str) -> int:
        param = self.named[name]
        return param.tensor.data_ptr() + param.offset * NUMPY_TYPES[param.dtype].itemsize

    def download(self, name: str) -> np.ndarray:
        if self.is_tied(name):
            return NO_VALUES
        if (param := self.named[name]).is_packed:
            return param.tensor.read(param.offset // param.shape[1], param.shape[0])
        values = np.empty(param.shape, NUMPY_TYPES[param.dtype])
        self.runtime.device.copy(values.ctypes.data, self.address(name), values.nbytes)
        self.runtime.device.synchronize()
        return values

    def _format_of(self, modules: Iterable[str]) -> WeightFormat | None:
        """Return the one format of modules that run as one, or None if they must be widened.

        Any of them can put all in FP8, but 4 bits take all of them.
        """
        if not (quantization := self.quantization):
            return WIDE
        formats = (quantization.format_of(*self.names.stored_modules(name)) for name in modules)
        if not quantization.four_bit:
            return next((format for format in formats if format != WIDE), WIDE)
        first, *others = set(formats)
        return None if others else first

    def _note_four_bit(self, format: FourBit, weights: Iterable[str]) -> None:
        firsts: dict[str, str] = {}  # by expert
        for name in weights:
            self.four_bit[name] = format
            if format.ordered:
                expert = "".join(re.findall(r"\.experts\.(\d+)\.", name))
                self.same_order[name] = firsts.setdefault(expert, name)

    def _declare_in(
        self, format: WeightFormat, weights: Mapping[str, int], inputs: int
    ) -> dict[str, Tensor]:
        """Declare the tensors that hold weights of so many rows, by what follows their names."""
        for name, rows in weights.items():
            if rows % format.alignment[0] or inputs % format.alignment[1]:
                raise SluiceError(f"{name} is {rows} by {inputs}, and {format.constraint}.")
        parts = {name: format.tensors(rows, inputs) for name, rows in weights.items()}
        return {
            suffix: self.declare(
                {name + suffix: own[suffix][0] for name, own in parts.items()}, cast(DType, dtype)
            )
            for suffix, (_, dtype) in next(iter(parts.values())).items()
        }

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.runtime.empty(shape, dtype)

    def _allocate_weight(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self._allocate(shape, dtype)


class MetaParameters(Parameters):
    """Parameters with shapes and types but no memory, as on PyTorch's meta device.

    A model built on them tells what it needs before any memory is taken.
    """

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return None
