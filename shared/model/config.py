"""ModelConfig, and reading it from a model's config.json by the rules of its family."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from sluice.shared.errors import SluiceError
from sluice.shared.model.families.registry import FAMILIES
from sluice.shared.model.family import Family
from sluice.shared.model.fields import RawConfig, all_layers, given_rope, without_nulls
from sluice.shared.model.folder import refuse_adapter
from sluice.shared.model.layers import (
    AttentionConfig,
    ExpertConfig,
    LatentConfig,
    LayerConfig,
    Positive,
    Rope,
    Size,
)
from sluice.shared.model.overrides import (
    NO_OVERRIDES,
    ROPE_KEYS,
    WRAPPER_TYPE,
    Overrides,
    read_config_json,
    text_model_keys,
)
from sluice.shared.model.pooling import POOLING_KEYS, PoolingConfig, read_pooling
from sluice.shared.model.quantization import UnsupportedError, read_quantization
from sluice.shared.setting_types import FIT_POOL
from sluice.shared.settings import Settings

# Keys that mean something for every family, though a config may lack them.
COMMON_KEYS = {"architectures", "quantization_config", "dtype", "torch_dtype", "eos_token_id"}
COMMON_KEYS |= {"head_dim", "num_key_value_heads", *ROPE_KEYS, *POOLING_KEYS}
# The fields of ModelConfig that are config.json's keys. Only a family's reader sets the others.
PLAIN_KEYS = ["model_type", "vocab_size", "hidden_size", "max_position_embeddings", "rms_norm_eps"]
PLAIN_KEYS += ["tie_word_embeddings"]


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's architecture, in the same terms for every family."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    max_position_embeddings: Size
    rms_norm_eps: Positive
    layers: tuple[LayerConfig, ...] = ()
    tie_word_embeddings: bool = False
    dtype: str | None = None
    head_bias: bool = False
    norm_offset: float = 0.0  # norms multiply by their weight plus this
    embedding_scale: float = 1.0
    layer_embedding: int = 0  # the width of the embedding that each layer has of its own
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap)
    pooling: PoolingConfig | None = None  # if it gives vectors, and no text

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @property
    def experts(self) -> ExpertConfig | None:
        """The experts of the first layer that has any."""
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @property
    def latent(self) -> bool:
        """True if a layer has latent attention."""
        return any(isinstance(layer.mixer, LatentConfig) for layer in self.layers)

    @property
    def ropes(self) -> set[Rope]:
        mixers = (layer.mixer for layer in self.layers)
        return {mixer.rope for mixer in mixers if isinstance(mixer, AttentionConfig | LatentConfig)}

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two configs that make the same model of the same weights."""
        return sha256(msgspec.json.encode(replace(self, dtype=None))).hexdigest()

    def share(self, ranks: int, expert_width: int = 0) -> Self:
        """Return the config of one tensor-parallel rank's share of the model."""
        layers = tuple(layer.share(ranks, expert_width) for layer in self.layers)
        return replace(self, layers=layers)

    def context_length(self, requested: int | None) -> int:
        """Return the longest sequence to serve, given --max-model-len."""
        stretched = min((rope.stretched for rope in self.ropes), default=0)
        longest = max(self.max_position_embeddings, stretched)
        if requested is not None and requested > longest:
            raise SluiceError(
                f"--max-model-len {requested} is more than the model's context of {longest} tokens."
                " Lower it, or stretch the model's rope with --hf-overrides."
            )
        if requested and requested != FIT_POOL:
            return requested
        return min(longest, (self.pooling and self.pooling.max_tokens) or longest)


def read_served_config(folder: Path, settings: Settings) -> ModelConfig:
    """Read a folder's model as a server with these flags serves it: to generate, or to pool."""
    config = read_model_config(folder, settings.hf_overrides)
    raw = with_defaults(read_config_json(folder, settings.hf_overrides), config.family)
    return replace(config, pooling=read_pooling(folder, raw, settings, config.hidden_size))


