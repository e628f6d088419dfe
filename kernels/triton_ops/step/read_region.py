"""Copying one row's keys or values out of the pool, as out [positions, heads * width] in fp32.

A program has one head of one position.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.launch import await_inputs


@triton.jit(do_not_specialize=["table_start", "first", "skipped"])
def read_region(
    out, region, blocks, table_start, first, skipped,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index, head, column = skipped + tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    position = first + index
    block = tl.load(blocks + table_start + position // BLOCK_SIZE).to(tl.int64)
    region += block * BLOCK_STRIDE + (head * BLOCK_SIZE + position % BLOCK_SIZE) * WIDTH
    values = tl.load(region + column, column < WIDTH).to(tl.float32)
    tl.store(out + (index * tl.num_programs(1) + head) * WIDTH + column, values, column < WIDTH)
