"""Multi-head latent attention (MLA): DeepSeek V3, and with an indexer V3.2 and GLM's variant.

    hidden ─▶ [ compressed KV | rope key | low-rank query | index key | index weights ]
                                                └─ norm ─▶ [ queries | index queries ]

The model builds no keys or values. One op caches the first two, and attends to a list of indices.
"""

from typing import NamedTuple

from sluice.kernels.layers import Linear
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Tensor
from sluice.services.worker.models.mixer import ForwardPass
from sluice.services.worker.models.rope import score_gain
from sluice.services.worker.models.scope import Scope
from sluice.shared.model.layers import LatentConfig

INNER_EPS = 1e-6  # of the norms within attention, whatever rms_norm_eps is


class Projection(NamedTuple):
    """Several projections of one input as one linear layer, and the width of each."""

    linear: Linear
    widths: tuple[int, ...]


class LatentAttention:
    """A layer's latent attention, and perhaps its indexer."""

    reader = None  # its input is never rounded to FP8 ahead of its projections

    def __init__(self, scope: Scope, config: LatentConfig) -> None:
        heads, rank, value = config.num_attention_heads, config.kv_lora_rank, config.v_head_dim
        plain, rotated, rope = config.qk_nope_head_dim, config.rope.width, scope.rope(config.rope)
        hidden, expanded = scope.config.hidden_size, heads * (plain + value)
        self.spec = LatentHeads(heads, plain, rotated, value, rank)
        self.window = min(config.sliding_window, scope.context)
        self.compress = _compressions(scope, config)
        self.expand = _expansion(scope, config)
        self.output = scope.linear("self_attn", heads * value, config.bias, o_proj=hidden)
        self.kind = self.expand.linear.format
        self.query_norm = None
        if config.q_lora_rank:
            self.query_norm = scope.norm("self_attn.q_a_layernorm", config.q_lora_rank, INNER_EPS)
        self.layer = LatentLayer(
            heads=self.spec,
            latent=scope.layout.declare(f"{scope.name}.latent", 1, rank + rotated),
            norm=scope.norm("self_attn.kv_a_layernorm", rank, INNER_EPS),
            up=(up := scope.wide_linear("self_attn", rank, False, kv_b_proj=expanded)).weight,
            rope=rope,
            interleaved=config.interleaved,
            scale=score_gain(config.rope) * (plain + rotated) ** -0.5,
            lora=up.lora,
        )
        self.indexer = None
        if index := config.indexer:
            self.indexer = Indexer(
                keys=scope.layout.declare(f"{scope.name}.index", 1, index.index_head_dim),
                key_norm=scope.norm("self_attn.indexer.k_norm", index.index_head_dim, INNER_EPS),
                key_bias=scope.tensor("self_attn.indexer.k_norm.bias", index.index_head_dim),
                rope=rope,
                interleaved=index.interleaved,
                chosen=index.index_topk,
            )
        elif self.window or "model.layers.0.index" in scope.layout.regions:
            # Its indices come from elsewhere.
            scope.params.ignored_modules.append(f"{scope.name}.self_attn.indexer.")

    def forward(self, step: ForwardPass, x: Input) -> Tensor:
        mixer, batch = step.ops.mixer(self.spec), step.batch
        compressed, rope_key, *rest = (c for part in self.compress for c in mixer.project(x, *part))
        if self.query_norm:
            x = mixer.norm(rest[0], self.query_norm)
        queries, *index_queries = mixer.project(x, *self.expand)
        if self.indexer:
            step.indices = mixer.index(batch, index_queries[0], rest[1], rest[2], self.indexer)
        elif self.window and step.indices is None:
            step.indices = mixer.window(batch, self.window)
        return mixer.latent_attention(
            batch, queries, compressed, rope_key, step.indices, self.layer
        )


def _compressions(scope: Scope, config: LatentConfig) -> list[Projection]:
    """Declare the projections of the hidden state: one, or two if attention has biases.

    The indexer's never have any.
    """
    hidden, bias = scope.config.hidden_size, config.bias
    widths: tuple[int, ...] = config.kv_lora_rank, config.rope.width
    outputs = {"kv_a_proj_with_mqa": sum(widths)}
    if config.q_lora_rank:
        outputs["q_a_proj"] = config.q_lora_rank
        widths += (config.q_lora_rank,)
    apart = []
    if index := config.indexer:
        own = {"indexer.wk": index.index_head_dim, "indexer.weights_proj": index.index_n_heads}
        if bias:
            linear = scope.wide_linear("self_attn", hidden, False, **own)
            apart = [Projection(linear, tuple(own.values()))]
        else:
            outputs, widths = outputs | own, (*widths, *own.values())
    return [Projection(scope.wide_linear("self_attn", hidden, bias, **outputs), widths), *apart]


def _expansion(scope: Scope, config: LatentConfig) -> Projection:
    queries = config.num_attention_heads * (config.qk_nope_head_dim + config.rope.width)
    outputs = {"q_b_proj" if config.q_lora_rank else "q_proj": queries}
    if index := config.indexer:
        outputs["indexer.wq_b"] = index.index_n_heads * index.index_head_dim
    inputs = config.q_lora_rank or scope.config.hidden_size
    return Projection(scope.linear("self_attn", inputs, False, **outputs), tuple(outputs.values()))
