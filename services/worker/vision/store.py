"""The tiles that the scheduler has had a worker load, each with its encoding once that has begun.

The tower runs within steps, as their plans say. So it always has the weights of those steps, and
all ranks spend the same time on it. A tile whose KV is found in a cache is never loaded.
"""

import math
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES, DType
from sluice.kernels.state.rows import PlanError
from sluice.services.worker.vision.tower import Encoding, Tower
from sluice.shared.protocol.attachments import Load, TileWork

LEAST_ROOM, MOST_ROOM = 2**14, 2**16  # tokens of tiles that are held at once
TOWER_SPEED = 0.5  # the framework's FLOP/s in a tower, over those of a prompt's chunk
MOST_CPU_WORK = 4e12  # FLOP of one tile: under a minute on two cores, for which other tiles wait


@dataclass(eq=False)
class HeldTile:
    """A tile's bytes on the host, and the tower's results for it on the device."""

    pixels: np.ndarray
    grid: tuple[int, ...]
    encoded: Encoding | None = None


class TileStore:
    """The loader of image attachments. Their sizes, and its room, are in tokens."""

    def __init__(self, tower: Tower[Any] | None, context: int, on_cpu: bool) -> None:
        """The tower is only measured, so it needs no weights."""
        self._tower = tower
        self._tiles: dict[int, HeldTile] = {}
        self.room = min(max(2 * context, LEAST_ROOM), MOST_ROOM) if tower else 0
        self._most_tokens = min(tower.config.most_tokens, context, self.room) if tower else 0
        self._most_work = MOST_CPU_WORK if on_cpu else math.inf

    def device_bytes(self, dtype: DType) -> int:
        """Bound the memory of a full store's encodings, and of making one more."""
        if not (tower := self._tower):
            return 0
        itemsize = NUMPY_TYPES[dtype].itemsize
        held = self.room * (1 + tower.layers_fed) * tower.text_width * itemsize
        return held + tower.working_bytes(self._most_tokens, itemsize)

    def work_in_tokens(self, token_work: float) -> TileWork:
        """Say how many prompt tokens, of so many FLOP each, take as long as a tile."""
        work, each = self._tower.work if self._tower else TileWork(), token_work * TOWER_SPEED
        return TileWork(work.linear / each, work.quadratic / each)

    def load(self, order: Load, data: bytes) -> Future[None]:
        loaded: Future[None] = Future()
        try:
            self._tiles[order.id] = HeldTile(self._pixels(order.shape, data), order.shape)
            loaded.set_result(None)
        except ValueError as error:
            loaded.set_exception(error)
        return loaded

    def unload(self, id: int) -> None:
        if tile := self._tiles.pop(id, None):
            tile.encoded = None

    def get(self, id: int) -> HeldTile | None:
        return self._tiles.get(id)

    def loaded(self, id: int | None) -> HeldTile:
        if id is None or id not in self._tiles:
            raise PlanError(f"image {id} has not been loaded")
        return self._tiles[id]

    def forget_encodings(self) -> None:
        """Call this when the weights change."""
        for tile in self._tiles.values():
            tile.encoded = None

    def _pixels(self, grid: tuple[int, ...], data: bytes) -> np.ndarray:
        tower, tokens = self._tower, math.prod(grid)
        if not (tower and tokens <= self._most_tokens and tower.takes(grid, len(data))):
            raise ValueError("the gateway and the worker have different settings for images.")
        if tower.work.of(tokens) > self._most_work:
            raise ValueError(
                f"at {tokens} tokens it would hold up this server's CPU for too long. Send a "
                "smaller one, or have the server shrink images with --mm-processor-kwargs."
            )
        return np.frombuffer(data, np.uint8).reshape(grid[0] * tower.config.token_side, -1, 3)
