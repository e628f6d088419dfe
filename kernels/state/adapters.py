"""LoRA adapters on the device, and which of them each of a step's tokens has.

A part is one of the checkpoint's linear layers, or that layer of all experts. A slot holds one
adapter's parts, packed at their own ranks. The table "lora parts" says where, for each slot:

    A [experts, rank, inputs]   B [experts, rank, outputs]   delta = x @ A.T @ B

A pass goes over one view: all of a step's tokens, the last of each run, or a slice that is scored.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sluice.kernels.layers import LoraTarget
from sluice.kernels.runtime.base import NUMPY_TYPES, DType
from sluice.kernels.runtime.device import Device
from sluice.kernels.state.tables import Tables

UNIT = 16  # elements. Offsets count these, so that they are aligned and fit 32 bits
NO_ADAPTER = -1
LEAST_TILE = 8  # tokens


class PartEntry(IntEnum):
    """The columns of "lora parts", which has a line for each part of each slot."""

    A = 0
    B = 1
    RANK = 2  # 0 where the adapter leaves the part as it is
    WIDTH = 3


class TokenView(IntEnum):
    """The rows of the tables that follow the step."""

    TOKENS = 0
    RUNS = 1
    SLICE = 2


class HeadFactor(NamedTuple):
    """The columns of A or of B that one head of latent attention multiplies by."""

    is_b: bool
    stride: int  # from line to line
    start: int  # of the first head's columns...
    step: int  # ...and from there to the next's
    width: int


class LoraBounds(NamedTuple):
    """The room for adapters."""

    slots: int
    rank: int
    parts: int
    slot_size: int  # in elements

    def table_shapes(self, tokens: int) -> dict[str, tuple[int, int]]:
        tiles = tokens // LEAST_TILE + self.slots + 2
        tokens, tiles = (-(-size // 4) * 4 for size in (tokens, tiles))  # to align every row
        return {
            "lora parts": (self.slots, self.parts * PartEntry.WIDTH),
            "lora slots": (len(TokenView), tokens),
            "lora order": (len(TokenView), tokens),
            "lora tiles": (len(TokenView), 3 * tiles),
        }


class AdapterState:
    """The slots' memory and each row's slot. An op set's subclass adds the kernels."""

    def __init__(
        self,
        device: Device,
        tables: Tables,
        bounds: LoraBounds | None,
        rows: int,
        dtype: DType,
        flush: Callable[[], None],
    ) -> None:
        """`flush` sends the tables' queued writes to the device."""
        self.is_on = False  # whether the step has any adapter. If not, none of its kernels runs
        self.view = TokenView.TOKENS
        self.tables = tables
        self.dtype = dtype
        self.bounds = bounds or LoraBounds(0, 0, 0, 0)
        self.by_row = np.full(rows, NO_ADAPTER, np.int32)
        self._device = device
        self._flush = flush
        self._by_token = self.by_row[:0]
        if bounds:
            nbytes = bounds.slots * bounds.slot_size * NUMPY_TYPES[dtype].itemsize
            device.require(nbytes, "the adapters", "Lower --max-loras or --max-lora-rank.")
            self.memory = device.allocate(nbytes)

    def active(self, target: LoraTarget | None) -> LoraTarget | None:
        return target if self.is_on else None

    def modes(self) -> Iterator[None]:
        """Set `is_on` to each value that a step can have, for warming up and capturing."""
        before = self.is_on
        for self.is_on in (True, False) if self.bounds.slots else (False,):  # noqa: B020
            yield
        self.is_on = before

    def fill(self, slot: int, entries: np.ndarray, values: np.ndarray) -> None:
        """Queue the copy of a packed adapter into a slot, behind the steps that are queued."""
        start = slot * self.bounds.slot_size
        self.tables.write("lora parts", np.add(entries, [start // UNIT, start // UNIT, 0]), slot)
        if values.size:
            address = self.memory.address + start * values.itemsize
            self._device.copy(address, values.ctypes.data, values.nbytes)

    def stage(self, rows: np.ndarray, counts: np.ndarray, tokens: int, runs: int) -> None:
        """Queue the tables of a step's runs, padded to so many tokens and runs."""
        if self.bounds.slots:
            slots = self.by_row[rows]
            self.is_on = bool((slots != NO_ADAPTER).any())
            if self.is_on:
                self._by_token = np.repeat(slots, counts)
                self._write(TokenView.TOKENS, _padded(self._by_token, tokens))
                self._write(TokenView.RUNS, _padded(slots, runs))

    def view_slice(self, start: int, end: int) -> None:
        if self.is_on:
            self.view = TokenView.SLICE
            self._write(self.view, _padded(self._by_token[start:end], end - start))
            self._flush()

    def address(self, table: str) -> int:
        """Where the current view's row of a table begins."""
        found = self.tables[table]
        return found.pointer.address + 4 * self.view * found.shape[1]

    def _write(self, view: TokenView, slots: np.ndarray) -> None:
        self.tables.write("lora slots", slots, view)


def _padded(slots: np.ndarray, length: int) -> np.ndarray:
    padded = np.full(length, NO_ADAPTER, np.int32)
    padded[: len(slots)] = slots
    return padded