def read_model_config(folder: Path, overrides: Overrides = NO_OVERRIDES) -> ModelConfig:
    """Read and check a folder's config.json. Refuse a model that would not be served right."""
    refuse_adapter(folder)
    path = f"{folder / 'config.json'}{' with --hf-overrides' if overrides else ''}"
    written = read_config_json(folder, overrides)
    for kind in (written.get(WRAPPER_TYPE, written.get("model_type")), written.get("model_type")):
        if str(kind) not in FAMILIES:
            raise SluiceError(
                f"{path} has the model type {kind!r}. Sluice serves {', '.join(FAMILIES)}."
            )
    family = FAMILIES[written["model_type"]]
    raw = with_defaults(written, family)
    try:
        _check_purpose(path, raw)
        _check_features(raw, written, family)
        layers = tuple(family.read_layer(raw, number) for number in all_layers(raw))
        rules = (stored := read_quantization(folder, overrides)) and stored.four_bit
        if any(rule.packing == "mxfp4" for rule in rules or ()) and not family.mxfp4:
            raise UnsupportedError("quantised weights with gpt-oss's quant_method, mxfp4")
        fields = {key: raw[key] for key in PLAIN_KEYS if key in raw} | family.read_model(raw)
        fields["dtype"] = raw.get("dtype", raw.get("torch_dtype"))
        return replace(msgspec.convert(fields, ModelConfig, strict=False), layers=layers)
    except UnsupportedError as error:
        raise SluiceError(f"{path} asks for {error}, which Sluice does not support.") from error
    except KeyError as error:
        raise SluiceError(f"{path} has no {error}.") from error
    except (msgspec.ValidationError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise SluiceError(f"{path} is not a valid model config: {error}") from error


def read_mtp_layers(folder: Path, overrides: Overrides = NO_OVERRIDES) -> range:
    """Return the numbers of the layers for multi-token prediction, which follow the served ones."""
    first = read_model_config(folder, overrides).num_hidden_layers
    count = read_config_json(folder, overrides).get("num_nextn_predict_layers")
    return range(first, first + (count if isinstance(count, int) else 0))


def check_overrides(folder: Path, overrides: Overrides) -> None:
    """Refuse an override that asks for something, under a key that is not read: often a typo."""
    config, overrides = read_model_config(folder, overrides), text_model_keys(overrides)
    ropes = [overrides.get(key) or {} for key in ROPE_KEYS]
    is_plain = all(rope.rope_type == "default" for rope in config.ropes)
    if is_plain and any("factor" in rope for rope in ropes):
        raise SluiceError("--hf-overrides replaces the whole rope: its factor needs a rope_type.")
    known = {*read_config_json(folder, NO_OVERRIDES), *config.family.defaults, *COMMON_KEYS}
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


def with_defaults(written: RawConfig, family: Family) -> RawConfig:
    nulls = {key: value for key, value in family.nulls.items() if key in written}
    raw = family.defaults | nulls | without_nulls(written)
    if written.get("head_dim", 0) is None:  # unlike a missing one, it follows from the other sizes
        raw.pop("head_dim", None)
    if written.get("sliding_window", 0) is None:
        raw["use_sliding_window"] = False
    return raw


def _check_purpose(path: str, raw: RawConfig) -> None:
    for name in map(str, raw.get("architectures", [])):
        is_other = name.endswith(("Classification", "QuestionAnswering", "RewardModel"))
        if is_other and not name.endswith("ForSequenceClassification"):
            raise SluiceError(
                f"{path} is for {name}. Sluice serves models that generate text, embed it, or "
                "classify it as a whole (ForSequenceClassification)."
            )


def _check_features(raw: RawConfig, written: RawConfig, family: Family) -> None:
    """Refuse a setting of any family that would change the model's output if it were ignored."""
    if not raw.get("is_causal", True):
        raise UnsupportedError("attention in both directions (is_causal)")
    if raw.get("per_layer_config") and "per_layer_config" not in family.defaults:
        raise UnsupportedError("layers with settings of their own (per_layer_config)")
    theta = dict(raw.get("rope_parameters") or {}).get("rope_theta")
    is_stated = written.get("rope_theta") or given_rope(raw).get("rope_theta")
    if theta and theta != raw["rope_theta"] and not is_stated:
        raise ValueError(
            f"its rope_scaling hides the rope_theta of {theta} in rope_parameters. "
            "Move the keys of rope_scaling into rope_parameters"
        )
