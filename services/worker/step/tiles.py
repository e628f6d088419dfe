"""Puts tiles into steps: their embeddings into the residual, and their positions into the rope.

A step with a token of a tile runs outside the graphs, with the same kernels. No other step changes.

Under M-RoPE a tile's tokens have positions in two dimensions, and the text after it goes on from
the largest of those. So text has its usual position plus a shift, which the device keeps by row:

    token      a  b  ■  ■  ■  ■  ■  ■  c  d       a tile of 2 rows and 3 columns
    time       0  1  2  2  2  2  2  2  5  6       c and d have a shift of -3
    row        0  1  2  2  2  3  3  3  5  6
    column     0  1  2  3  4  2  3  4  5  6

A tile's cosines and sines are written to spare rows of the rope's table, one for each of a step's
tokens, which follow those of the context.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sluice.kernels.mixers.attention import AttentionLayer
from sluice.kernels.ops import Batch, Ops, TokenInput
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.rows import PlanError, Rows, Step
from sluice.kernels.vision.ops import TowerOps
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.models.rope import rope_rows
from sluice.services.worker.vision.store import HeldTile, TileStore
from sluice.services.worker.vision.tower import Encoding
from sluice.services.worker.vision.two_way import TwoWayTile
from sluice.shared.protocol.messages import Admit

UNKNOWN = 1  # no shift is above 0


class PlacedTile(NamedTuple):
    """A tile at its place in a row, with the shifts of the text before it and after it."""

    tile: HeldTile
    start: int
    end: int
    shift_before: int
    shift_after: int


@dataclass
class StepTiles:
    """What a step's tiles change in its forward pass. Each entry starts at one of its tokens."""

    tower_ops: TowerOps
    inputs: list[tuple[TokenInput, int, np.ndarray]] = field(default_factory=list)
    encoded: list[tuple[int, list[Tensor]]] = field(default_factory=list)
    two_way: list[TwoWayTile] = field(default_factory=list)

    def place(self, ops: Ops, batch: Batch) -> None:
        for name, first, values in self.inputs:
            ops.replace_inputs(batch, name, first, values)

    def feed(self, residual: Tensor, layers_done: int) -> None:
        for first, results in self.encoded:
            if layers_done < len(results):
                self.tower_ops.put(residual, first, results[layers_done], add=layers_done > 0)

    def attend(
        self, ops: Ops, batch: Batch, layer: AttentionLayer, queries: Tensor, out: Tensor
    ) -> None:
        for tile in self.two_way if layer.heads.window else ():
            tile.attend(ops, batch, layer, queries, out)


class RowTiles:
    """Follows each row's tiles until its steps have passed them, and runs the tower."""

    def __init__(self, model: DecoderModel, rows: Rows, store: TileStore, ops: TowerOps) -> None:
        assert model.tower
        self._tower, self._rows, self._store, self._ops = model.tower, rows, store, ops
        self._ropes = [
            (rope, table, axes)
            for rope, table in model.ropes.items()
            if (axes := self._tower.rope_axes(rope.width // 2)) is not None
        ]
        self._ahead: dict[int, list[PlacedTile]] = {}  # by row
        self._new_shifts: dict[int, int] = {}
        self._shifts = [UNKNOWN] * rows.bounds.rows  # as the device has them

    def reset(self) -> None:
        self._ahead.clear()
        self._new_shifts.clear()
        self._shifts = [UNKNOWN] * len(self._shifts)

    def admit(self, admit: Admit) -> None:
        ahead, shift, end = [], 0, 0
        for one, id in admit.attachments:
            if one.kind != "image":
                continue
            if not end <= one.start < (end := one.start + math.prod(one.shape)) == one.end:
                raise PlanError(f"row {admit.row} has an image that does not fit its place")
            before = shift
            shift += max(one.shape) - (end - one.start) if self._ropes else 0
            if end > admit.cached:
                tile = self._store.loaded(id)
                if tile.grid != one.shape or end > admit.prompt_length:
                    raise PlanError(f"row {admit.row} has no place for image {id}")
                ahead.append(PlacedTile(tile, one.start, end, before, shift))
        if ahead:
            self._ahead[admit.row] = ahead
        self._new_shifts[admit.row] = ahead[0].shift_before if ahead else shift

    def release(self, row: int) -> None:
        self._ahead.pop(row, None)

    def encode(self, shares: list[tuple[int, float]]) -> None:
        """Do a plan's part of the tower's work. A tile may have been unloaded since."""
        for id, share in shares:
            if tile := self._store.get(id):
                self._encoding(tile).advance(share)

    def assign(self, step: Step) -> StepTiles | None:
        """Queue the rows' shifts for `stage`, and place the step's tiles. None if it has none."""
        tiles = None
        for run in np.flatnonzero(np.isin(step.rows, list(self._ahead))) if self._ahead else ():
            row, end = int(step.rows[run]), int(step.contexts[run])
            if reached := [one for one in self._ahead[row] if one.start < end]:
                tiles, start = tiles or StepTiles(self._ops), end - int(step.counts[run])
                moved = int(step.starts[run]) - start
                self._add_run(tiles, row, reached, range(start, end), moved)
                self._new_shifts[row] = reached[-1].shift_after
                self._ahead[row] = [one for one in self._ahead[row] if one.end > end]
                if not self._ahead[row]:
                    del self._ahead[row]
        while self._new_shifts:
            row, shift = self._new_shifts.popitem()
            if shift != self._shifts[row]:
                self._shifts[row] = shift
                self._rows.tables.write("rope_shifts", [shift], row)
        return tiles

    def _add_run(
        self, tiles: StepTiles, row: int, reached: list[PlacedTile], run: range, moved: int
    ) -> None:
        """Add a run of a row's positions, which are the step's tokens less `moved`."""
        positions = np.arange(run.start, run.stop, dtype=np.int32) + reached[0].shift_before
        for one in reached:
            start, end = max(one.start, run.start), min(one.end, run.stop)
            own = slice(start - one.start, end - one.start)
            results = self._encoding(one.tile).results()  # made here only after a weight update
            tiles.encoded.append((start + moved, [result[own] for result in results]))
            if self._tower.config.two_way:
                if end < one.end:
                    raise PlanError(f"a chunk of row {row} ends inside an image")
                whole = range(one.start, one.end)
                tiles.two_way.append(TwoWayTile(self._ops, row, whole, own.start, start + moved))
            if (id := self._tower.id_in_text) is not None:
                tiles.inputs.append(("ids", start + moved, np.full(end - start, id, np.int32)))
            if self._ropes:
                spare = self._rows.bounds.context + moved
                self._write_rope(one, own, spare + start)
                positions[start - run.start : end - run.start] = spare + np.arange(start, end)
                positions[end - run.start :] += one.shift_after - one.shift_before
        if self._ropes:
            tiles.inputs.append(("rope_positions", run.start + moved, positions))

    def _encoding(self, tile: HeldTile) -> Encoding:
        tile.encoded = tile.encoded or self._tower.encode(self._ops, tile.pixels)
        return tile.encoded

    def _write_rope(self, one: PlacedTile, tokens: slice, first_row: int) -> None:
        row, column = np.divmod(np.arange(tokens.start, tokens.stop), one.tile.grid[1])
        by_axis = np.stack([0 * row, row, column], axis=1) + one.start + one.shift_before
        for rope, table, axes in self._ropes:
            values = rope_rows(rope, by_axis[:, axes])
            self._ops.runtime.upload(table, values, first_row * rope.width)
