"""A step's per-token inputs, from the row state.

The host says only which row each token belongs to, and how far into that row's run it lies. The id,
the position and the slot (block * block size + offset) come from the device's own lengths. A
token has a slot in each cache group. `positions` are the rope's, which an image may shift.
"""

import triton
import triton.language as tl

from sluice.kernels.state.rows import Bounds, group_table
from sluice.kernels.state.tables import Tables
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH

PER_TOKEN_TABLES = ["token_rows", "token_offsets", "ids", "positions"]
BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def _prepare(
    rows, tokens, blocks, shifts, token_rows, token_offsets, ids, positions, slots, count,
    CONTEXT: tl.constexpr, ROW_BLOCKS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK: tl.constexpr,
    BLOCKS_APART: tl.constexpr, SLOTS_APART: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(1)
    blocks += group * BLOCKS_APART
    slots += group * SLOTS_APART
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < count
    row = tl.load(token_rows + token, inside, 0)
    live = inside & (tl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0)
    position = tl.load(rows + row * ROW_WIDTH + ROW_COMPUTED, live, 0)
    position += tl.load(token_offsets + token, live, 0)
    block = tl.load(
        blocks + row * ROW_BLOCKS + position // BLOCK_SIZE, live, 0
    )  # 0: the null block
    tl.store(
        ids + token, tl.load(tokens + row * CONTEXT + position, live, 0), inside & (group == 0)
    )
    shifted = tl.maximum(position + tl.load(shifts + row, live, 0), 0)
    tl.store(positions + token, shifted, inside & (group == 0))
    tl.store(slots + token, block * BLOCK_SIZE + position % BLOCK_SIZE, inside)


def prepare(tables: Tables, bounds: Bounds, count: int) -> None:
    second = min(bounds.groups - 1, 1)
    apart = (tables.distance(name, group_table(name, second)) for name in ("blocks", "slots"))
    names = ["rows", "tokens", "blocks", "rope_shifts", *PER_TOKEN_TABLES, "slots"]
    # Never overlapped: once this has begun, all that the host staged is in place.
    _prepare[(triton.cdiv(count, BLOCK), bounds.groups)](
        *(tables[name].pointer for name in names),
        count,
        bounds.context,
        bounds.blocks_per_row,
        bounds.block_size,
        BLOCK,
        *apart,
    )
