"""Grouped-query attention, with all that `AttentionConfig` can switch on."""

from typing import Literal

from sluice.kernels.layers import Norm
from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import FP8, Tensor
from sluice.kernels.state.kv_pool import Region
from sluice.services.worker.models.mixer import ForwardPass
from sluice.services.worker.models.rope import query_scales
from sluice.services.worker.models.scope import Scope
from sluice.services.worker.weights.parameters import KV_SCALES
from sluice.shared.model.layers import AttentionConfig


class Attention:
    """A layer's grouped-query attention."""

    def __init__(self, scope: Scope, config: AttentionConfig) -> None:
        hidden, width = scope.config.hidden_size, config.head_dim
        heads, kv = config.num_attention_heads, config.num_key_value_heads
        self.config, self.spec = config, Heads(heads, kv, width, config.sliding_window)

        projects: Literal["qkv", "qk", "q"] = "qk" if config.keys_as_values else "qkv"
        if config.kv_from is not None:
            projects = "q"
            unused = (
                "k_proj",
                "v_proj",
                "k_norm",
                "k_scale",
                "v_scale",
            )  # a checkpoint may have them
            scope.params.ignored_modules += [f"{scope.name}.self_attn.{part}" for part in unused]
        sizes = {"q": heads * width * (2 if config.gated else 1), "k": kv * width, "v": kv * width}
        outputs = {f"{part}_proj": sizes[part] for part in projects}
        self.reader = scope.linear("self_attn", hidden, config.qkv_bias, **outputs)
        self.output = scope.linear("self_attn", heads * width, config.output_bias, o_proj=hidden)
        self.kind = self.reader.format

        keys, values, kv_scales = _cache(scope, config)
        self.layer = AttentionLayer(
            heads=self.spec,
            keys=keys,
            values=values,
            kv_scales=kv_scales,
            rope=scope.rope(config.rope),
            interleaved=config.interleaved,
            query_norm=_norm(scope, config, "q_norm", heads),
            key_norm=_norm(scope, config, "k_norm", kv) if "k" in projects else None,
            value_norm=Norm(None, scope.config.rms_norm_eps) if config.value_norm else None,
            scale=config.scale,
            query_scales=_query_scales(scope, config),
            sinks=scope.tensor("self_attn.sinks", heads, dtype="float32") if config.sinks else None,
            projects=projects,
            gated=config.gated,
        )

    def forward(self, step: ForwardPass, x: Input) -> Tensor:
        mixer, qkv = step.ops.mixer(self.spec), step.ops.linear_partials(x, self.reader)
        squares = None
        if self.config.qk_norm == "all_heads":
            squares = mixer.mean_squares(qkv, self.layer, 1 / self.config.ranks)
            step.ops.sum_ranks(squares)
        queries = mixer.rope_kv(step.batch, qkv, self.layer, squares)
        out = mixer.attention(step.batch, queries, self.layer)
        if step.images:
            step.images.attend(step.ops, step.batch, self.layer, queries, out)
        return out


def _cache(scope: Scope, config: AttentionConfig) -> tuple[Region, Region, Tensor | None]:
    """Declare the keys, the values and their FP8 scales, or find those of an earlier layer."""
    owner = scope if config.kv_from is None else scope.layer(config.kv_from)
    layout, params = scope.layout, scope.params
    names = f"{owner.name}.keys", f"{owner.name}.values"
    scales = [f"{owner.name}.self_attn{part}" for part in KV_SCALES]
    if owner is scope:
        for name in names:
            layout.declare(name, config.num_key_value_heads, config.head_dim, config.sliding_window)
        if layout.dtype == FP8:
            params.declare(dict.fromkeys(scales, (1,)), "float32")
    kv_scales = params.named[scales[0]].tensor if layout.dtype == FP8 else None
    return layout.regions[names[0]], layout.regions[names[1]], kv_scales


def _norm(scope: Scope, config: AttentionConfig, name: str, heads: int) -> Norm | None:
    if config.qk_norm == "none":
        return None
    width = config.head_dim * (heads if config.qk_norm == "all_heads" else 1)
    return scope.norm(f"self_attn.{name}", width)


def _query_scales(scope: Scope, config: AttentionConfig) -> Tensor | None:
    if not config.query_growth:
        return None
    scales = query_scales(config.rope, config.query_growth, scope.context)
    return scope.params.runtime.tensor(scales, "float32")
