"""All experts' weights as TMA reads them: [groups, 2, 8, inputs].

A thread of a product holds weight rows 8 apart. So in gate_up, a group is 8 rows of an expert's
gate and the same 8 of its up. Elsewhere it is just 16 rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import numpy_type
from sluice.kernels.runtime.device import Device
from sluice.shared.model.weight_formats import WIDE

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


def can_describe(device: Device, linear: Linear, experts: int, columns: int = 16) -> bool:
    """Tell whether the weights suit TMA, and have whole tiles of so many columns."""
    if device.capability[0] != 9 or linear.format != WIDE:
        return False
    rows, inputs = linear.weight.shape
    return numpy_type(linear.weight).itemsize == 2 and rows // experts % 16 == inputs % columns == 0


def describe_weights(
    linear: Linear, outputs: int, gated: bool, rows: int, columns: int
) -> TensorDescriptor:
    """Describe the stacked weights, to be fetched in tiles of so many rows and columns."""
    all_rows, inputs = linear.weight.shape
    groups, strides = all_rows // 16, [16 * inputs, 8 * inputs]
    if gated:
        groups, strides = (all_rows - outputs) // 8, [8 * inputs, outputs * inputs]
    return TensorDescriptor(
        linear.weight, [groups, 2, 8, inputs], [*strides, inputs, 1], [rows // 16, 2, 8, columns],
        gl.NVMMASharedLayout(128, 16, rank=4),
    )  # fmt: skip


@gluon.jit
def find_group(weight, expert, tile, sizes):
    """Find the first group of one of an expert's tiles of rows."""
    return (
        expert * (sizes.OUTPUTS // (4 if sizes.GATED else 16)) + tile * weight.block_type.shape[0]
    )


@gluon.jit
def fetch_weights(weight, buffer, barrier, group, step, wanted=True):
    """Start copying the step-th tile of columns. This counts as one arrival at the barrier."""
    target = buffer._reinterpret(weight.dtype, weight.block_type.shape, weight.layout)
    mbarrier.expect(barrier, weight.block_type.nbytes, wanted)
    corner = [group, 0, 0, step * buffer.shape[1]]
    tma.async_copy_global_to_shared(weight, corner, barrier, target, wanted)
