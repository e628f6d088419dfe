"""Qwen's tower: learned positions stretched to the tile, a rope in two dimensions, and mergers."""

import math
from collections.abc import Generator

import numpy as np

from sluice.kernels.runtime.base import Tensor
from sluice.kernels.vision.ops import TowerOps
from sluice.services.worker.vision.tower import Pieces, Tower, TowerScope, axial_rope
from sluice.shared.vision.config import Extent
from sluice.shared.vision.qwen import QwenVision

EPS = 1e-6
MOST_QUERIES = 8192  # of a piece. A layer's attention over the largest tile would be 20 TFLOP


class QwenVisionBlock:
    """One layer of the tower."""

    def __init__(self, scope: TowerScope, config: QwenVision) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_attention_heads
        self.norms = [scope.layer_norm(f"norm{n}", hidden, EPS) for n in (1, 2)]
        self.qkv = (scope / "attn").linear(hidden, qkv=3 * hidden)
        self.output = (scope / "attn").linear(hidden, proj=hidden)
        self.up = (scope / "mlp").linear(hidden, linear_fc1=inner)
        self.down = (scope / "mlp").linear(inner, linear_fc2=hidden)

    def forward(
        self, ops: TowerOps, x: Tensor, rope: tuple[Tensor, Tensor]
    ) -> Generator[None, None, Tensor]:
        patches, heads, width = x.shape[0], self.heads, x.shape[1] // self.heads
        qkv = ops.linear(ops.layer_norm(x, *self.norms[0]), self.qkv)
        qkv = qkv.reshape([patches, 3 * heads, 1, 2, width // 2])
        qk = ops.rotate(qkv[:, : 2 * heads], *rope).flatten(2)
        keys, values, mixed = qk[:, heads:], qkv.flatten(2)[:, 2 * heads :], []
        for start in range(0, patches, MOST_QUERIES):
            queries = qk[start : start + MOST_QUERIES, :heads]
            mixed.append(ops.attention(queries, keys, values, width**-0.5))
            yield
        x = x + ops.linear(ops.join(mixed) if mixed[1:] else mixed[0], self.output)
        inner = ops.gelu(ops.linear(ops.layer_norm(x, *self.norms[1]), self.up))
        return x + ops.linear(inner, self.down)


class PatchMerger:
    """An MLP from each token's patches to the text model's width."""

    def __init__(self, scope: TowerScope, merged: int, normed: int, outputs: int) -> None:
        """The norm is over `normed` columns: a patch's, or all `merged` of a token's."""
        self.merged, self.normed = merged, normed
        self.norm = scope.layer_norm("norm", normed, EPS)
        self.up = scope.linear(merged, linear_fc1=merged)
        self.down = scope.linear(merged, linear_fc2=outputs)

    def forward(self, ops: TowerOps, x: Tensor) -> Tensor:
        x = ops.layer_norm(x.reshape([-1, self.normed]), *self.norm).reshape([-1, self.merged])
        return ops.linear(ops.gelu(ops.linear(x, self.up), tanh=False), self.down)


class QwenTower(Tower[QwenVision]):
    """The tower of Qwen3-VL and of Qwen3.5."""

    def _declare(self, scope: TowerScope) -> None:
        config, scope = self.config, scope / "visual"
        hidden, patch = config.hidden_size, config.patch_size
        merged, frames = hidden * config.merge**2, config.temporal_patch_size
        self.patches = (scope / "patch_embed").linear(3, frames, patch, patch, proj=hidden)
        self.positions = scope.tensor("pos_embed.weight", config.num_position_embeddings, hidden)
        self.blocks = [
            QwenVisionBlock(scope / "blocks" / number, config)
            for number in range(config.num_hidden_layers)
        ]
        self.merger = PatchMerger(scope / "merger", merged, hidden, self.text_width)
        self.deep_mergers = {
            block: PatchMerger(scope / "deepstack_merger_list" / n, merged, merged, self.text_width)
            for n, block in enumerate(config.deepstack_visual_indexes)
        }
        self.layers_fed = len(self.deep_mergers)

    def rope_axes(self, frequencies: int) -> np.ndarray:
        axes = np.zeros(frequencies, np.int32)
        for axis in (1, 2):
            axes[axis : 3 * self.config.mrope_section[axis] : 3] = axis
        return axes

    def _count_pieces(self, patches: int) -> int:
        return len(self.blocks) * -(-patches // MOST_QUERIES)

    def _forward(self, ops: TowerOps, patches: Tensor, grid: Extent) -> Pieces:
        config, places = self.config, self._places(grid)
        width = config.hidden_size // config.num_attention_heads
        rope = axial_rope(ops, places, width, config.rope_theta, groups=1)
        # To the tower, a picture is a film whose frames are all the same.
        film = ops.cast(patches).flatten(2).unsqueeze(2).tile([1, 1, config.temporal_patch_size, 1])
        x = ops.linear(film.flatten(1), self.patches) + self._learned_positions(ops, places)
        deep = []
        for number, block in enumerate(self.blocks):
            x = yield from block.forward(ops, x, rope)
            if number in self.deep_mergers:
                deep.append(self.deep_mergers[number].forward(ops, x))
        return [self.merger.forward(ops, x), *deep]

    def _learned_positions(self, ops: TowerOps, places: np.ndarray) -> Tensor:
        """Interpolate the square table of positions bilinearly, corner to corner."""
        side = math.isqrt(self.config.num_position_embeddings)
        last = np.maximum(places.max(axis=1, keepdims=True), 1)
        at = places.astype(np.float32) * (side - 1) / last.astype(np.float32)
        near = np.floor(at) + np.arange(2, dtype=np.float32).reshape(2, 1, 1)  # [2, axis, patches]
        shares, near = 1 - np.abs(at - near), np.minimum(near, side - 1).astype(np.int32)
        indices = ops.upload((near[:, None, 0] * side + near[None, :, 1]).reshape(4, -1))
        weights = ops.upload((shares[:, None, 0] * shares[None, :, 1]).reshape(4, -1, 1))
        table = ops.cast(ops.plain(self.positions), "float32")
        total = ops.take(table, indices[0]) * weights[0]
        for corner in range(1, 4):
            total = total + ops.take(table, indices[corner]) * weights[corner]
        return ops.cast(total)
