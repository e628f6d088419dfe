"""Qwen3.5 and its successors, dense or with experts, and Qwen3-Next, which they grew from.

Most layers have a gated delta net, and the others gated attention.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sluice.shared.model.delta import DeltaConfig
from sluice.shared.model.family import Family, split_rows
from sluice.shared.model.fields import (
    EXPERT_COUNT_KEYS,
    FULL,
    RawConfig,
    all_layers,
    convert,
    layers_of_kind,
    read_aliased_int,
    read_attention,
    read_bool,
    read_int,
    read_mlp,
    require_values,
)
from sluice.shared.model.layers import ExpertConfig, LayerConfig, MixerConfig
from sluice.shared.model.quantization import UnsupportedError

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
SIZES = [key for key in DEFAULTS if key.startswith("linear_")]
PROJECTIONS = (*(f"in_proj_qkv.{part}" for part in "qkv"), "in_proj_z", "in_proj_b", "in_proj_a")
NEXT_PROJECTIONS = (*(f"in_proj_qkvz.{part}" for part in "qkvz"), "in_proj_ba.b", "in_proj_ba.a")


def _dense_layer(raw: RawConfig, number: int) -> LayerConfig:
    return LayerConfig(_mixer(raw, number, PROJECTIONS), read_mlp(raw))


def _moe_layer(raw: RawConfig, number: int) -> LayerConfig:
    count = read_aliased_int(raw, EXPERT_COUNT_KEYS, 256)
    experts = _experts(raw, count, read_int(raw, "num_experts_per_tok", 8), True)
    return LayerConfig(_mixer(raw, number, PROJECTIONS), experts=experts)


def _next_layer(raw: RawConfig, number: int) -> LayerConfig:
    mixer = _mixer(raw, number, NEXT_PROJECTIONS)
    count = read_aliased_int(raw, EXPERT_COUNT_KEYS, 512, least=0)
    dense = convert("mlp_only_layers", raw.get("mlp_only_layers", []), set[int], "a list of layers")
    if not count or (number + 1) % read_int(raw, "decoder_sparse_step", 1) or number in dense:
        return LayerConfig(mixer, read_mlp(raw))
    chosen = read_int(raw, "num_experts_per_tok", 10)
    experts = _experts(raw, count, chosen, read_bool(raw, "norm_topk_prob", True))
    return LayerConfig(mixer, experts=experts)


def _mixer(raw: RawConfig, number: int, projections: tuple[str, ...]) -> MixerConfig:
    if number in _attending_layers(raw):
        require_values(raw, attn_output_gate=True)
        bias = read_bool(raw, "attention_bias")
        return read_attention(
            raw, partial_rope=True, gated=True, qk_norm="each_head", qkv_bias=bias, output_bias=bias
        )
    for key in ("hidden_act", "output_gate_type"):  # of the convolution, and of the output's gate
        if raw.get(key, "silu") not in ("silu", "swish"):
            raise UnsupportedError(f"a gated delta net whose {key} is {raw[key]!r}")
    sizes = {key.removeprefix("linear_"): read_int(raw, key) for key in SIZES}
    return DeltaConfig(projections=projections, **sizes)


def _attending_layers(raw: RawConfig) -> Sequence[int]:
    if "layer_types" in raw:
        layers: Sequence[int] = layers_of_kind(raw, "layer_types", FULL, "linear_attention")
    else:
        interval = read_int(raw, "full_attention_interval", 4)
        layers = all_layers(raw)[interval - 1 :: interval]
    if not layers:  # snapshots are cut into the blocks of attention's cache
        raise UnsupportedError(f"no {FULL} among its layer_types")
    return layers


def _experts(raw: RawConfig, count: int, chosen: int, normalize: bool) -> ExpertConfig:
    return ExpertConfig(
        count=count,
        chosen=chosen,
        expert=read_mlp(raw, read_int(raw, "moe_intermediate_size", 512)),
        shared=read_mlp(raw, read_int(raw, "shared_expert_intermediate_size", 512)),
        shared_gate=True,
        normalize=normalize,
    )


def _split(parts: str, layer: LayerConfig, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    if not isinstance(layer.mixer, DeltaConfig):
        return {name: values}
    return split_rows(name, values, **{part: layer.mixer.sizes[part] for part in parts})


def _split_by_head(
    parts: str, layer: LayerConfig, name: str, values: np.ndarray
) -> dict[str, np.ndarray]:
    """Split a projection whose rows go by key head first, and then by part."""
    if not isinstance(layer.mixer, DeltaConfig):
        return {name: values}
    if values.shape[:1] in ((), (1,)):  # scales that all rows share
        module, _, kind = name.rpartition(".")
        return {f"{module}.{part}.{kind}": values for part in parts}
    heads = [_split(parts, layer, name, own) for own in np.split(values, layer.mixer.num_key_heads)]
    return {part: np.concatenate([head[part] for head in heads]) for part in heads[0]}


QWEN3_5_MOE = Family(
    DEFAULTS,
    _moe_layer,
    lambda raw: {"norm_offset": 1.0},
    renames={".shared_expert.": ".shared_experts."},
    splits={r"\.(in_proj_qkv|conv1d)\.\w+$": partial(_split, "qkv")},
)
QWEN3_5 = replace(
    QWEN3_5_MOE, defaults=DEFAULTS | {"num_key_value_heads": 4}, read_layer=_dense_layer
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    read_layer=_next_layer,
    splits={
        r"\.conv1d\.\w+$": partial(_split, "qkv"),
        r"\.in_proj_qkvz\.\w+$": partial(_split_by_head, "qkvz"),
        r"\.in_proj_ba\.\w+$": partial(_split_by_head, "ba"),
    },
)
