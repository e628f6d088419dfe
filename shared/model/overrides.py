"""Reading a folder's config.json with the keys of --hf-overrides in place of its own."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from sluice.shared.model.folder import read_json

Overrides = Mapping[str, Any]
NO_OVERRIDES: Overrides = MappingProxyType({})
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # the newer and the older name of one setting


def read_config_json(folder: Path, overrides: Overrides) -> dict[str, Any]:
    """Return config.json's content. As in vLLM, an override replaces a key's whole value.

    An override of the rope counts under whichever name the file has it.
    """
    written = read_json(folder / "config.json")
    for key in ROPE_KEYS:
        rope = written.get(key)
        if not isinstance(rope, dict):
            continue
        if "rope_theta" in rope and overrides.keys() & {"rope_theta", *ROPE_KEYS}:
            written["rope_theta"] = rope.pop("rope_theta")
        if overrides.keys() & ROPE_KEYS:
            del written[key]
    if "torch_dtype" in overrides:
        written.pop("dtype", None)
    return written | dict(overrides)
