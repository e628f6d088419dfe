"""GLM-4.5 to 4.7: DeepSeek's experts, with a rope on half of each head or with latent attention."""

from sluice.shared.model.families.deepseek import (
    NULLS,
    V3_DEFAULTS,
    is_past_dense,
    read_latent,
    routed_layer,
)
from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    RawConfig,
    layers_of_kind,
    read_attention,
    read_bool,
    require_full_attention,
)
from sluice.shared.model.layers import LayerConfig

COMMON = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
DEFAULTS = COMMON | {
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 1.0,
}
LITE_DEFAULTS = COMMON | {
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw)
    attention = read_attention(
        raw,
        partial_rope=True,
        qkv_bias=read_bool(raw, "attention_bias"),
        qk_norm="each_head" if read_bool(raw, "use_qk_norm") else "none",
    )
    return routed_layer(raw, attention, is_past_dense(raw, number), default_count=128)


def _lite_layer(raw: RawConfig, number: int) -> LayerConfig:
    is_sparse = is_past_dense(raw, number)
    if "mlp_layer_types" in raw:
        is_sparse = number in layers_of_kind(raw, "mlp_layer_types", "sparse", "dense")
    return routed_layer(raw, read_latent(raw), is_sparse, default_count=64)


GLM4_MOE = Family(DEFAULTS, _layer, nulls=NULLS)
GLM4_MOE_LITE = Family(V3_DEFAULTS | LITE_DEFAULTS, _lite_layer, nulls=NULLS)
