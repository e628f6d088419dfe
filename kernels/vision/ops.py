"""The ops that a vision tower is written over, besides its tensors' `+`, `*`, slices and reshapes.

They are the framework's own kernels, whose order of sums follows their shapes. So a tower takes one
tile at a time: every shape then follows from the tile, and its bits are the same under any load.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import numpy as np

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import DType, Runtime, Tensor


class TowerOps(ABC):
    """Eager ops in one floating-point type. Each allocates its result."""

    def __init__(self, runtime: Runtime, dtype: DType) -> None:
        self.runtime = runtime
        self.dtype = dtype

    def upload(self, values: np.ndarray) -> Tensor:
        """Copy an array of bytes, int32 or float32 to the device."""
        values = np.ascontiguousarray(values)
        tensor = self.runtime.empty(values.shape, cast(DType, values.dtype.name))
        self.runtime.device.copy(tensor.data_ptr(), values.ctypes.data, values.nbytes)
        return tensor

    def plain(self, weight: Tensor) -> Tensor:
        """Return a parameter as the framework's tensor. The CPU's op set packs matrices."""
        return weight.plain() if hasattr(weight, "plain") else weight

    @abstractmethod
    def describe(self) -> str:
        """Say what the results' bits depend on, besides the inputs and the device."""

    @abstractmethod
    def cast(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        """Convert a tensor, by default to the model's type."""

    @abstractmethod
    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate along the first axis."""

    @abstractmethod
    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        """Gather rows of a table, by flat indices."""

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor: ...

    @abstractmethod
    def gelu(self, x: Tensor, tanh: bool = True) -> Tensor: ...

    @abstractmethod
    def clip(self, x: Tensor, least: Tensor, most: Tensor) -> Tensor: ...

    @abstractmethod
    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Compute x * cos + (x with the halves of its axis -2 swapped) * sin, in fp32."""

    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None
    ) -> Tensor:
        """Attend from each query to all keys: [queries, heads, width] gives [queries, -1].

        A mask [queries, keys] is added to the scores.
        """

    @abstractmethod
    def put(self, target: Tensor, start: int, x: Tensor, add: bool = False) -> None:
        """Write or add x to a matrix's rows from `start` on, in place."""
