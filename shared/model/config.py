"""A model's config.json, checked, with each family's spellings and defaults made explicit."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from sluice.shared.errors import SluiceError
from sluice.shared.model.families import keys as sparse_config
from sluice.shared.model.families.keys import NULLS, ExpertConfig, LatentConfig, Positive, Raw, Size
from sluice.shared.model.folder import read_json, refuse_adapter
from sluice.shared.model.quantization import Quantization, UnsupportedError, parse_quantization

RopeType = Literal["default", "linear", "llama3", "yarn"]


class Rope(msgspec.Struct, frozen=True):
    """transformers' `rope_parameters`."""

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


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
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

    @property
    def fingerprint(self) -> str:
        """Equal for two configs that make the same model of the same weights."""
        return sha256(msgspec.json.encode(msgspec.structs.replace(self, dtype=None))).hexdigest()

    def context_length(self, requested: int | None) -> int:
        """The longest sequence to serve, given --max-model-len."""
        longest = self.max_position_embeddings
        if self.rope.rope_type in ("linear", "yarn"):
            original = self.rope.original_max_position_embeddings or longest
            longest = max(longest, int(original * self.rope.factor))
        if requested is not None and requested > longest:
            raise SluiceError(
                f"--max-model-len {requested} is more than the model's context of {longest} tokens."
            )
        return requested or longest


class SparseConfig(ModelConfig, frozen=True, kw_only=True):
    """A class of its own, as a config's fields enter the keys of the KV that users have stored."""

    experts: ExpertConfig | None = None
    latent: LatentConfig | None = None
    head_bias: bool = False


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any]  # transformers' own, for keys that config.json may leave out
    switches: dict[str, str | bool]  # a field of ModelConfig: its value, or the key that holds it
    sparse: Callable[[Raw], Raw] | None = None  # reads the fields of a SparseConfig


ATTENTION_BIAS: dict[str, str | bool] = {
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
}
QWEN = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768}
ERNIE = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
ERNIE_SWITCHES: dict[str, str | bool] = {
    "qkv_bias": "use_bias",
    "output_bias": "use_bias",
    "mlp_bias": "use_bias",
    "rope_interleaved": True,
}
DEEPSEEK = {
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
DEEPSEEK_V32 = DEEPSEEK | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
GLM = DEEPSEEK_V32 | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}
LATENT_SWITCHES = ATTENTION_BIAS | {"rope_interleaved": "rope_interleave"}
FAMILIES = {
    "llama": Family(
        {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048},
        ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
    ),
    "qwen2": Family(QWEN, {"qkv_bias": True}),
    "qwen3": Family(QWEN | {"head_dim": 128}, ATTENTION_BIAS | {"qk_norm": True}),
    "ernie4_5": Family(ERNIE | {"head_dim": 128, "num_key_value_heads": 2}, ERNIE_SWITCHES),
    "qwen3_moe": Family(
        QWEN | {"num_key_value_heads": 4},
        ATTENTION_BIAS | {"qk_norm": True},
        sparse_config.qwen3_moe,
    ),
    "ernie4_5_moe": Family(
        ERNIE | {"num_key_value_heads": 4}, ERNIE_SWITCHES, sparse_config.ernie4_5_moe
    ),
    "deepseek_v3": Family(DEEPSEEK, LATENT_SWITCHES, sparse_config.deepseek_v3),
    "deepseek_v32": Family(DEEPSEEK_V32, LATENT_SWITCHES, sparse_config.deepseek_v32),
    "glm_moe_dsa": Family(GLM, LATENT_SWITCHES, sparse_config.glm_moe_dsa),
}
SWITCHES = ["qkv_bias", "output_bias", "mlp_bias", "qk_norm", "rope_interleaved"]


def read_model_config(folder: Path) -> ModelConfig:
    refuse_adapter(folder)
    path = folder / "config.json"
    written = read_json(path)
    raw = {key: NULLS[key] for key in written.keys() & NULLS} | _without_nulls(written)
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise SluiceError(
            f"{path} has the model type {raw.get('model_type')!r}. "
            f"Sluice serves {', '.join(FAMILIES)}."
        )
    raw = family.defaults | raw
    if written.get("head_dim", 0) is None:  # unlike a missing one, it follows from the other sizes
        raw.pop("head_dim", None)
    if written.get("sliding_window", 0) is None:
        raw["use_sliding_window"] = False
    try:
        sparse = family.sparse(raw) if family.sparse else {}
        _check_features(raw, "latent" in sparse)
        read_quantization(folder)
        raw["rope"] = _rope_fields(raw, written)
        _check_purpose_and_rope(path, raw)
        fields = raw | _derived_fields(raw, family) | {"latent": None, "head_bias": False} | sparse
        config = msgspec.convert(fields, SparseConfig if sparse else ModelConfig, strict=False)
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


def read_quantization(folder: Path) -> Quantization | None:
    """Of a folder that `read_model_config` has accepted. ModelOpt may keep it in its own file."""
    config = read_json(folder / "config.json")
    described = config.get("quantization_config") or config.get("compression_config")
    return parse_quantization(
        described or read_json(folder / "hf_quant_config.json", optional=True).get("quantization")
    )


def _check_purpose_and_rope(path: Path, raw: dict[str, Any]) -> None:
    for name in map(str, raw.get("architectures", [])):
        if name.endswith(("Classification", "QuestionAnswering", "RewardModel")):
            raise SluiceError(f"{path} is for {name}. Sluice serves models that generate text.")
    if (kind := raw["rope"]["rope_type"]) not in get_args(RopeType):
        raise SluiceError(
            f"{path} has the rope type {kind!r}. Sluice has {', '.join(get_args(RopeType))}."
        )


def _rope_fields(raw: Raw, written: Raw) -> Raw:
    """As in transformers, `rope_scaling` replaces `rope_parameters` whole."""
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


def _derived_fields(raw: dict[str, Any], family: Family) -> dict[str, Any]:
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
    }


def _check_features(raw: Raw, latent: bool) -> None:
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
    # In dense Qwen models, only the layers from max_window_layers on have the window.
    first = raw.get("max_window_layers", 28) if raw["model_type"] in ("qwen2", "qwen3") else 0
    if raw.get("use_sliding_window") and first < raw["num_hidden_layers"]:
        raise UnsupportedError("sliding-window attention")


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
