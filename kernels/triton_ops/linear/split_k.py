"""Split-K partials: a product whose inputs were split among programs, as [splits, tokens, width].

The kernel that reads it adds the splits, always in the same order. That costs it next to nothing,
where the matmul's programs would have to wait for each other.
"""

import triton
import triton.language as tl

from sluice.kernels.ops import SplitKPartials


@triton.jit
def load_partials(first, inside, split_size, SPLITS: tl.constexpr):
    """Load the splits and add them in order, in fp32."""
    acc = tl.load(first, inside, 0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        first += split_size  # a multiple of it could overflow 32 bits
        acc += tl.load(first, inside, 0)
    return acc


def splits_of(partials: SplitKPartials | None) -> int:
    return 1 if partials is None or len(partials.shape) == 2 else int(partials.shape[0])
