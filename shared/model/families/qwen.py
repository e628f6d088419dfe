"""Qwen2, Qwen3 and Qwen3-MoE."""

from sluice.shared.model.families.family import ATTENTION_BIAS, Family
from sluice.shared.model.families.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    all_layers,
    convert,
    expert_fields,
    read_aliased_int,
    read_int,
)

DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768}
DENSE_DEFAULTS = DEFAULTS | {"max_window_layers": 28}
QWEN3_SWITCHES = ATTENTION_BIAS | {"qk_norm": True}


def _moe_fields(raw: RawConfig) -> RawConfig:
    count = read_aliased_int(raw, EXPERT_COUNT_KEYS, 128, least=0)
    step = read_int(raw, "decoder_sparse_step", 1)
    dense = convert("mlp_only_layers", raw.get("mlp_only_layers", []), set[int], "a list of layers")
    return expert_fields(
        layers=[n for n in all_layers(raw) if count and (n + 1) % step == 0 and n not in dense],
        count=count,
        chosen=read_int(raw, "num_experts_per_tok", 8),
        inner=read_int(raw, "moe_intermediate_size", 768),
        normalize=raw.get("norm_topk_prob", False),
    )


QWEN2 = Family(DENSE_DEFAULTS, {"qkv_bias": True}, window_start_key="max_window_layers")
QWEN3 = Family(
    DENSE_DEFAULTS | {"head_dim": 128}, QWEN3_SWITCHES, window_start_key="max_window_layers"
)
QWEN3_MOE = Family(DEFAULTS | {"num_key_value_heads": 4}, QWEN3_SWITCHES, _moe_fields)
