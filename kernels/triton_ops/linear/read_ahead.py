"""Fetching the start of the next weight into the L2 cache, as a matmul of few tokens ends.

The next matmul cannot start before this one has left shared memory, and the card's memory would
idle until then. Its programs all sweep their columns at once, so its start is the first columns of
every split of every row. Whole rows would be evicted before their turn. No result depends on this.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Pointer, Tensor, numpy_type
from sluice.kernels.triton_ops.linear.tuning import MatmulTile

MOST_BYTES, GRAIN = 12 << 20, 256
MOST_TOKENS = 128  # more are not bound by memory...
MOST_OVER_ATTENTION = 8  # ...and the KV of more would evict what was fetched before it is read


class Pieces(NamedTuple):
    """Equal pieces of memory, evenly spaced. Sizes are in bytes."""

    first: Pointer
    number: int
    spacing: int
    size: int


class ReadAhead:
    """Learns which weight follows which, from the passes before those that are captured last."""

    def __init__(self) -> None:
        # By a weight's address: the next one, its pieces, and the launches from one to the other.
        self._following: dict[int, tuple[Tensor, Pieces, int]] = {}
        self._last = 0, 0

    def after(self, weight: Tensor, tile: MatmulTile, launches: int) -> Pieces | None:
        """Note that a weight is read after so many launches, and return what to fetch next."""
        number = weight.shape[0] * tile.splits * tile.folds
        spacing = weight.shape[0] * weight.shape[1] * numpy_type(weight).itemsize // number
        size = min(spacing, MOST_BYTES // number // GRAIN * GRAIN)
        own = Pieces(Pointer(weight.data_ptr(), "int32"), number if size else 0, spacing, size)
        self._following[self._last[0]] = weight, own, launches - self._last[1]
        self._last = weight.data_ptr(), launches
        if tile.tokens > MOST_TOKENS:
            return None
        _, pieces, distance = self._following.get(weight.data_ptr(), (weight, own, 0))
        is_wanted = own.number and (distance <= 2 or tile.tokens <= MOST_OVER_ATTENTION)
        return pieces if is_wanted else pieces._replace(number=0)


@triton.jit
def fetch_ahead(first, number, spacing, size, thread):
    """Fetch `Pieces`, dealt out over all programs' threads."""
    threads = thread.shape[0] * tl.num_programs(0)
    for start in range(tl.program_id(0), number, threads):
        piece = start + thread * tl.num_programs(0)
        fetch(first + piece.to(tl.int64) * (spacing // 4), size, piece < number)


@triton.jit
def fetch(start, size, wanted):
    """Fetch bytes into the L2 cache, on Hopper. Their start and size are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r,r", [start, size, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
