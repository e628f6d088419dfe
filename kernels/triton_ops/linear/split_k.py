"""Split-K partials: a product whose inputs were split among programs, as [splits, tokens, width].

Such a product is defined as its splits, each rounded to the model's type, added in order in fp32,
and rounded again. In a small step the kernel that reads it does the adding. That costs it next to
nothing, where the matmul's programs would have to wait for each other. In a large step one program
computes all of a tile's splits, and folds them in its registers.
"""

import triton
import triton.language as tl

from sluice.kernels.ops import SplitKPartials


@triton.jit
def load_partials(first, inside, split_size, SPLITS: tl.constexpr):
    """Load the splits and add them in order. The result is in fp32."""
    acc = tl.load(first, inside, 0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        first += split_size  # a multiple of it could overflow 32 bits
        acc += tl.load(first, inside, 0)
    return acc.to(first.dtype.element_ty).to(tl.float32)


def splits_of(partials: SplitKPartials | None) -> int:
    return 1 if partials is None or len(partials.shape) == 2 else int(partials.shape[0])
