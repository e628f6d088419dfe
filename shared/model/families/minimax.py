"""MiniMax M2: experts in every layer, and norms over all of a token's queries and all its keys."""

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    read_aliased_int,
    read_attention,
    read_int,
    read_mlp,
    require_full_attention,
    require_values,
)
from sluice.shared.model.layers import ExpertConfig, LayerConfig

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e6,
    "max_position_embeddings": 196608,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
RENAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".mlp.e_score_": ".mlp.gate.e_score_",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw)
    require_values(raw, use_qk_norm=True, qk_norm_type="per_layer", shared_intermediate_size=0)
    require_values(raw, scoring_func="sigmoid", use_routing_bias=True)
    if "rotary_dim" in raw:
        part = read_int(raw, "rotary_dim") / read_int(raw, "head_dim")
        raw = {"partial_rotary_factor": part} | raw
    experts = ExpertConfig(
        count=read_aliased_int(raw, EXPERT_COUNT_KEYS, 256),
        chosen=read_int(raw, "num_experts_per_tok", 8),
        expert=read_mlp(raw),
        scoring="sigmoid",
        corrected=True,
    )
    return LayerConfig(read_attention(raw, partial_rope=True, qk_norm="all_heads"), experts=experts)


MINIMAX_M2 = Family(DEFAULTS, _layer, renames=RENAMES)
