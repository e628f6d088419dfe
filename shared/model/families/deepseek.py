"""DeepSeek V3 and V3.2: experts and latent attention (MLA), in V3.2 with an indexer (DSA).

Kimi K2 is V3 under another name.
"""

from sluice.shared.model.family import Family
from sluice.shared.model.fields import (
    EXPERT_COUNT_KEYS,
    RawConfig,
    all_layers,
    layers_of_kind,
    read_aliased_int,
    read_bool,
    read_float,
    read_int,
    read_mlp,
    read_rope,
    require_values,
)
from sluice.shared.model.layers import (
    ExpertConfig,
    IndexerConfig,
    LatentConfig,
    LayerConfig,
    MixerConfig,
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
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}
V32_DEFAULTS = V3_DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "use_index_cache": False,
}
NULLS = {
    "q_lora_rank": 0,
    "n_shared_experts": 0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "rope_interleave": False,
}


def read_latent(raw: RawConfig, indexer: IndexerConfig | None = None) -> LatentConfig:
    """Read latent attention. A sliding window takes the place of its indexer."""
    window = 0
    if raw.get("use_sliding_window", "sliding_window" in raw):
        window = read_int(raw, "sliding_window")
    if read_int(raw, "qk_rope_head_dim") % 2:
        raise ValueError("qk_rope_head_dim is odd")
    return LatentConfig(
        num_attention_heads=read_int(raw, "num_attention_heads"),
        q_lora_rank=read_int(raw, "q_lora_rank", least=0),
        kv_lora_rank=read_int(raw, "kv_lora_rank"),
        qk_nope_head_dim=read_int(raw, "qk_nope_head_dim"),
        v_head_dim=read_int(raw, "v_head_dim"),
        rope=read_rope(raw, read_int(raw, "qk_rope_head_dim")),
        interleaved=read_bool(raw, "rope_interleave"),
        bias=read_bool(raw, "attention_bias"),
        indexer=None if window else indexer,
        sliding_window=window,
    )


def routed_layer(
    raw: RawConfig, mixer: MixerConfig, is_sparse: bool, default_count: int = 256
) -> LayerConfig:
    """Join a mixer to DeepSeek's experts, or in a dense layer to an MLP."""
    require_values(raw, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    if not is_sparse:
        return LayerConfig(mixer, read_mlp(raw))
    inner = read_int(raw, "moe_intermediate_size")
    shared = inner * read_int(raw, "n_shared_experts", 1, least=0)
    experts = ExpertConfig(
        count=read_aliased_int(raw, EXPERT_COUNT_KEYS, default_count),
        chosen=read_int(raw, "num_experts_per_tok"),
        expert=read_mlp(raw, inner),
        shared=read_mlp(raw, shared) if shared else None,
        scoring="sigmoid",
        groups=read_int(raw, "n_group"),
        chosen_groups=read_int(raw, "topk_group"),
        normalize=read_bool(raw, "norm_topk_prob", True),
        scale=read_float(raw, "routed_scaling_factor"),
        corrected=True,
    )
    return LayerConfig(mixer, experts=experts)


def is_past_dense(raw: RawConfig, number: int) -> bool:
    return number >= read_int(raw, "first_k_dense_replace", least=0)


def indexed_layer(raw: RawConfig, number: int, interleaved: bool) -> LayerConfig:
    """Read a layer of sparse attention, which may have an indexer of its own."""
    require_values(raw, rope_interleave=True, indexer_rope_interleave=interleaved)
    if "layer_types" in raw:
        layers_of_kind(raw, "layer_types", "indexed_attention", "deepseek_sparse_attention")
    indexer = IndexerConfig(
        index_n_heads=read_int(raw, "index_n_heads"),
        index_head_dim=read_int(raw, "index_head_dim"),
        index_topk=read_int(raw, "index_topk"),
        interleaved=interleaved,
    )
    is_sparse = is_past_dense(raw, number)
    if "mlp_layer_types" in raw:
        is_sparse = number in layers_of_kind(raw, "mlp_layer_types", "sparse", "dense")
    attention = read_latent(raw, indexer if number in _layers_with_indexer(raw) else None)
    return routed_layer(raw, attention, is_sparse)


def _layers_with_indexer(raw: RawConfig) -> list[int]:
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
    return layers


def _v3_layer(raw: RawConfig, number: int) -> LayerConfig:
    return routed_layer(raw, read_latent(raw), is_past_dense(raw, number))


def _v32_layer(raw: RawConfig, number: int) -> LayerConfig:
    """Its layers share indices only with vLLM's switch: transformers would ignore the keys."""
    if number not in _layers_with_indexer(raw) and not read_bool(raw, "use_index_cache"):
        raise ValueError(
            "deepseek_v32 needs use_index_cache for layers that share indices "
            "(indexer_types, index_topk_pattern, index_topk_freq)"
        )
    return indexed_layer(raw, number, interleaved=False)


DEEPSEEK_V3 = Family(V3_DEFAULTS, _v3_layer, nulls=NULLS)
DEEPSEEK_V32 = Family(V32_DEFAULTS, _v32_layer, nulls=NULLS)
