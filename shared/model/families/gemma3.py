"""Gemma 3: a window in five layers of six, with a rope of its own, and norms around each branch."""

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    FULL,
    SLIDING,
    RawConfig,
    is_sliding,
    read_activation,
    read_attention,
    read_bool,
    read_float,
    read_int,
    require_values,
)
from sluice.shared.model.layers import LayerConfig, MlpConfig
from sluice.shared.model.overrides import WRAPPER_TYPE

# The larger sizes' configs leave out whatever equals these.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}


def rope_of_kind(raw: RawConfig, kind: str) -> RawConfig:
    """Return the keys that `rope_parameters` has for one type of layer."""
    ropes = dict(raw.get("rope_parameters", {}))
    if ropes.keys() - {FULL, SLIDING}:
        raise ValueError(f"its rope_parameters needs a rope under {FULL} and one under {SLIDING}")
    return dict(ropes.get(kind) or {})


def read_logit_cap(raw: RawConfig) -> float:
    return read_float(raw, "final_logit_softcapping") if "final_logit_softcapping" in raw else 0.0


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    require_values(raw, attn_logit_softcapping=None, use_bidirectional_attention=False)
    window, bias = 0, read_bool(raw, "attention_bias")
    if is_sliding(raw, number, read_int(raw, "sliding_window_pattern")):
        window = read_int(raw, "sliding_window")
        rope = {"rope_theta": raw["rope_local_base_freq"]} | rope_of_kind(raw, SLIDING)
    else:
        rope = {"rope_theta": raw["rope_theta"]} | rope_of_kind(raw, FULL)
        rope |= raw.get("rope_scaling", {})
        if "type" in rope and "rope_type" not in rope:
            raise ValueError("transformers passes over its rope's type. Rename it to rope_type")
    attention = read_attention(
        raw | {"rope_scaling": rope},
        qkv_bias=bias,
        output_bias=bias,
        qk_norm="each_head",
        sliding_window=window,
        scale=read_float(raw, "query_pre_attn_scalar") ** -0.5,
    )
    activation = read_activation(raw, "hidden_activation")
    mlp = MlpConfig(read_int(raw, "intermediate_size"), activation=activation)
    return LayerConfig(attention, mlp, post_norms=True)


def _model(raw: RawConfig) -> RawConfig:
    return {
        "norm_offset": 1.0,
        "embedding_scale": read_int(raw, "hidden_size") ** 0.5,
        # In transformers, the model that also sees has no cap.
        "logit_cap": 0.0 if WRAPPER_TYPE in raw else read_logit_cap(raw),
    }


GEMMA3 = Family(DEFAULTS, _layer, _model, nulls={"sliding_window": 0})
