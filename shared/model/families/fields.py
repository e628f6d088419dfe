"""What config.json says of a model's experts and its latent attention, in each family's spelling.

The readers raise KeyError for a missing key, and ValueError for values that make no model.
"""

from typing import Annotated, Any, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Raw = dict[str, Any]

# For these keys a null means "none", where leaving them out means transformers' default.
NULLS = {
    "q_lora_rank": 0,
    "n_shared_experts": 0,
    "moe_num_shared_experts": 0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "rope_interleave": False,
}
COUNT_KEYS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]


class ExpertConfig(msgspec.Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # the others are dense
    count: Size
    chosen: Size
    inner: Size
    shared_inner: Count = 0  # of the experts that every token takes, together
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: Size = 1
    chosen_groups: Size = 1
    normalize: bool = True
    scale: Positive = 1.0
    corrected: bool = False  # the router is in fp32, and has a bias for choosing

    def __post_init__(self) -> None:
        group, rest = divmod(self.count, self.groups)
        if self.groups > 1 and (rest or group < 2):
            raise ValueError(f"{self.count} experts make no {self.groups} equal groups (n_group)")
        if self.chosen_groups > self.groups:
            raise ValueError(f"topk_group {self.chosen_groups} is over n_group {self.groups}")
        if self.chosen > (offered := group * self.chosen_groups):
            raise ValueError(f"num_experts_per_tok is {self.chosen}, of {offered} to choose from")


class IndexerConfig(msgspec.Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # each of the others takes the indices of the layer before it
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    interleaved: bool


class LatentConfig(msgspec.Struct, frozen=True, kw_only=True):
    """With neither an indexer nor a window, a token attends to all before it."""

    q_lora_rank: Count  # 0 if queries come straight from the hidden state
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    indexer: IndexerConfig | None = None
    sliding_window: Size | None = None

    def __post_init__(self) -> None:
        if self.qk_rope_head_dim % 2:
            raise ValueError("qk_rope_head_dim is odd")
        if self.indexer and not self.q_lora_rank:
            raise ValueError("an indexer needs a q_lora_rank")
        if self.indexer and self.indexer.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")


def qwen3_moe(raw: Raw) -> Raw:
    count, step = _one_of(raw, COUNT_KEYS, 128, least=0), _number(raw, "decoder_sparse_step", 1)
    dense = _checked(
        "mlp_only_layers", raw.get("mlp_only_layers", []), set[int], "a list of layers"
    )
    return _experts(
        layers=[n for n in _layers(raw) if count and (n + 1) % step == 0 and n not in dense],
        count=count,
        chosen=_number(raw, "num_experts_per_tok", 8),
        inner=_number(raw, "moe_intermediate_size", 768),
        normalize=raw.get("norm_topk_prob", False),
    )


def ernie4_5_moe(raw: Raw) -> Raw:
    _only(raw, moe_gate_act="softmax", moe_norm_min=1e-12)
    first, last = (
        _number(raw, "moe_layer_start_index", 1, least=0),
        _number(raw, "moe_layer_end_index", -1, least=-1),
    )
    last = _layers(raw)[-1] if last == -1 else last
    step, inner = _number(raw, "moe_layer_interval", 1), _number(raw, "moe_intermediate_size", 1536)
    return {"head_bias": raw.get("use_bias", False)} | _experts(
        layers=[n for n in _layers(raw) if first <= n <= last and (n + 1) % step == 0],
        count=_one_of(raw, COUNT_KEYS, 64),
        chosen=_one_of(raw, ["moe_k", "num_experts_per_tok"], 6),
        inner=inner,
        shared_inner=inner * _number(raw, "moe_num_shared_experts", 2, least=0),
        corrected=True,
    )


def deepseek_v3(raw: Raw) -> Raw:
    return _latent_model(raw, None)


def deepseek_v32(raw: Raw) -> Raw:
    indexer = _indexer(raw, interleaved=False)
    if len(indexer["layers"]) < len(_layers(raw)):
        raise ValueError(
            "only glm_moe_dsa has layers that share indices "
            "(indexer_types, index_topk_pattern, index_topk_freq)"
        )
    return _latent_model(raw, indexer)


def glm_moe_dsa(raw: Raw) -> Raw:
    return _latent_model(raw, _indexer(raw, interleaved=True))


def _latent_model(raw: Raw, indexer: Raw | None) -> Raw:
    _only(raw, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    dense, inner = (
        _number(raw, "first_k_dense_replace", 3, least=0),
        _number(raw, "moe_intermediate_size", 2048),
    )
    layers = [n for n in _layers(raw) if n >= dense]
    if indexer and "mlp_layer_types" in raw:
        layers = _layers_of_kind(raw, "mlp_layer_types", "sparse", "dense")
    window = raw.get("sliding_window") if raw.get("use_sliding_window", True) else None
    if raw.get("use_sliding_window") and window is None:
        raise KeyError("sliding_window")
    experts = _experts(
        layers=layers,
        count=_one_of(raw, COUNT_KEYS, 256),
        chosen=_number(raw, "num_experts_per_tok", 8),
        inner=inner,
        shared_inner=inner * _number(raw, "n_shared_experts", 1, least=0),
        scoring="sigmoid",
        groups=_number(raw, "n_group"),
        chosen_groups=_number(raw, "topk_group"),
        normalize=raw.get("norm_topk_prob", True),
        scale=raw.get("routed_scaling_factor", 2.5),
        corrected=True,
    )
    return experts | {
        "latent": raw | {"indexer": None if window else indexer, "sliding_window": window},
        "head_dim": _number(raw, "qk_rope_head_dim"),  # the width of the rope's table
        "num_key_value_heads": raw["num_attention_heads"],
    }


def _indexer(raw: Raw, interleaved: bool) -> Raw:
    _only(raw, rope_interleave=True, indexer_rope_interleave=interleaved)
    if "layer_types" in raw:
        _layers_of_kind(raw, "layer_types", "indexed_attention", "deepseek_sparse_attention")
    if "indexer_types" in raw:
        layers = _layers_of_kind(raw, "indexer_types", "full", "shared")
    elif "index_topk_pattern" in raw:
        kinds = "FS" if isinstance(raw["index_topk_pattern"], str) else ("full", "shared")
        layers = _layers_of_kind(raw, "index_topk_pattern", *kinds)
    else:
        every = max(_number(raw, "index_topk_freq", 1, least=0), 1)
        offset = _number(raw, "index_skip_topk_offset", 2, least=0)
        layers = [n for n in _layers(raw) if max(n + 1 - offset, 0) % every == 0]
    if 0 not in layers:
        raise ValueError("the first layer shares indices, and has no layer to take them from")
    return raw | {"layers": layers, "interleaved": interleaved}


def _experts(**fields: Any) -> Raw:
    return {"experts": fields if fields["layers"] else None}


def _layers(raw: Raw) -> range:
    return range(_number(raw, "num_hidden_layers"))


def _number(raw: Raw, key: str, default: int | None = None, least: int = 1) -> int:
    value = raw[key] if default is None else raw.get(key, default)
    kind = Annotated[int, msgspec.Meta(ge=least)]
    return _checked(key, value, kind, f"a whole number from {least} up")


def _checked(key: str, value: Any, kind: Any, wanted: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{key} is {value!r}, not {wanted}") from None


def _layers_of_kind(raw: Raw, key: str, kind: str, other: str) -> list[int]:
    """The list may be longer than the model, which is then a larger one cut short."""
    kinds, layers = _checked(key, raw[key], list | str, "a list"), _layers(raw)
    if len(kinds) < len(layers) or not all(name in (kind, other) for name in kinds):
        raise ValueError(f"{key} must say {kind!r} or {other!r} for each of {len(layers)} layers")
    return [n for n in layers if kinds[n] == kind]


def _one_of(raw: Raw, spellings: list[str], default: int, least: int = 1) -> int:
    found = {key: _number(raw, key, least=least) for key in spellings if key in raw}
    if len(set(found.values())) > 1:
        raise ValueError(f"{' and '.join(found)} differ")
    return next(iter(found.values()), default)


def _only(raw: Raw, **supported: Any) -> None:
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise ValueError(f"{key} is {raw[key]!r}, and Sluice supports only {value!r}")
