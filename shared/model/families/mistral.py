"""Mistral, Ministral and Ministral 3: Llama's layer with a window, or with queries that grow."""

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    FULL,
    SLIDING,
    RawConfig,
    given_rope,
    layers_of_kind,
    read_attention,
    read_float,
    read_int,
    read_mlp,
)
from sluice.shared.model.layers import LayerConfig

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
MINISTRAL3_DEFAULTS = DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "sliding_window": 0,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
NULLS = {"sliding_window": 0}


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    slides = "layer_types" not in raw or number in layers_of_kind(raw, "layer_types", SLIDING, FULL)
    window = read_int(raw, "sliding_window", least=0) if slides else 0
    return LayerConfig(read_attention(raw, sliding_window=window), read_mlp(raw))


def _ministral3_layer(raw: RawConfig, number: int) -> LayerConfig:
    rope, key = given_rope(raw), "llama_4_scaling_beta"
    attention = read_attention(
        raw,
        sliding_window=read_int(raw, "sliding_window", least=0),
        query_growth=read_float(rope, key) if rope[key] else 0.0,
    )
    return LayerConfig(attention, read_mlp(raw))


MISTRAL = Family(DEFAULTS, _layer, nulls=NULLS)
MINISTRAL3 = Family(MINISTRAL3_DEFAULTS, _ministral3_layer, nulls=NULLS)
