"""ModelConfig, and reading it from a model's config.json by the rules of its family."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec

from sluice.shared.errors import SluiceError
from sluice.shared.model.families.family import SWITCHES, Family
from sluice.shared.model.families.fields import RawConfig
from sluice.shared.model.families.registry import FAMILIES
from sluice.shared.model.folder import read_json, refuse_adapter
from sluice.shared.model.overrides import NO_OVERRIDES, ROPE_KEYS, Overrides, read_config_json
from sluice.shared.model.quantization import UnsupportedError, read_quantization
from sluice.shared.setting_types import FIT_POOL

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
RopeType = Literal["default", "linear", "llama3", "yarn"]
# Keys that mean something for every family, though a config may lack them.
COMMON_KEYS = {"architectures", "quantization_config", "dtype", "torch_dtype", "eos_token_id"}
COMMON_KEYS |= {"head_dim", "num_key_value_heads", *ROPE_KEYS}


class Rope(msgspec.Struct, frozen=True):
    """The rotary embedding's settings, named as in transformers' `rope_parameters`."""

    rope_theta: Positive
    rope_type: RopeType = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class ExpertConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The mixture-of-experts layers, and how their router chooses."""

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
    """The indexer of sparse attention, which picks the `index_topk` tokens to attend to."""

    layers: tuple[int, ...]  # each of the others takes the indices of the layer before it
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    interleaved: bool


class LatentConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Multi-head latent attention (MLA). It is full unless it has an indexer or a window."""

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


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's architecture, in the same terms for every family."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: Positive
    rope: Rope
    tie_word_embeddings: bool = False
    dtype: str | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rope_interleaved: bool = False  # rotate neighbours (0, 1), (2, 3)..., not the two halves
    head_bias: bool = False
    experts: ExpertConfig | None = None
    latent: LatentConfig | None = None

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two configs that make the same model of the same weights."""
        return sha256(msgspec.json.encode(msgspec.structs.replace(self, dtype=None))).hexdigest()

    def context_length(self, requested: int | None) -> int:
        """Return the longest sequence to serve, given --max-model-len."""
        longest = self.max_position_embeddings
        if self.rope.rope_type in ("linear", "yarn"):
            original = self.rope.original_max_position_embeddings or longest
            longest = max(longest, int(original * self.rope.factor))
        if requested is not None and requested > longest:
            raise SluiceError(
                f"--max-model-len {requested} is more than the model's context of {longest} tokens."
                " Lower it, or stretch the model's rope with --hf-overrides."
            )
        return requested if requested and requested != FIT_POOL else longest


