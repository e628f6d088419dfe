"""gpt-oss: a window in every other layer, attention sinks, and experts with a clamped SwiGLU."""

import re

import numpy as np

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    is_sliding,
    read_aliased_int,
    read_attention,
    read_bool,
    read_float,
    read_int,
)
from sluice.shared.model.layers import ExpertConfig, LayerConfig, MlpConfig, Swiglu

DEFAULTS = {
    "torch_dtype": "bfloat16",  # the published configs name none
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
STACK = r"\.experts\.(gate_up|down)_proj(|_bias|_blocks|_scale)$"


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    bias = read_bool(raw, "attention_bias")
    window = read_int(raw, "sliding_window") if is_sliding(raw, number, period=2) else 0
    swiglu = Swiglu(read_float(raw, "swiglu_alpha"), read_float(raw, "swiglu_limit"))
    experts = ExpertConfig(
        count=read_aliased_int(raw, EXPERT_COUNT_KEYS, 128),
        chosen=read_int(raw, "num_experts_per_tok", 4),
        expert=MlpConfig(read_int(raw, "intermediate_size"), True, swiglu),
        router_bias=True,
    )
    return LayerConfig(
        read_attention(raw, qkv_bias=bias, output_bias=bias, sliding_window=window, sinks=True),
        experts=experts,
    )


def _unstack(layer: LayerConfig, name: str, stack: np.ndarray) -> dict[str, np.ndarray]:
    """Split a stack by expert. The outputs of gate_up alternate between the gate and up."""
    found = re.search(STACK, name)
    assert found and layer.experts
    parts, suffix = found[1].split("_"), found[2]
    if not suffix:  # unlike those in MXFP4, plain weights are [experts, inputs, outputs]
        stack = stack.swapaxes(1, 2)
    elif suffix == "_scale":  # of FP8: one for all, for each expert or for each output
        stack = np.broadcast_to(stack, layer.experts.count) if stack.size == 1 else stack
        stack = stack.reshape(len(stack), -1)
        stack = stack.repeat(len(parts), 1) if stack.shape[1] == 1 else stack
    kind = {"_bias": "bias", "_scale": "weight_scale"}.get(suffix, "weight")
    return {
        f"{name[: found.start()]}.experts.{expert}.{part}_proj.{kind}": own[first :: len(parts)]
        for expert, own in enumerate(stack)
        for first, part in enumerate(parts)
    }


GPT_OSS = Family(
    DEFAULTS,
    _layer,
    nulls={"sliding_window": 0},
    renames={".mlp.router.": ".mlp.gate."},
    splits={STACK: _unstack},
    mxfp4=True,
)
