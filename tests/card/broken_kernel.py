"""A kernel that is wrong on purpose. Import it only once the interpreter has been chosen or not."""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.step.elementwise import BLOCK


@triton.jit
def gather_losing_a_quarter(
    out, source, indices, STRIDE: tl.constexpr, COLUMN: tl.constexpr, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + token * STRIDE + COLUMN).to(tl.int64)
    values = tl.load(source + index * WIDTH + column, column < WIDTH - WIDTH // 4, 0.0)
    tl.store(out + token * WIDTH + column, values, column < WIDTH)
