"""Attention in both directions within a tile, as Gemma 4's larger sizes have in windowed layers.

The attention kernels are causal, so a tile's rows of their result are computed again here, from the
keys and values in the pool. The scheduler ends no chunk within such a tile.

    keys      | the window of its first token | the tile                |
    queries                                   | cached | in this step   |

A cached prefix may end within the tile. Every shape is still that of the whole tile, with zeros for
the queries that are cached and the keys that only they see, so the others keep their bits.
"""

from dataclasses import dataclass, field

import numpy as np

from sluice.kernels.mixers.attention import AttentionLayer
from sluice.kernels.ops import Batch, Ops
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.vision.ops import TowerOps


@dataclass
class TwoWayTile:
    """A tile whose tokens from `cached` on are in this step, from its token `first` on."""

    tower_ops: TowerOps
    row: int
    tile: range  # of the row's positions
    cached: int
    first: int
    masks: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # by window and group

    def attend(
        self, ops: Ops, batch: Batch, layer: AttentionLayer, queries: Tensor, out: Tensor
    ) -> None:
        """Overwrite the tile's rows of `out`, a layer's causal attention."""
        tower, heads, count = self.tower_ops, layer.heads, len(self.tile)
        seen = range(max(self.tile.start + 1 - heads.window, 0), self.tile.stop)
        skipped = max(self.tile.start + self.cached + 1 - heads.window, 0) - seen.start
        read = []
        for which, region in enumerate((layer.keys, layer.values)):
            own = tower.runtime.zeros([len(seen), heads.kv, heads.width], "float32")
            ops.extras.read_region(batch.pool, region, self.row, seen.start, skipped, own)
            read.append(
                tower.cast(own if layer.kv_scales is None else own * layer.kv_scales[which])
            )

        whole = tower.runtime.zeros([count, heads.queries * heads.width], tower.dtype)
        tower.put(
            whole, self.cached, queries[self.first : self.first + count - self.cached].flatten(1)
        )
        # The heads that share keys go as further queries.
        by_group = whole.reshape([count, heads.kv, heads.group, heads.width])
        grouped = tower.permute(by_group, [0, 2, 1, 3]).reshape([-1, heads.kv, heads.width])
        mask = self._mask(seen, heads.window, heads.group)
        mixed = tower.attention(grouped, read[0], read[1], layer.score_scale, mask)
        mixed = tower.permute(mixed.reshape([count, heads.group, heads.kv, -1]), [0, 2, 1, 3])
        tower.put(out, self.first, mixed.flatten(1)[self.cached :])

    def _mask(self, seen: range, window: int, group: int) -> Tensor:
        if (window, group) not in self.masks:
            oldest = np.repeat(self.tile, group)[:, None] + 1 - window
            mask = np.where(np.array(seen) >= oldest, np.float32(0), -np.inf)
            self.masks[window, group] = self.tower_ops.cast(self.tower_ops.upload(mask))
        return self.masks[window, group]
