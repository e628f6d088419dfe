"""What the ops need from a tensor framework. `runtime_contract.py` checks an adapter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import ml_dtypes
import numpy as np

from sluice.kernels.runtime.device import Device

Tensor = Any  # the framework's own: contiguous, with .shape, .dtype and .data_ptr()
DType = Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "uint8"]
FP8: DType = "float8_e4m3fn"

NUMPY_TYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    FP8: np.dtype(ml_dtypes.float8_e4m3fn),
    "int32": np.dtype(np.int32),
    "uint8": np.dtype(np.uint8),
}


def numpy_type(tensor: Tensor) -> np.dtype:
    return NUMPY_TYPES[str(tensor.dtype).rpartition(".")[2]]


class Pointer:
    """A typed address in raw memory, which a Triton launch takes in place of a tensor."""

    def __init__(self, address: int, dtype: DType) -> None:
        self.address = address
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.address


class OwnLayout(ABC):
    """A weight matrix in an op set's own layout. It has no address, and is copied by whole rows."""

    shape: tuple[int, ...]

    @abstractmethod
    def write(self, values: np.ndarray, first: int = 0) -> None: ...

    @abstractmethod
    def read(self, first: int, count: int) -> np.ndarray: ...


class Graph(Protocol):
    """A captured CUDA graph."""

    def replay(self) -> None: ...


class Runtime(ABC):
    """A tensor framework's allocation, matmul, CUDA graphs and collectives, on one device."""

    name: Literal["paddle", "torch"]
    device: Device
    has_all_to_all = True

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: DType) -> Tensor: ...

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor: ...

    @abstractmethod
    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Write x [m, k] times the transpose of weight [n, k] into the memory of out [m, n]."""

    @abstractmethod
    def capture(self, launch: Callable[[], object]) -> Graph:
        """Capture in a CUDA graph what `launch` puts on the stream, without running it."""

    @abstractmethod
    def release_unused(self) -> None:
        """Return the framework's cached device memory to the driver."""

    @abstractmethod
    def join(self, rank: int, size: int, address: str) -> None:
        """Join a tensor-parallel group of `size` processes, which meet at rank 0's host:port."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> None:
        """Sum a tensor over the group's ranks, in place."""

    @abstractmethod
    def all_gather(self, out: Tensor, tensor: Tensor) -> None:
        """Lay the ranks' tensors end to end in the memory of `out`."""

    @abstractmethod
    def all_to_all(self, out: Tensor, tensor: Tensor) -> None:
        """Send the n-th equal part of a tensor's memory to rank n, and lay what comes in `out`."""

    def view(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """View the first elements of a flat tensor in another shape."""
        return tensor[: math.prod(shape)].view(list(shape))

    def upload(self, target: Tensor, values: np.ndarray, offset: int = 0) -> None:
        """Write values, converted to the tensor's type, from element `offset` on."""
        if isinstance(target, OwnLayout):
            return target.write(values, offset // target.shape[1])
        values = np.ascontiguousarray(values, numpy_type(target))
        assert offset + values.size <= math.prod(target.shape)
        address = target.data_ptr() + offset * values.itemsize
        self.device.copy(address, values.ctypes.data, values.nbytes)

    def tensor(self, values: np.ndarray, dtype: DType) -> Tensor:
        tensor = self.empty(values.shape, dtype)
        self.upload(tensor, values)
        return tensor

    def download(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, OwnLayout):
            return tensor.read(0, tensor.shape[0])
        values = np.empty(tuple(tensor.shape), numpy_type(tensor))
        self.device.copy(values.ctypes.data, tensor.data_ptr(), values.nbytes)
        self.device.synchronize()
        return values
