"""Gemma 4's tower: layers like its text model's, a rope in two dimensions, and average pooling.

The 12B has none, and projects each token's pixels.
"""

from sluice.kernels.runtime.base import Tensor
from sluice.kernels.vision.ops import TowerOps
from sluice.services.worker.vision.tower import Pieces, Tower, TowerScope, axial_rope
from sluice.shared.vision.config import Extent
from sluice.shared.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision

NORMS = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
LAYER_NORM_EPS = 1e-5


class ClippedLinear:
    """A linear layer whose inputs and outputs may be held within stored bounds."""

    def __init__(self, scope: TowerScope, inputs: int, outputs: int, clipped: bool) -> None:
        self.linear = scope.linear(inputs, bias=False, linear=outputs)
        self.bounds = [
            (scope.tensor(f"{side}_min", 1), scope.tensor(f"{side}_max", 1))
            for side in ("input", "output")
            if clipped
        ]

    def forward(self, ops: TowerOps, x: Tensor) -> Tensor:
        if not self.bounds:
            return ops.linear(x, self.linear)
        return ops.clip(ops.linear(ops.clip(x, *self.bounds[0]), self.linear), *self.bounds[1])


class Gemma4VisionLayer:
    """One layer of the tower."""

    def __init__(self, scope: TowerScope, config: Gemma4Vision) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        mixed, self.config = config.num_attention_heads * config.head_dim, config

        def linear(name: str, inputs: int, outputs: int) -> ClippedLinear:
            return ClippedLinear(scope / name, inputs, outputs, config.use_clipped_linears)

        self.norms = [scope.tensor(f"{name}_layernorm.weight", hidden) for name in NORMS]
        self.qkv = [linear(f"self_attn.{part}_proj", hidden, mixed) for part in "qkv"]
        self.head_norms = [
            *(scope.tensor(f"self_attn.{part}_norm.weight", config.head_dim) for part in "qk"),
            None,
        ]
        self.output = linear("self_attn.o_proj", mixed, hidden)
        self.gate, self.up = (linear(f"mlp.{part}_proj", hidden, inner) for part in ("gate", "up"))
        self.down = linear("mlp.down_proj", inner, hidden)

    def forward(self, ops: TowerOps, x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        eps, heads = self.config.rms_norm_eps, [x.shape[0], self.config.num_attention_heads]
        normed = ops.rms_norm(x, self.norms[0], eps)
        q, k, v = (
            ops.rms_norm(linear.forward(ops, normed).reshape([*heads, -1]), weight, eps)
            for linear, weight in zip(self.qkv, self.head_norms, strict=True)
        )
        q, k = (ops.rotate(own.reshape([*heads, 2, 2, -1]), *rope).flatten(2) for own in (q, k))
        mixed = self.output.forward(ops, ops.attention(q, k, v, 1.0))
        x = x + ops.rms_norm(mixed, self.norms[1], eps)
        normed = ops.rms_norm(x, self.norms[2], eps)
        inner = ops.gelu(self.gate.forward(ops, normed)) * self.up.forward(ops, normed)
        return x + ops.rms_norm(self.down.forward(ops, inner), self.norms[3], eps)


class Gemma4Tower(Tower[Gemma4Vision]):
    """Gemma 4's tower and its projection."""

    def _declare(self, scope: TowerScope) -> None:
        config, tower = self.config, scope / "vision_tower"
        hidden, embedder = config.hidden_size, tower / "patch_embedder"
        self.id_in_text = config.pad_token_id
        self.patches = embedder.linear(3 * config.patch_size**2, bias=False, input_proj=hidden)
        shape = 2, config.position_embedding_size, hidden
        self.positions = embedder.tensor("position_embedding_table", *shape)
        self.layers = [
            Gemma4VisionLayer(tower / "encoder.layers" / number, config)
            for number in range(config.num_hidden_layers)
        ]
        self.standard = [
            tower.tensor(name, hidden) for name in ("std_bias", "std_scale") if config.standardize
        ]
        self.projection = (scope / "embed_vision").linear(
            hidden, bias=False, embedding_projection=self.text_width
        )

    def _forward(self, ops: TowerOps, patches: Tensor, grid: Extent) -> Pieces:
        config, places = self.config, self._places(grid)[::-1]  # the column comes first
        rope = axial_rope(ops, places, config.head_dim, config.rope_theta, groups=2)
        centred = ops.permute(2 * (patches - 0.5), [0, 2, 3, 1]).flatten(1)
        across, down = (ops.take(self.positions[n], ops.upload(places[n])) for n in range(2))
        x = ops.linear(ops.cast(centred), self.patches) + (across + down)
        for layer in self.layers:
            x = layer.forward(ops, x, rope)
            yield
        by_token = ops.cast(x, "float32").reshape([-1, config.merge**2, config.hidden_size])
        x = by_token.mean(1) * config.hidden_size**0.5
        if self.standard:
            bias, scale = (ops.cast(own, "float32") for own in self.standard)
            x = (x - bias) * scale
        return [ops.linear(ops.cast(ops.rms_norm(x, None, config.rms_norm_eps)), self.projection)]


class Gemma4Embedder(Tower[Gemma4UnifiedVision]):
    """What the unified kind has in place of a tower."""

    def _declare(self, scope: TowerScope) -> None:
        config, own = self.config, scope / "vision_embedder"
        hidden, pixels = config.hidden_size, 3 * config.patch_size**2
        widths = {"patch_ln1": pixels, "patch_ln2": hidden, "pos_norm": hidden}
        self.norms = [own.layer_norm(*norm, LAYER_NORM_EPS) for norm in widths.items()]
        self.patches = own.linear(pixels, patch_dense=hidden)
        self.positions = own.tensor("pos_embedding", config.position_embedding_size, 2, hidden)
        self.projection = (scope / "embed_vision").linear(
            hidden, bias=False, embedding_projection=self.text_width
        )

    def _forward(self, ops: TowerOps, patches: Tensor, grid: Extent) -> Pieces:
        x = ops.layer_norm(ops.cast(ops.permute(patches, [0, 2, 3, 1]).flatten(1)), *self.norms[0])
        x = ops.layer_norm(ops.linear(x, self.patches), *self.norms[1])
        (rows, columns), table = self._places(grid), self.positions.reshape([-1, x.shape[1]])
        across, down = (ops.take(table, ops.upload(own)) for own in (2 * columns, 2 * rows + 1))
        x = ops.layer_norm(x + (across + down), *self.norms[2])
        yield
        return [ops.linear(ops.rms_norm(x, None, self.config.rms_norm_eps), self.projection)]
