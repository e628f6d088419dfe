"""Adding split-K partials [splits, tokens, width] in order, into [tokens, width].

Tensor-parallel ranks all-reduce that, in the model's type, which is a fraction of the bytes.
"""

import triton
import triton.language as tl

from sluice.kernels.ops import SplitKPartials
from sluice.kernels.runtime.base import DType, Runtime, Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of

BLOCK = tl.constexpr(1024)


@triton.jit
def _reduce(out, partials, WIDTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    acc = load_partials(partials + offset, inside, tl.num_programs(0) * WIDTH, SPLITS)
    tl.store(out + offset, acc, inside)


class SplitKReducer:
    """Adds split-K partials into a buffer of its own. A plain tensor passes through."""

    def __init__(
        self, runtime: Runtime, launch: Launcher, most_tokens: int, width: int, dtype: DType
    ) -> None:
        self._runtime = runtime
        self._launch = launch
        self._buffer = runtime.zeros([most_tokens * width], dtype)

    def __call__(self, partials: SplitKPartials) -> Tensor:
        if len(partials.shape) == 2:
            return partials
        _, tokens, width = partials.shape
        out = self._runtime.view(self._buffer, [tokens, width])
        grid = tokens, triton.cdiv(width, BLOCK.value)
        self._launch(_reduce, grid, out, partials, width, splits_of(partials))
        return out
