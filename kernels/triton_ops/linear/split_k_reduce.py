"""Partial sums [splits, tokens, width], added in order into [tokens, width] in the model's type.

Ranks exchange that, which is a fraction of the bytes.
"""

import triton
import triton.language as tl

from sluice.kernels.ops import SplitKPartials
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.split_k import load_sums, splits_of

BLOCK = tl.constexpr(1024)


@triton.jit
def _total(out, sums, WIDTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = load_sums(sums + offset, inside, tl.num_programs(0) * WIDTH, SPLITS)
    tl.store(out + offset, total, inside)


class SplitKReducer:
    def __init__(
        self, runtime: Runtime, launch: Launcher, most_tokens: int, width: int, dtype: DType
    ) -> None:
        self._runtime = runtime
        self._launch = launch
        self._buffer = runtime.zeros([most_tokens * width], dtype)

    def __call__(self, sums: SplitKPartials) -> Tensor:
        if len(sums.shape) == 2:
            return sums
        _, tokens, width = sums.shape
        out = self._runtime.view(self._buffer, [tokens, width])
        grid = tokens, triton.cdiv(width, BLOCK.value)
        self._launch(_total, grid, out, sums, width, splits_of(sums))
        return out
