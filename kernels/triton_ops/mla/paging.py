"""Where a token's keys lie, for kernels that take one token at a time over a region of one head.

Indices are [tokens, size] of slots (block * block size + offset). A token has one for each
position up to its own, or `size` if those are more. Padding is at position 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sluice.kernels.runtime.base import Pointer
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.tables import Tables


class Paging(NamedTuple):
    """The tables and sizes that map a step's tokens to their slots in the KV pool."""

    positions: Pointer
    slots: Pointer
    token_rows: Pointer
    blocks: Pointer
    ROW_BLOCKS: tl.constexpr
    BLOCK_SIZE: tl.constexpr
    BLOCK_STRIDE: tl.constexpr


def paging_of(tables: Tables, pool: KvPool) -> Paging:
    pointers = (tables[name].pointer for name in ["positions", "slots", "token_rows", "blocks"])
    sizes = tables["blocks"].shape[1], pool.layout.block_size, pool.layout.block_elements
    return Paging(*pointers, *map(tl.constexpr, sizes))


@triton.jit
def context_of(paging, token):
    """Find a token's block table, and how many positions it may see."""
    table = paging.blocks + tl.load(paging.token_rows + token) * paging.ROW_BLOCKS
    return table, tl.load(paging.positions + token) + 1


@triton.jit
def slots_at(paging, table, position, present):
    block = tl.load(table + position // paging.BLOCK_SIZE, present, 0)
    return block * paging.BLOCK_SIZE + position % paging.BLOCK_SIZE


@triton.jit
def place_of(paging, slot, WIDTH: tl.constexpr):
    """Find a slot's offset in elements, from the region's start in block 0."""
    block = (slot // paging.BLOCK_SIZE).to(tl.int64)
    return block * paging.BLOCK_STRIDE + slot % paging.BLOCK_SIZE * WIDTH


@triton.jit
def share_of(count, part, parts, MULTIPLE: tl.constexpr):
    """Find the start and the end of one of several even parts of a range, which may be empty."""
    size = (count + parts * MULTIPLE - 1) // (parts * MULTIPLE) * MULTIPLE
    return part * size, tl.minimum(part * size + size, count)
