"""Checked reads of config.json's values, for the families' readers.

They raise KeyError for a missing key, and ValueError for a value that makes no model.
"""

from typing import Annotated, Any

import msgspec

RawConfig = dict[str, Any]

EXPERT_COUNT_KEYS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]


def expert_fields(**fields: Any) -> RawConfig:
    """Return ModelConfig's `experts`, which is None if no layer has any."""
    return {"experts": fields if fields["layers"] else None}


def all_layers(raw: RawConfig) -> range:
    return range(read_int(raw, "num_hidden_layers"))


def read_int(raw: RawConfig, key: str, default: int | None = None, least: int = 1) -> int:
    value = raw[key] if default is None else raw.get(key, default)
    kind = Annotated[int, msgspec.Meta(ge=least)]
    return convert(key, value, kind, f"a whole number from {least} up")


def convert(key: str, value: Any, kind: Any, wanted: str) -> Any:
    """Convert a key's value to the type `kind`. `wanted` describes that type in the error."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{key} is {value!r}, not {wanted}") from None


def layers_of_kind(raw: RawConfig, key: str, kind: str, other: str) -> list[int]:
    """Return the layers that a per-layer list marks as `kind`. All others must be `other`.

    The list may be longer than the model, which is then a larger one cut short.
    """
    kinds, layers = convert(key, raw[key], list | str, "a list"), all_layers(raw)
    if len(kinds) < len(layers) or not all(name in (kind, other) for name in kinds):
        raise ValueError(f"{key} must say {kind!r} or {other!r} for each of {len(layers)} layers")
    return [n for n in layers if kinds[n] == kind]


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
