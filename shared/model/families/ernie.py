"""ERNIE 4.5, dense and MoE."""

from sluice.shared.model.families.family import Family, Switches
from sluice.shared.model.families.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    all_layers,
    expert_fields,
    read_aliased_int,
    read_int,
    require_values,
)

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
ERNIE_SWITCHES: Switches = {
    "qkv_bias": "use_bias",
    "output_bias": "use_bias",
    "mlp_bias": "use_bias",
    "rope_interleaved": True,
}


def _moe_fields(raw: RawConfig) -> RawConfig:
    require_values(raw, moe_gate_act="softmax", moe_norm_min=1e-12)
    first = read_int(raw, "moe_layer_start_index", 1, least=0)
    last = read_int(raw, "moe_layer_end_index", -1, least=-1)
    last = all_layers(raw)[-1] if last == -1 else last
    step = read_int(raw, "moe_layer_interval", 1)
    inner = read_int(raw, "moe_intermediate_size", 1536)
    return {"head_bias": raw.get("use_bias", False)} | expert_fields(
        layers=[n for n in all_layers(raw) if first <= n <= last and (n + 1) % step == 0],
        count=read_aliased_int(raw, EXPERT_COUNT_KEYS, 64),
        chosen=read_aliased_int(raw, ["moe_k", "num_experts_per_tok"], 6),
        inner=inner,
        shared_inner=inner * read_int(raw, "moe_num_shared_experts", 2, least=0),
        corrected=True,
    )


ERNIE4_5 = Family(DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2}, ERNIE_SWITCHES)
ERNIE4_5_MOE = Family(
    DEFAULTS | {"num_key_value_heads": 4},
    ERNIE_SWITCHES,
    _moe_fields,
    nulls={"moe_num_shared_experts": 0},
)
