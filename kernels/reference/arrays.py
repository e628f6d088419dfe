"""NumPy arrays as Paddle tensors, for the ops on the CPU.

Paddle 3.3's `to_tensor` and `from_dlpack` leak two Python objects a call, in the constructor of
`Tensor`. The result of an op is made another way, so a step takes its tensors from `empty`.
"""

import ctypes

import numpy as np
import paddle

from sluice.kernels.runtime.base import Tensor


def to_paddle(values: np.ndarray) -> Tensor:
    """Copy an array into a Paddle tensor of the same shape and type."""
    values = np.ascontiguousarray(values)
    tensor = paddle.empty(values.shape, values.dtype)
    ctypes.memmove(tensor.data_ptr(), values.ctypes.data, values.nbytes)
    return tensor
