"""The decoder with dense attention: Llama, Qwen2, Qwen3 and ERNIE 4.5, with or without experts.

The families differ only in their biases, a norm on queries and keys, and how the rope pairs its
inputs. `ModelConfig` has a switch for each.
"""

from copy import copy
from typing import Any, Self

from sluice.kernels.ops import AttentionLayer, Batch, Linear, Norm, Ops, SplitKPartials
from sluice.kernels.runtime.base import FP8, Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.mlp import declare_mlp
from sluice.services.worker.models.rope import rope_table
from sluice.services.worker.models.scope import Scope
from sluice.services.worker.weights.parameters import KV_SCALES, Parameters
from sluice.shared.model.config import ModelConfig, SparseConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class BaseLayer:
    """All of a layer but its attention, whose result is `attended` wide."""

    def __init__(self, scope: Scope, attended: int) -> None:
        config, hidden = scope.config, scope.config.hidden_size
        self.input_norm = scope.norm("input_layernorm", hidden)
        self.output = scope.linear("self_attn", attended, config.output_bias, o_proj=hidden)
        self.mlp_norm = scope.norm("post_attention_layernorm", hidden)
        self.mlp = declare_mlp(scope)

    @property
    def kind(self) -> tuple[bool, ...]:
        """Layers of one kind launch the same kernels."""
        return self.output.scales is None, *self.mlp.kind

    def feed_forward(self, ops: Ops, residual: Tensor, attended: Tensor) -> SplitKPartials:
        x = ops.linear_sums(attended, self.output)
        return self.mlp.forward(ops, ops.add_norm(residual, x, self.mlp_norm, self.mlp.reader))


class DenseDecoderLayer(BaseLayer):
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
            keys=layout.declare(f"{name}.keys", config.num_key_value_heads, head),
            values=layout.declare(f"{name}.values", config.num_key_value_heads, head),
            rope=rope,
            interleaved=config.rope_interleaved,
            query_norm=scope.norm("self_attn.q_norm", head) if config.qk_norm else None,
            key_norm=scope.norm("self_attn.k_norm", head) if config.qk_norm else None,
            kv_scales=params.declare(scales, "float32") if layout.dtype == FP8 else None,
        )
        self.gate_up, self.down = self.mlp.gate_up, self.mlp.down

    @property
    def kind(self) -> tuple[bool, ...]:
        return self.qkv.scales is None, *super().kind

    def attend(self, ops: Ops, batch: Batch, residual: Tensor, x: SplitKPartials | None) -> Tensor:
        """x is the last layer's output, which has yet to be added to the residual."""
        x = ops.add_norm(residual, x, self.input_norm, self.qkv)
        queries = ops.rope_kv(batch, ops.linear_sums(x, self.qkv), self.attention)
        return ops.attention(batch, queries, self.attention)


class DenseModel:
    layer_class: type[Any] = DenseDecoderLayer

    def __init__(
        self, config: ModelConfig, params: Parameters, layout: CacheLayout, context: int
    ) -> None:
        table = (config.vocab_size, config.hidden_size)
        rope = params.runtime.tensor(rope_table(config, context), "float32")
        self.embedding = params.declare({EMBEDDING: table})
        self.layers = [
            self.layer_class(f"model.layers.{index}", config, params, layout, rope)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = Norm(params.declare({"model.norm.weight": table[1:]}), config.rms_norm_eps)
        if config.tie_word_embeddings:
            params.declare_tied(HEAD, EMBEDDING)
        else:
            params.declare({HEAD: table})
        self._params, self._head_bias = params, None
        if isinstance(config, SparseConfig) and config.head_bias:
            self._head_bias = params.declare({"lm_head.bias": table[:1]})

    @property
    def head(self) -> Linear:
        """It follows the weights, as a tied model's checkpoint may have a head of its own."""
        return Linear(self._params.slots[HEAD].tensor, self._head_bias)

    def abridged(self) -> Self:
        """A model of few layers that launches the same kernels, for warming up."""
        model, kinds = copy(self), {layer.kind: layer for layer in self.layers}
        model.layers = [self.layers[0], *kinds.values(), self.layers[-1]]
        return model

    def forward(self, ops: Ops, batch: Batch) -> list[Tensor]:
        """Run until all KV is written. Only tokens whose logits are wanted need go further."""
        residual, x = ops.embed(batch, self.embedding), None
        for layer in self.layers[:-1]:
            x = layer.feed_forward(ops, residual, layer.attend(ops, batch, residual, x))
        return [residual, self.layers[-1].attend(ops, batch, residual, x)]

    def finish(self, ops: Ops, residual: Tensor, attended: Tensor) -> Tensor:
        """From some lines of what `forward` returned, which it overwrites, to the head's input."""
        x = self.layers[-1].feed_forward(ops, residual, attended)
        return ops.add_norm(residual, x, self.norm)
