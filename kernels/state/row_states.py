"""Recurrent state: an array for each of a layer's states, with an entry for each row.

The recurrence is defined on a grid of absolute positions, so its bits do not follow the chunks.

    positions   | folded into the snapshot states | in the others |
                0                                line          COMPUTED

- Between steps, a row's snapshot states are those at its line, COMPUTED // GRID * GRID. The other
  states hold the inputs since. They are never copied or cleared.
- A row starts at a line. Before its first step, its snapshot states are zeroed or restored.
- A row that is DONE reads and writes no state.
- A draft is always rejected if it would complete a line or lie past one. So it is never folded, and
  is undone by leaving COMPUTED where it was.

A snapshot is a row's snapshot states end to end, cut into ordinary blocks of the KV pool.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES, DType, Pointer
from sluice.kernels.runtime.device import Device

ALIGNMENT = 256  # in bytes, of each state's array
PIECE_BYTES = 1 << 16


class Piece(IntEnum):
    """The columns of a piece of a snapshot, which lies in one state and in one block."""

    ARRAY = 0  # where its state's array starts, in units of ALIGNMENT
    ROW_WORDS = 1  # the length of a row of that. A word is 4 bytes
    ROW_WORD = 2  # where it starts within the row
    BLOCK = 3  # among the snapshot's
    BLOCK_WORD = 4
    WORDS = 5
    WIDTH = 6


@dataclass(frozen=True)
class State:
    """One row's share of a recurrent state."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    snapshot: bool  # whether it is a part of the state at a grid line

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_TYPES[self.dtype].itemsize


class RowStates:
    """The device memory of every state, each as [rows + 1, *shape]. The last row is the dummy."""

    def __init__(self, device: Device, states: Iterable[State], rows: int) -> None:
        self._rows = rows + 1
        self.offsets: dict[State, int] = {}  # in bytes
        size = 0
        for state in states:
            self.offsets[state] = size
            size += -(-self._rows * state.nbytes // ALIGNMENT) * ALIGNMENT
        device.require(size, f"the recurrent state of {rows} rows", "Lower --max-num-seqs.")
        self.memory = device.allocate(max(size, ALIGNMENT))

    def pointer(self, state: State) -> Pointer:
        return Pointer(self.memory.address + self.offsets[state], state.dtype)

    def host_view(self, state: State) -> np.ndarray:
        data = self.memory.host_view(np.uint8)[self.offsets[state] :][: self._rows * state.nbytes]
        return data.view(NUMPY_TYPES[state.dtype]).reshape(self._rows, *state.shape)

    def pieces(self, block_bytes: int) -> np.ndarray:
        """Cut a snapshot into pieces of at most PIECE_BYTES: [pieces, Piece.WIDTH] in int32."""
        pieces, place = [], 0
        for state, offset in self.offsets.items():
            assert state.nbytes % 4 == 0 and block_bytes % 4 == 0, state.name
            first = 0
            while state.snapshot and first < state.nbytes:
                block, start = divmod(place, block_bytes)
                size = min(state.nbytes - first, block_bytes - start, PIECE_BYTES)
                in_row = offset // ALIGNMENT, state.nbytes // 4, first // 4
                pieces.append([*in_row, block, start // 4, size // 4])
                first, place = first + size, place + size
        return np.array(pieces, np.int32).reshape(-1, Piece.WIDTH)
