"""SmolVLM's tower: SigLIP over a square tile, and one projection of each token's patches."""

from sluice.kernels.runtime.base import Tensor
from sluice.kernels.vision.ops import TowerOps
from sluice.services.worker.vision.tower import Pieces, Tower, TowerScope
from sluice.shared.vision.config import Extent
from sluice.shared.vision.smolvlm import SmolVlmVision


class SiglipLayer:
    """One layer of SigLIP."""

    def __init__(self, scope: TowerScope, config: SmolVlmVision) -> None:
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.heads = config.num_attention_heads
        self.norms = [scope.layer_norm(f"layer_norm{n}", hidden, eps) for n in (1, 2)]
        self.qkv = (scope / "self_attn").linear(hidden, q_proj=hidden, k_proj=hidden, v_proj=hidden)
        self.output = (scope / "self_attn").linear(hidden, out_proj=hidden)
        self.up = (scope / "mlp").linear(hidden, fc1=inner)
        self.down = (scope / "mlp").linear(inner, fc2=hidden)

    def forward(self, ops: TowerOps, x: Tensor) -> Tensor:
        qkv = ops.linear(ops.layer_norm(x, *self.norms[0]), self.qkv)
        qkv = qkv.reshape([x.shape[0], 3, self.heads, -1])
        mixed = ops.attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], qkv.shape[-1] ** -0.5)
        x = x + ops.linear(mixed, self.output)
        inner = ops.gelu(ops.linear(ops.layer_norm(x, *self.norms[1]), self.up))
        return x + ops.linear(inner, self.down)


class SmolVlmTower(Tower[SmolVlmVision]):
    """SmolVLM's tower and connector."""

    def _declare(self, scope: TowerScope) -> None:
        config, tower = self.config, scope / "vision_model"
        hidden, patch = config.hidden_size, config.patch_size
        self.side = config.image_size // patch
        self.patches = (tower / "embeddings").linear(3, patch, patch, patch_embedding=hidden)
        self.positions = tower.tensor("embeddings.position_embedding.weight", self.side**2, hidden)
        self.layers = [
            SiglipLayer(tower / "encoder.layers" / number, config)
            for number in range(config.num_hidden_layers)
        ]
        self.norm = tower.layer_norm("post_layernorm", hidden, config.layer_norm_eps)
        self.projection = (scope / "connector.modality_projection").linear(
            hidden * config.merge**2, bias=False, proj=self.text_width
        )

    def _forward(self, ops: TowerOps, patches: Tensor, grid: Extent) -> Pieces:
        row, column = self._places(grid)
        x = ops.linear(ops.cast(patches.flatten(1)), self.patches)
        x = x + ops.take(self.positions, ops.upload(row * self.side + column))
        for layer in self.layers:
            x = layer.forward(ops, x)
            yield
        merged = ops.layer_norm(x, *self.norm).reshape([grid[0] * grid[1], -1])
        return [ops.linear(merged, self.projection)]
