"""Llama."""

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    RawConfig,
    read_attention,
    read_bool,
    read_mlp,
    require_full_attention,
)
from sluice.shared.model.layers import LayerConfig

DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw)
    bias = read_bool(raw, "attention_bias")
    attention = read_attention(raw, qkv_bias=bias, output_bias=bias)
    return LayerConfig(attention, read_mlp(raw, bias=read_bool(raw, "mlp_bias")))


LLAMA = Family(DEFAULTS, _layer)
