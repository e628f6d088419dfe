"""Copying rows' recurrent state into blocks of the KV pool, and back (`state/row_states.py`).

A program has one piece of one row's snapshot. All is read as int32, whatever its type.

    pieces  [pieces, Piece.WIDTH]
    copies  [rows, 1 + BLOCKS]: a row, and its snapshot's blocks. The null block restores zeros.
"""

import triton
import triton.language as tl

from sluice.kernels.state.row_states import ALIGNMENT, Piece
from sluice.kernels.triton_ops.launch import await_inputs

ARRAY, ROW_WORDS, ROW_WORD, BLOCK, BLOCK_WORD, WORDS, WIDTH = (tl.constexpr(n.value) for n in Piece)
ARRAY_UNIT = tl.constexpr(ALIGNMENT // 4)
TILE = tl.constexpr(4096)


@triton.jit
def copy_state(
    pool, states, pieces, copies,
    BLOCKS: tl.constexpr, BLOCK_WORDS: tl.constexpr, SAVE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    piece, copy = pieces + tl.program_id(0) * WIDTH, copies + tl.program_id(1) * (1 + BLOCKS)
    row, block = tl.load(copy), tl.load(copy + 1 + tl.load(piece + BLOCK))
    states += tl.load(piece + ARRAY).to(tl.int64) * ARRAY_UNIT + tl.load(piece + ROW_WORD)
    states += row.to(tl.int64) * tl.load(piece + ROW_WORDS)
    pool += block.to(tl.int64) * BLOCK_WORDS + tl.load(piece + BLOCK_WORD)
    words = tl.load(piece + WORDS)
    for first in range(0, words, TILE):
        word = first + tl.arange(0, TILE)
        inside = word < words
        if SAVE:
            tl.store(pool + word, tl.load(states + word, inside), inside)
        else:
            tl.store(states + word, tl.load(pool + word, inside & (block != 0), 0), inside)
