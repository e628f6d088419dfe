"""Fetching the start of the next weight into the L2 cache, as a matmul of few tokens ends.

The next matmul cannot start before this one has left shared memory, and the card's memory would
idle until then. No result depends on it.
"""

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Pointer, Tensor, numpy_type

MOST_TOKENS, MOST_BYTES = 8, 8 << 20  # beside more tokens, their KV would evict it
PIECE = tl.constexpr(16384)  # bytes


class ReadAhead:
    """Learns which weight follows which, from the passes before those that are captured last."""

    def __init__(self) -> None:
        self._following: dict[int, Tensor] = {}  # by a weight's address
        self._last = 0

    def after(self, weight: Tensor, tokens: int) -> tuple[Pointer | None, int]:
        """Note that a weight is read, and return the start and the count of the pieces to fetch."""
        self._following[self._last], self._last = weight, weight.data_ptr()
        if tokens > MOST_TOKENS:
            return None, 0
        following: Tensor = self._following.get(self._last, weight)
        size = following.shape[0] * following.shape[1] * numpy_type(following).itemsize
        return Pointer(following.data_ptr(), "int32"), min(size, MOST_BYTES) // PIECE.value


@triton.jit
def fetch_ahead(following, pieces, thread):
    """Have each thread fetch one of the pieces, dealt out over the programs."""
    piece = thread * tl.num_programs(0) + tl.program_id(0)
    fetch(following + piece * (PIECE // 4), PIECE, piece < pieces)


@triton.jit
def fetch(start, size, wanted):
    """Fetch bytes into the L2 cache, on Hopper. Their start and size are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r,r", [start, size, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
