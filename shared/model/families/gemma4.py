"""Gemma 4: windowed layers, and full ones with wider heads.

The 26B has experts beside each MLP. E2B and E4B have an embedding for each layer, and their later
layers read the KV of earlier ones. The 12B is `gemma4_unified`, which has no experts or embeddings.
"""

from sluice.shared.model.families.gemma3 import read_logit_cap, rope_of_kind
from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    FULL,
    SLIDING,
    RawConfig,
    all_layers,
    convert,
    is_sliding,
    read_activation,
    read_attention,
    read_bool,
    read_int,
    require_values,
)
from sluice.shared.model.layers import AttentionConfig, ExpertConfig, LayerConfig, MlpConfig
from sluice.shared.model.quantization import UnsupportedError

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "per_layer_config": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
NULLS = {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 0,
    "use_bidirectional_attention": False,
}
RENAMES = {
    ".experts.": ".mlp.experts.",
    ".router.proj.": ".mlp.gate.",
    ".router.scale": ".mlp.gate.norm",
    ".router.per_expert_scale": ".mlp.gate.expert_gains",
}
# A trainer's parameters have other names than the checkpoint that it saves.
UNIFIED_RENAMES = RENAMES | {
    f".embed_vision.{part}.": f".vision_embedder.{part}."
    for part in ("patch_ln1", "patch_dense", "patch_ln2", "pos_norm")
}
UNIFIED_RENAMES[".embed_vision.pos_embedding"] = ".vision_embedder.pos_embedding"
UNIFIED_RENAMES[".embed_vision.multimodal_embedder."] = ".embed_vision."


def _layer(raw: RawConfig, number: int) -> LayerConfig:
    attention, activation = _attention(raw, number), read_activation(raw, "hidden_activation")
    is_wide = attention.kv_from is not None and read_bool(raw, "use_double_wide_mlp")
    mlp = MlpConfig(read_int(raw, "intermediate_size") * (2 if is_wide else 1), False, activation)
    experts = None
    if read_bool(raw, "enable_moe_block"):
        experts = ExpertConfig(
            count=read_int(raw, "num_experts"),
            chosen=read_int(raw, "top_k_experts"),
            expert=MlpConfig(read_int(raw, "moe_intermediate_size"), False, activation),
        )
    return LayerConfig(attention, mlp, experts, post_norms=True, scaled=True)


def _attention(raw: RawConfig, number: int) -> AttentionConfig:
    if raw.get("use_bidirectional_attention", "vision") not in ("vision", False):
        raise UnsupportedError("attention in both directions (use_bidirectional_attention)")
    require_values(raw, rope_scaling=None)
    slides, bias = _slides(raw, number), read_bool(raw, "attention_bias")
    rope, source = rope_of_kind(raw, SLIDING if slides else FULL), _kv_source(raw, number)
    if source is not None and _heads(raw, source) != _heads(raw, number):
        raise ValueError(f"layer {number} has other heads than layer {source}, whose KV it reads")
    return read_attention(
        raw | _heads(raw, number) | {"rope_scaling": rope, "rope_theta": rope["rope_theta"]},
        qkv_bias=bias,
        output_bias=bias,
        qk_norm="each_head",
        value_norm=True,
        scale=1.0,
        sliding_window=read_int(raw, "sliding_window") if slides else 0,
        keys_as_values=not slides and read_bool(raw, "attention_k_eq_v"),
        kv_from=source,
    )


def _slides(raw: RawConfig, number: int) -> bool:
    """As in transformers, the last layer never has a window."""
    return is_sliding(raw, number, period=6) and number != all_layers(raw)[-1]


def _heads(raw: RawConfig, number: int) -> RawConfig:
    """Return the sizes in which a layer's heads differ from the model's, in either spelling."""
    if (given := raw["per_layer_config"]) is not None:
        layers = convert("per_layer_config", given, dict[str, RawConfig], "keyed by layer")
        own = {int(layer): keys for layer, keys in layers.items()}.get(number, {})
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedError(f"a layer's own {min(others)} (per_layer_config)")
        return own
    if _slides(raw, number):
        return {}
    own = {"head_dim": read_int(raw, "global_head_dim")}
    if read_bool(raw, "attention_k_eq_v") and "num_global_key_value_heads" in raw:
        own["num_key_value_heads"] = read_int(raw, "num_global_key_value_heads")
    return own


def _kv_source(raw: RawConfig, number: int) -> int | None:
    """Find the layer whose KV this one reads, if not its own: the last of its type with any."""
    first_shared = len(all_layers(raw)) - read_int(raw, "num_kv_shared_layers", 0, least=0)
    if number < first_shared:
        return None
    alike = [n for n in range(first_shared) if _slides(raw, n) == _slides(raw, number)]
    if not alike:
        raise ValueError(f"num_kv_shared_layers leaves layer {number} no layer to take KV from")
    return alike[-1]


def _model(raw: RawConfig) -> RawConfig:
    if width := read_int(raw, "hidden_size_per_layer_input", least=0):
        require_values(raw, vocab_size_per_layer_input=raw["vocab_size"])
        require_values(raw, hidden_activation="gelu_pytorch_tanh")
    return {
        "embedding_scale": read_int(raw, "hidden_size") ** 0.5,
        "layer_embedding": width,
        "logit_cap": read_logit_cap(raw),
    }


GEMMA4 = Family(DEFAULTS, _layer, _model, NULLS, RENAMES)
GEMMA4_UNIFIED = Family(UNIFIED_DEFAULTS, _layer, _model, NULLS, UNIFIED_RENAMES)
