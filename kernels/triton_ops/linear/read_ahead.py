"""Fetching memory into the L2 cache before it is read. No result depends on this."""

import triton
import triton.language as tl


@triton.jit
def fetch(start, size, wanted):
    """Fetch bytes into the L2 cache, on Hopper. Their start and size are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r,r", [start, size, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
