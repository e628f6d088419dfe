"""Qwen2, Qwen3 and Qwen3-MoE, and the text models of Qwen3-VL."""

import re

import numpy as np

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    convert,
    read_aliased_int,
    read_attention,
    read_bool,
    read_int,
    read_mlp,
    require_full_attention,
)
from sluice.shared.model.layers import AttentionConfig, ExpertConfig, LayerConfig
from sluice.shared.model.quantization import BLOCK

DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768}
DENSE_DEFAULTS = DEFAULTS | {"max_window_layers": 28}
VL_DEFAULTS = DENSE_DEFAULTS | {"rope_theta": 5e5, "max_position_embeddings": 128000}
VL_MOE_DEFAULTS = VL_DEFAULTS | {"num_experts_per_tok": 4, "moe_intermediate_size": 1408}
STACK = r"\.experts\.(gate_up|down)_proj(|_scale)$"


def _qwen2_layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw, raw["max_window_layers"])
    return LayerConfig(read_attention(raw, qkv_bias=True), read_mlp(raw))


def _qwen3_layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw, raw["max_window_layers"])
    return LayerConfig(_qwen3_attention(raw), read_mlp(raw))


def _moe_layer(raw: RawConfig, number: int) -> LayerConfig:
    require_full_attention(raw)
    count = read_aliased_int(raw, EXPERT_COUNT_KEYS, 128, least=0)
    dense = convert("mlp_only_layers", raw.get("mlp_only_layers", []), set[int], "a list of layers")
    if not count or (number + 1) % read_int(raw, "decoder_sparse_step", 1) or number in dense:
        return LayerConfig(_qwen3_attention(raw), read_mlp(raw))
    experts = ExpertConfig(
        count=count,
        chosen=read_int(raw, "num_experts_per_tok", 8),
        expert=read_mlp(raw, read_int(raw, "moe_intermediate_size", 768)),
        normalize=read_bool(raw, "norm_topk_prob"),
    )
    return LayerConfig(_qwen3_attention(raw), experts=experts)


def _vl_moe_layer(raw: RawConfig, number: int) -> LayerConfig:
    return _moe_layer(raw | {"norm_topk_prob": True}, number)  # transformers does not read that


def _unstack(layer: LayerConfig, name: str, stack: np.ndarray) -> dict[str, np.ndarray]:
    """Split a stack by expert. Qwen3-VL's are published as [experts, inputs, outputs]."""
    found = re.search(STACK, name)
    if not (found and layer.experts):
        return {name: stack}
    parts, inner = found[1].split("_"), layer.experts.expert.intermediate_size
    inner //= BLOCK if found[2] else 1
    if stack.shape[1 if len(parts) == 2 else 2] != len(parts) * inner:
        stack = stack.swapaxes(1, 2)
    return {
        f"{name[: found.start()]}.experts.{expert}.{part}_proj.weight{found[2]}": own
        for expert, both in enumerate(stack)
        for part, own in zip(parts, np.split(both, len(parts)), strict=True)
    }


def _qwen3_attention(raw: RawConfig) -> AttentionConfig:
    bias = read_bool(raw, "attention_bias")
    return read_attention(raw, qkv_bias=bias, output_bias=bias, qk_norm="each_head")


QWEN2 = Family(DENSE_DEFAULTS, _qwen2_layer)
QWEN3 = Family(DENSE_DEFAULTS | {"head_dim": 128}, _qwen3_layer)
QWEN3_MOE = Family(DEFAULTS | {"num_key_value_heads": 4}, _moe_layer)
QWEN3_VL = Family(VL_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32}, _qwen3_layer)
QWEN3_VL_MOE = Family(
    VL_MOE_DEFAULTS | {"num_key_value_heads": 16}, _vl_moe_layer, splits={STACK: _unstack}
)
