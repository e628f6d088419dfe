"""Grouped-query attention: Llama, Qwen2, Qwen3 and ERNIE 4.5, with or without experts.

The families differ only in their biases, a norm on queries and keys, and how the rope pairs its
inputs. `ModelConfig` has a switch for each.
"""

from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.ops import Batch, Ops, SplitKPartials
from sluice.kernels.runtime.base import FP8, Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderLayer, DecoderModel
from sluice.services.worker.models.scope import Scope
from sluice.services.worker.weights.parameters import KV_SCALES, Parameters
from sluice.shared.model.config import ModelConfig


class GqaLayer(DecoderLayer):
    """A decoder layer with grouped-query attention."""

    def __init__(
        self, name: str, config: ModelConfig, params: Parameters, layout: CacheLayout, rope: Tensor
    ) -> None:
        scope, hidden, head = Scope(name, config, params), config.hidden_size, config.head_dim
        queries, kv = config.num_attention_heads * head, config.num_key_value_heads * head
        super().__init__(scope, queries)
        self.qkv = scope.linear(
            "self_attn", hidden, config.qkv_bias, q_proj=queries, k_proj=kv, v_proj=kv
        )
        scales = {f"{name}.self_attn{part}": (1,) for part in KV_SCALES}
        self.attention = AttentionLayer(
            heads=Heads(config.num_attention_heads, config.num_key_value_heads, head),
            keys=layout.declare(f"{name}.keys", config.num_key_value_heads, head),
            values=layout.declare(f"{name}.values", config.num_key_value_heads, head),
            rope=rope,
            interleaved=config.rope_interleaved,
            query_norm=scope.norm("self_attn.q_norm", head) if config.qk_norm else None,
            key_norm=scope.norm("self_attn.k_norm", head) if config.qk_norm else None,
            kv_scales=params.declare(scales, "float32") if layout.dtype == FP8 else None,
        )

    @property
    def kind(self) -> tuple[bool, ...]:
        return self.qkv.scales is None, *super().kind

    def self_attention(
        self, ops: Ops, batch: Batch, residual: Tensor, x: SplitKPartials | None
    ) -> Tensor:
        """Add x, the previous layer's output, to the residual, and return attention on its norm."""
        x = ops.add_norm(residual, x, self.input_norm, self.qkv)
        mixer = ops.mixer(self.attention.heads)
        queries = mixer.rope_kv(batch, ops.linear_partials(x, self.qkv), self.attention)
        return mixer.attention(batch, queries, self.attention)


class GqaModel(DecoderModel):
    """A decoder with grouped-query attention."""

    layer_class = GqaLayer
