"""Checked reads of config.json's values, and of the parts that many families have alike.

They raise KeyError for a missing key, ValueError for a value that makes no model, and
UnsupportedError for a feature that Sluice lacks.
"""

from typing import Annotated, Any, get_args

import msgspec

from sluice.shared.model.layers import (
    ActivationConfig,
    AttentionConfig,
    MlpConfig,
    Positive,
    Rope,
    RopeType,
)
from sluice.shared.model.quantization import UnsupportedError

RawConfig = dict[str, Any]

EXPERT_COUNT_KEYS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]
ACTIVATIONS: dict[str, ActivationConfig] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`


def read_int(raw: RawConfig, key: str, default: int | None = None, least: int = 1) -> int:
    value = raw[key] if default is None else raw.get(key, default)
    kind = Annotated[int, msgspec.Meta(ge=least)]
    return convert(key, value, kind, f"a whole number from {least} up")


def read_float(raw: RawConfig, key: str, default: float | None = None) -> float:
    value = raw[key] if default is None else raw.get(key, default)
    return convert(key, value, Positive, "a positive number")


def read_bool(raw: RawConfig, key: str, default: bool = False) -> bool:
    return convert(key, raw.get(key, default), bool, "true or false")


def convert(key: str, value: Any, kind: Any, wanted: str) -> Any:
    """Convert a key's value to the type `kind`. `wanted` describes that type in the error."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{key} is {value!r}, not {wanted}") from None


def without_nulls(values: RawConfig) -> RawConfig:
    return {key: value for key, value in values.items() if value is not None}


def all_layers(raw: RawConfig) -> range:
    return range(read_int(raw, "num_hidden_layers"))


def layers_of_kind(raw: RawConfig, key: str, kind: str, other: str) -> list[int]:
    """Return the layers that a per-layer list marks as `kind`. All others must be `other`.

    The list may be longer than the model, which is then a larger one cut short.
    """
    kinds, layers = convert(key, raw[key], list | str, "a list"), all_layers(raw)
    if len(kinds) < len(layers) or not all(name in (kind, other) for name in kinds):
        raise ValueError(f"{key} must say {kind!r} or {other!r} for each of {len(layers)} layers")
    return [n for n in layers if kinds[n] == kind]


def is_sliding(raw: RawConfig, number: int, period: int) -> bool:
    """True if `layer_types` gives a layer a window. By default all but every period-th have one."""
    if "layer_types" in raw:
        return number in layers_of_kind(raw, "layer_types", SLIDING, FULL)
    return (number + 1) % period != 0


def read_aliased_int(raw: RawConfig, aliases: list[str], default: int, least: int = 1) -> int:
    """Read an integer that goes by several keys. Those that are present must agree."""
    found = {key: read_int(raw, key, least=least) for key in aliases if key in raw}
    if len(set(found.values())) > 1:
        raise ValueError(f"{' and '.join(found)} differ")
    return next(iter(found.values()), default)


def require_values(raw: RawConfig, **supported: Any) -> None:
    """Refuse each of these keys that is present with another value."""
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise ValueError(f"{key} is {raw[key]!r}, and Sluice supports only {value!r}")


def require_full_attention(raw: RawConfig, first_windowed: int = 0) -> None:
    """Refuse a window, for a family that is served without."""
    if kinds := set(raw.get("layer_types", [])) - {FULL, "attention"}:
        raise UnsupportedError(f"layers of the type {min(kinds)} (layer_types)")
    if raw.get("use_sliding_window") and first_windowed < len(all_layers(raw)):
        raise UnsupportedError("sliding-window attention")


def read_activation(raw: RawConfig, key: str = "hidden_act") -> ActivationConfig:
    if (name := raw.get(key, "silu")) not in ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r}")
    return ACTIVATIONS[name]


def read_mlp(raw: RawConfig, size: int | None = None, bias: bool = False) -> MlpConfig:
    """Read a gated MLP, of `intermediate_size` unless a size is given."""
    return MlpConfig(size or read_int(raw, "intermediate_size"), bias, read_activation(raw))


def read_attention(raw: RawConfig, partial_rope: bool = False, **features: Any) -> AttentionConfig:
    """Read grouped-query attention's heads and rope. `features` are its other fields."""
    heads = read_int(raw, "num_attention_heads")
    width = read_int(raw, "head_dim", read_int(raw, "hidden_size") // heads)
    return AttentionConfig(
        num_attention_heads=heads,
        num_key_value_heads=read_int(raw, "num_key_value_heads", heads),
        head_dim=width,
        rope=read_rope(raw, width, partial_rope),
        **features,
    )


def given_rope(raw: RawConfig) -> RawConfig:
    """Return the rope's keys. As in transformers, `rope_scaling` hides all of `rope_parameters`."""
    return dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})


def read_rope(raw: RawConfig, head_dim: int, partial: bool = False) -> Rope:
    """Read the rope of heads of this width. A family says if it may cover only a part of them."""
    given, longest = given_rope(raw), read_int(raw, "max_position_embeddings")
    if any(isinstance(value, dict) for value in given.values()):
        raise UnsupportedError("a rope for each type of layer")
    rope = {"rope_theta": raw["rope_theta"], "rope_type": given.get("type") or "default"}
    rope |= without_nulls(given) | {"truncate": given.get("truncate", True) or False}
    if (kind := rope["rope_type"]) not in get_args(RopeType):
        kinds = ", ".join(get_args(RopeType))
        raise ValueError(f"its rope has the type {kind!r}, and Sluice has {kinds}")

    original = "original_max_position_embeddings"
    if kind in ("llama3", "yarn") and original in raw:
        rope[original] = raw[original]
    rope.setdefault(original, longest)
    if kind == "yarn" and "factor" in given and "factor" not in rope:
        rope["factor"] = longest / rope[original]
    if kind in ("linear", "llama3", "yarn") and "factor" not in rope:
        raise ValueError(f"its {kind} rope has no factor")

    part = read_float(raw | rope, "partial_rotary_factor", 1.0)
    if part > 1 or (part < 1 and not partial and kind != "proportional"):
        raise UnsupportedError(f"a partial rotary factor of {part}")
    width, proportion = (head_dim, part) if kind == "proportional" else (int(head_dim * part), 1)
    if width % 2:
        raise ValueError(f"its rope needs an even head_dim to rotate, not {width}")
    return msgspec.convert(rope | {"width": width, "proportion": proportion}, Rope, strict=False)
