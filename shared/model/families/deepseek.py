"""DeepSeek V3 and V3.2: experts and latent attention (MLA), in V3.2 with an indexer (DSA)."""

from sluice.shared.model.families.family import ATTENTION_BIAS, Family
from sluice.shared.model.families.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    all_layers,
    expert_fields,
    layers_of_kind,
    read_aliased_int,
    read_int,
    require_values,
)

V3_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_group": 8,
    "topk_group": 4,
}
V32_DEFAULTS = V3_DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
LATENT_SWITCHES = ATTENTION_BIAS | {"rope_interleaved": "rope_interleave"}
NULLS = {
    "q_lora_rank": 0,
    "n_shared_experts": 0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "rope_interleave": False,
}


def latent_fields(raw: RawConfig, indexer: RawConfig | None) -> RawConfig:
    """Read the experts and the latent attention of a DeepSeek-style model."""
    require_values(raw, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    dense = read_int(raw, "first_k_dense_replace", 3, least=0)
    inner = read_int(raw, "moe_intermediate_size", 2048)
    layers = [n for n in all_layers(raw) if n >= dense]
    if indexer and "mlp_layer_types" in raw:
        layers = layers_of_kind(raw, "mlp_layer_types", "sparse", "dense")
    window = raw.get("sliding_window") if raw.get("use_sliding_window", True) else None
    if raw.get("use_sliding_window") and window is None:
        raise KeyError("sliding_window")
    experts = expert_fields(
        layers=layers,
        count=read_aliased_int(raw, EXPERT_COUNT_KEYS, 256),
        chosen=read_int(raw, "num_experts_per_tok", 8),
        inner=inner,
        shared_inner=inner * read_int(raw, "n_shared_experts", 1, least=0),
        scoring="sigmoid",
        groups=read_int(raw, "n_group"),
        chosen_groups=read_int(raw, "topk_group"),
        normalize=raw.get("norm_topk_prob", True),
        scale=raw.get("routed_scaling_factor", 2.5),
        corrected=True,
    )
    return experts | {
        "latent": raw | {"indexer": None if window else indexer, "sliding_window": window},
        "head_dim": read_int(raw, "qk_rope_head_dim"),  # the width of the rope's table
        "num_key_value_heads": raw["num_attention_heads"],
    }


def indexer_fields(raw: RawConfig, interleaved: bool) -> RawConfig:
    """Read the fields of IndexerConfig, with the layers that have an indexer of their own."""
    require_values(raw, rope_interleave=True, indexer_rope_interleave=interleaved)
    if "layer_types" in raw:
        layers_of_kind(raw, "layer_types", "indexed_attention", "deepseek_sparse_attention")
    if "indexer_types" in raw:
        layers = layers_of_kind(raw, "indexer_types", "full", "shared")
    elif "index_topk_pattern" in raw:
        kinds = "FS" if isinstance(raw["index_topk_pattern"], str) else ("full", "shared")
        layers = layers_of_kind(raw, "index_topk_pattern", *kinds)
    else:
        every = max(read_int(raw, "index_topk_freq", 1, least=0), 1)
        offset = read_int(raw, "index_skip_topk_offset", 2, least=0)
        layers = [n for n in all_layers(raw) if max(n + 1 - offset, 0) % every == 0]
    if 0 not in layers:
        raise ValueError("the first layer shares indices, and has no layer to take them from")
    return raw | {"layers": layers, "interleaved": interleaved}


def _v3_fields(raw: RawConfig) -> RawConfig:
    return latent_fields(raw, None)


def _v32_fields(raw: RawConfig) -> RawConfig:
    indexer = indexer_fields(raw, interleaved=False)
    if len(indexer["layers"]) < len(all_layers(raw)):
        raise ValueError(
            "only glm_moe_dsa has layers that share indices "
            "(indexer_types, index_topk_pattern, index_topk_freq)"
        )
    return latent_fields(raw, indexer)


DEEPSEEK_V3 = Family(V3_DEFAULTS, LATENT_SWITCHES, _v3_fields, NULLS)
DEEPSEEK_V32 = Family(V32_DEFAULTS, LATENT_SWITCHES, _v32_fields, NULLS)
