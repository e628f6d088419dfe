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

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES, DType, Pointer
from sluice.kernels.runtime.device import Device

ALIGNMENT = 256  # in bytes, of each state's array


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