def read_model_config(folder: Path, overrides: Overrides = NO_OVERRIDES) -> ModelConfig:
    """Read and check a folder's config.json. Refuse a model that would not be served right."""
    refuse_adapter(folder)
    path = f"{folder / 'config.json'}{' with --hf-overrides' if overrides else ''}"
    written = read_config_json(folder, overrides)
    family = FAMILIES.get(str(written.get("model_type")))
    if family is None:
        raise SluiceError(
            f"{path} has the model type {written.get('model_type')!r}. "
            f"Sluice serves {', '.join(FAMILIES)}."
        )
    nulls = {key: value for key, value in family.nulls.items() if key in written}
    raw = family.defaults | nulls | _without_nulls(written)
    if written.get("head_dim", 0) is None:  # unlike a missing one, it follows from the other sizes
        raw.pop("head_dim", None)
    if written.get("sliding_window", 0) is None:
        raw["use_sliding_window"] = False
    try:
        family_fields = family.read_fields(raw)
        _check_features(raw, family, "latent" in family_fields)
        read_quantization(folder, overrides)
        raw["rope"] = _rope_fields(raw, written)
        _check_purpose_and_rope(path, raw)
        fields = raw | _derived_fields(raw, family) | family_fields
        config = msgspec.convert(fields, ModelConfig, strict=False)
    except UnsupportedError as error:
        raise SluiceError(f"{path} asks for {error}, which Sluice does not support.") from error
    except KeyError as error:
        raise SluiceError(f"{path} has no {error}.") from error
    except (msgspec.ValidationError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise SluiceError(f"{path} is not a valid model config: {error}") from error
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise SluiceError(
            f"{path} needs an even head_dim, and query heads in equal groups over the KV heads."
        )
    return config


def read_mtp_layers(folder: Path, overrides: Overrides = NO_OVERRIDES) -> range:
    """Return the numbers of the layers for multi-token prediction, which follow the served ones."""
    first = read_model_config(folder, overrides).num_hidden_layers
    count = read_config_json(folder, overrides).get("num_nextn_predict_layers")
    return range(first, first + (count if isinstance(count, int) else 0))


def check_overrides(folder: Path, overrides: Overrides) -> None:
    """Refuse an override that asks for something, under a key that is not read: often a typo."""
    config = read_model_config(folder, overrides)
    ropes = [overrides.get(key) or {} for key in ROPE_KEYS]
    if config.rope.rope_type == "default" and any("factor" in rope for rope in ropes):
        raise SluiceError("--hf-overrides replaces the whole rope: its factor needs a rope_type.")
    known = {
        *read_json(folder / "config.json"),
        *FAMILIES[config.model_type].defaults,
        *COMMON_KEYS,
    }
    for key in overrides.keys() - known:
        others = {name: value for name, value in overrides.items() if name != key}
        try:
            is_read = read_model_config(folder, others) != config
        except SluiceError:
            is_read = True
        if overrides[key] and not is_read:
            raise SluiceError(
                f"--hf-overrides sets {key}, which Sluice does not read for {config.model_type}. "
                "Check its spelling, or leave it out."
            )


def _check_purpose_and_rope(path: str, raw: RawConfig) -> None:
    for name in map(str, raw.get("architectures", [])):
        if name.endswith(("Classification", "QuestionAnswering", "RewardModel")):
            raise SluiceError(f"{path} is for {name}. Sluice serves models that generate text.")
    if (kind := raw["rope"]["rope_type"]) not in get_args(RopeType):
        raise SluiceError(
            f"{path} has the rope type {kind!r}. Sluice has {', '.join(get_args(RopeType))}."
        )


def _rope_fields(raw: RawConfig, written: RawConfig) -> RawConfig:
    """Read Rope's fields. As in transformers, `rope_scaling` replaces `rope_parameters` whole."""
    given = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    if any(isinstance(value, dict) for value in given.values()):
        raise UnsupportedError("a rope for each type of layer")
    rope = {"rope_theta": raw["rope_theta"], "rope_type": given.get("type") or "default"}
    rope |= _without_nulls(given) | {"truncate": given.get("truncate", True) or False}
    if (raw | rope).get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("a partial rotary factor")
    theta = dict(raw.get("rope_parameters") or {}).get("rope_theta", rope["rope_theta"])
    if theta != rope["rope_theta"] and not (written.get("rope_theta") or given.get("rope_theta")):
        raise ValueError(
            f"its rope_scaling hides the rope_theta of {theta} in rope_parameters. "
            "Move the keys of rope_scaling into rope_parameters"
        )
    original = "original_max_position_embeddings"
    if rope["rope_type"] in ("llama3", "yarn") and original in raw:
        rope[original] = raw[original]
    if rope["rope_type"] == "yarn" and "factor" in given and "factor" not in rope:
        longest = raw["max_position_embeddings"]
        rope["factor"] = longest / rope.get(original, longest)
    if rope["rope_type"] in ("linear", "llama3", "yarn") and "factor" not in rope:
        raise ValueError(f"its {rope['rope_type']} rope has no factor")
    return rope


def _derived_fields(raw: RawConfig, family: Family) -> RawConfig:
    if (heads := int(raw["num_attention_heads"])) < 1:
        raise ValueError(f"num_attention_heads is {heads}")
    switches = {
        field: raw.get(source, False) if isinstance(source, str) else source
        for field, source in (dict.fromkeys(SWITCHES, False) | family.switches).items()
    }
    return switches | {
        "num_key_value_heads": raw.get("num_key_value_heads", heads),
        "head_dim": raw.get("head_dim", int(raw["hidden_size"]) // heads),
        "dtype": raw.get("dtype", raw.get("torch_dtype")),
        # Only a family's reader sets these, whatever keys config.json has.
        "latent": None,
        "experts": None,
        "head_bias": False,
    }


def _check_features(raw: RawConfig, family: Family, latent: bool) -> None:
    """Refuse a setting that would change the model's output if it were ignored."""
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UnsupportedError(f"the activation {raw['hidden_act']!r}")
    if not raw.get("is_causal", True):
        raise UnsupportedError("attention in both directions (is_causal)")
    if raw.get("per_layer_config"):
        raise UnsupportedError("layers with settings of their own (per_layer_config)")
    if latent:
        return
    if kinds := set(raw.get("layer_types", [])) - {"full_attention", "attention"}:
        raise UnsupportedError(f"layers of the type {min(kinds)} (layer_types)")
    first = raw[family.window_start_key] if family.window_start_key else 0
    if raw.get("use_sliding_window") and first < raw["num_hidden_layers"]:
        raise UnsupportedError("sliding-window attention")


def _without_nulls(values: RawConfig) -> RawConfig:
    return {key: value for key, value in values.items() if value is not None}
