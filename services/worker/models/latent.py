"""Multi-head latent attention (MLA): DeepSeek V3, and with an indexer V3.2 and GLM's variant.

    hidden ─▶ [ compressed KV | rope key | low-rank query | index key | index weights ]
                                                └─ norm ─▶ [ queries | index queries ]

The model builds no keys or values. One op caches the first two, and attends to a list of indices.
"""

from typing import NamedTuple, cast

from sluice.kernels.layers import Linear
from sluice.kernels.mixers.latent import Indexer, Indices, LatentHeads, LatentLayer
from sluice.kernels.ops import Batch, Ops, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderLayer, DecoderModel
from sluice.services.worker.models.rope import score_gain
from sluice.services.worker.models.scope import Scope
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import IndexerConfig, LatentConfig, ModelConfig

INNER_EPS = 1e-6  # of the norms within attention, whatever rms_norm_eps is


class Projection(NamedTuple):
    """Several projections of one input as one linear layer, and the width of each."""

    linear: Linear
    widths: tuple[int, ...]


class LatentDecoderLayer(DecoderLayer):
    """A decoder layer with latent attention, and perhaps an indexer."""

    def __init__(
        self, name: str, config: ModelConfig, params: Parameters, layout: CacheLayout, rope: Tensor
    ) -> None:
        scope, latent = Scope(name, config, params), cast(LatentConfig, config.latent)
        heads, rank, plain = (
            config.num_attention_heads,
            latent.kv_lora_rank,
            latent.qk_nope_head_dim,
        )
        super().__init__(scope, heads * latent.v_head_dim)
        index = latent.indexer if latent.indexer and scope.is_among(latent.indexer.layers) else None
        self.compress = _compressions(scope, latent, index)
        self.expand = _expansion(scope, latent, index)
        self.query_norm = None
        if latent.q_lora_rank:
            self.query_norm = scope.norm("self_attn.q_a_layernorm", latent.q_lora_rank, INNER_EPS)
        up = heads * (plain + latent.v_head_dim)
        self.attention = LatentLayer(
            heads=LatentHeads(heads, plain, latent.qk_rope_head_dim, latent.v_head_dim, rank),
            latent=layout.declare(f"{name}.latent", 1, rank + latent.qk_rope_head_dim),
            norm=scope.norm("self_attn.kv_a_layernorm", rank, INNER_EPS),
            up=scope.wide_linear("self_attn", rank, False, kv_b_proj=up).weight,
            rope=rope,
            interleaved=config.rope_interleaved,
            scale=score_gain(config.rope) * (plain + latent.qk_rope_head_dim) ** -0.5,
        )
        self.indexer = None
        if index:
            self.indexer = Indexer(
                keys=layout.declare(f"{name}.index", 1, index.index_head_dim),
                key_norm=scope.norm("self_attn.indexer.k_norm", index.index_head_dim, INNER_EPS),
                key_bias=scope.tensor("self_attn.indexer.k_norm.bias", index.index_head_dim),
                rope=rope,
                interleaved=index.interleaved,
                chosen=index.index_topk,
            )
        elif latent.indexer or latent.sliding_window:  # its indices come from elsewhere
            params.ignored_modules.append(f"{name}.self_attn.indexer.")

    @property
    def kind(self) -> tuple[bool, ...]:
        return self.indexer is None, self.expand.linear.scales is None, *super().kind

    def self_attention(
        self,
        ops: Ops,
        batch: Batch,
        residual: Tensor,
        x: SplitKPartials | None,
        indices: Indices,
    ) -> tuple[Tensor, Indices]:
        """Add x to the residual, and return attention on its norm, with the indices attended to.

        A layer with no indexer attends to the indices that it is given, and passes them on.
        """
        x, mixer = ops.add_norm(residual, x, self.input_norm), ops.mixer(self.attention.heads)
        compressed, rope_key, *rest = (c for part in self.compress for c in mixer.project(x, *part))
        if self.query_norm:
            x = mixer.norm(rest[0], self.query_norm)
        queries, *index_queries = mixer.project(x, *self.expand)
        if self.indexer:
            indices = mixer.index(batch, index_queries[0], rest[1], rest[2], self.indexer)
        attended = mixer.latent_attention(
            batch, queries, compressed, rope_key, indices, self.attention
        )
        return attended, indices


class LatentModel(DecoderModel):
    """A decoder with latent attention, whose layers hand their indices on."""

    layer_class = LatentDecoderLayer

    def __init__(
        self, config: ModelConfig, params: Parameters, layout: CacheLayout, context: int
    ) -> None:
        super().__init__(config, params, layout, context)
        window = cast(LatentConfig, config.latent).sliding_window
        self.window = window and min(window, context)

    def forward(self, ops: Ops, batch: Batch) -> list[Tensor]:
        mixer = ops.mixer(self.layers[0].attention.heads)
        indices = mixer.window(batch, self.window) if self.window else None
        residual, x = ops.embed(batch, self.embedding), None
        for layer in self.layers[:-1]:
            attended, indices = layer.self_attention(ops, batch, residual, x, indices)
            x = layer.feed_forward(ops, residual, attended)
        attended, _ = self.layers[-1].self_attention(ops, batch, residual, x, indices)
        return self._results(ops, residual, attended)


def _compressions(
    scope: Scope, latent: LatentConfig, index: IndexerConfig | None
) -> list[Projection]:
    """Declare the projections of the hidden state: one, or two if attention has biases.

    The indexer's never have any.
    """
    hidden, bias = scope.config.hidden_size, scope.config.qkv_bias
    widths: tuple[int, ...] = latent.kv_lora_rank, latent.qk_rope_head_dim
    outputs = {"kv_a_proj_with_mqa": sum(widths)}
    if latent.q_lora_rank:
        outputs["q_a_proj"] = latent.q_lora_rank
        widths += (latent.q_lora_rank,)
    apart = []
    if index:
        own = {"indexer.wk": index.index_head_dim, "indexer.weights_proj": index.index_n_heads}
        if bias:
            linear = scope.wide_linear("self_attn", hidden, False, **own)
            apart = [Projection(linear, tuple(own.values()))]
        else:
            outputs, widths = outputs | own, (*widths, *own.values())
    return [Projection(scope.wide_linear("self_attn", hidden, bias, **outputs), widths), *apart]


def _expansion(scope: Scope, latent: LatentConfig, index: IndexerConfig | None) -> Projection:
    queries = scope.config.num_attention_heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim)
    outputs = {"q_b_proj" if latent.q_lora_rank else "q_proj": queries}
    if index:
        outputs["indexer.wq_b"] = index.index_n_heads * index.index_head_dim
    inputs = latent.q_lora_rank or scope.config.hidden_size
    return Projection(scope.linear("self_attn", inputs, False, **outputs), tuple(outputs.values()))
