"""ERNIE 4.5, dense and MoE."""

import numpy as np

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    read_aliased_int,
    read_attention,
    read_bool,
    read_int,
    read_mlp,
    require_full_attention,
    require_values,
)
from sluice.shared.model.layers import ExpertConfig, LayerConfig

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def _dense_layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw)
    bias = read_bool(raw, "use_bias")
    attention = read_attention(raw, qkv_bias=bias, output_bias=bias, interleaved=True)
    return LayerConfig(attention, read_mlp(raw, bias=bias))


def _moe_layer(raw: RawConfig, number: int) -> LayerConfig:
    require_values(raw, moe_gate_act="softmax", moe_norm_min=1e-12)
    dense, last = _dense_layer(raw, number), read_int(raw, "moe_layer_end_index", -1, least=-1)
    if number < read_int(raw, "moe_layer_start_index", 1, least=0) or 0 <= last < number:
        return dense
    if (number + 1) % read_int(raw, "moe_layer_interval", 1):
        return dense
    inner = read_int(raw, "moe_intermediate_size", 1536)
    shared = inner * read_int(raw, "moe_num_shared_experts", 2, least=0)
    experts = ExpertConfig(
        count=read_aliased_int(raw, EXPERT_COUNT_KEYS, 64),
        chosen=read_aliased_int(raw, ["moe_k", "num_experts_per_tok"], 6),
        expert=read_mlp(raw, inner),
        shared=read_mlp(raw, shared, read_bool(raw, "use_bias")) if shared else None,
        corrected=True,
    )
    return LayerConfig(dense.mixer, experts=experts)


def _routing_bias(layer: LayerConfig, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values.reshape(-1)}  # it is stored as one row


ERNIE4_5 = Family(DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2}, _dense_layer)
ERNIE4_5_MOE = Family(
    DEFAULTS | {"num_key_value_heads": 4},
    _moe_layer,
    lambda raw: {"head_bias": read_bool(raw, "use_bias")},
    nulls={"moe_num_shared_experts": 0},
    renames={".mlp.moe_statics.": ".mlp.gate.", ".gate.moe_statics.": ".gate."},
    splits={"e_score_correction_bias$": _routing_bias},
)
