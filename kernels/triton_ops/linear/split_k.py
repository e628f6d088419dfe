"""A product whose columns were split among programs, as [splits, tokens, width] in fp32.

The kernel that reads it adds the splits, always in the same order. That costs it next to nothing,
where the matmul's programs would have to wait for each other.
"""

import triton
import triton.language as tl

from sluice.kernels.ops import SplitKPartials


@triton.jit
def load_sums(first, inside, split_size, SPLITS: tl.constexpr):
    total = tl.load(first, inside, 0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        first += split_size  # a multiple of it could overflow 32 bits
        total += tl.load(first, inside, 0)
    return total


def splits_of(sums: SplitKPartials | None) -> int:
    return 1 if sums is None or len(sums.shape) == 2 else int(sums.shape[0])
