"""Reading a folder's config.json with the keys of --hf-overrides in place of its own."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from sluice.shared.model.folder import read_json

Overrides = Mapping[str, Any]
NO_OVERRIDES: Overrides = MappingProxyType({})
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # the newer and the older name of one setting
WRAPPER_TYPE = "wrapper_type"  # the `model_type` of a multimodal model, beside its text model's
# The keys of a multimodal model's config that hold for its text model.
OUTER_KEYS = ["architectures", "dtype", "torch_dtype", "tie_word_embeddings"]
OUTER_KEYS += ["quantization_config", "compression_config"]
OUTER_KEYS += ["id2label", "num_labels", "problem_type"]


def read_config_json(folder: Path, overrides: Overrides) -> dict[str, Any]:
    """Return the text model's keys. As in vLLM, an override replaces a key's whole value.

    An override of the rope counts under whichever name the file has it.
    """
    written, overrides = _unnested(read_json(folder / "config.json")), text_model_keys(overrides)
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


def text_model_keys(overrides: Overrides) -> Overrides:
    """Return overrides with those under `text_config` beside the others, as both mean the same."""
    if not isinstance(nested := overrides.get("text_config"), dict):
        return overrides
    return {key: value for key, value in overrides.items() if key != "text_config"} | nested


def _unnested(written: dict[str, Any]) -> dict[str, Any]:
    text, kind = written.get("text_config"), written.get("model_type")
    if not isinstance(text, dict) or "num_hidden_layers" in written:
        return written
    outer = {key: written[key] for key in OUTER_KEYS if written.get(key) is not None}
    return {"model_type": kind} | text | outer | {WRAPPER_TYPE: kind}
