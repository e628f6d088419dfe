"""Which of a checkpoint's linear layers are in FP8, from its `quantization_config`."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sluice.shared.model.folder import read_json
from sluice.shared.model.overrides import NO_OVERRIDES, Overrides, read_config_json
from sluice.shared.model.weight_formats import BLOCK, WIDE, Fp8, WeightFormat

SPARED_KEYS = ["ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules"]
MODELOPT = ("modelopt", "FP8")  # its older exports name no method
OTHER_KINDS = "quantised weights other than FP8 (E4M3) by tensor, by line or by blocks of 128"


class UnsupportedError(Exception):
    """A model has a feature that Sluice lacks and cannot ignore. The text names the feature."""


@dataclass(frozen=True)
class Quantization:
    """Which linear layers are in FP8, and whether their scales go by block or by row."""

    blocks: bool = False  # else each row of a weight has a scale
    spared: tuple[str, ...] = ()  # modules not in FP8: names, wildcards, or `re:` and a pattern
    targets: tuple[str, ...] = ("*",)  # the modules that may be in FP8, in the same forms

    @property
    def formats(self) -> list[WeightFormat]:
        """The formats that its layers may have besides 16 bits, the main one first."""
        return [Fp8(self.blocks)]

    def format_of(self, *names: str) -> WeightFormat:
        """Return the format of a module, which may go by several names."""
        is_spared = _matches(names, self.spared) or not _matches(names, self.targets)
        return WIDE if is_spared else Fp8(self.blocks)


def is_mxfp4(config: Any) -> bool:
    """True for the `quantization_config` of weights that are widened to 16 bits as they load."""
    return isinstance(config, dict) and config.get("quant_method") == "mxfp4"


def read_quantization(folder: Path, overrides: Overrides = NO_OVERRIDES) -> Quantization | None:
    """Read which layers a checkpoint has in FP8, once `read_model_config` has accepted it.

    ModelOpt may keep that in a file of its own.
    """
    config = read_config_json(folder, overrides)
    described = config.get("quantization_config") or config.get("compression_config")
    return parse_quantization(
        described or read_json(folder / "hf_quant_config.json", optional=True).get("quantization")
    )


def parse_quantization(config: Any) -> Quantization | None:
    """Parse a `quantization_config`.

    Return None if no weight is served quantised, and raise `UnsupportedError` for an unknown kind.
    """
    if not config or is_mxfp4(config):
        return None
    if not isinstance(config, dict):
        raise UnsupportedError(OTHER_KINDS)
    method, block = config.get("quant_method", "modelopt"), config.get("weight_block_size")
    targets = ["*"]
    if method == "compressed-tensors":
        if config.get("transform_config"):
            raise UnsupportedError("weights that were rotated (transform_config)")
        groups = [dict(group) for group in dict(config.get("config_groups") or {}).values()]
        if not groups:  # only its KV has scales
            return None
        block = _block_of([group["weights"] for group in groups])
        named = (name for group in groups for name in group.get("targets") or ["Linear"])
        targets = ["*" if name == "Linear" else str(name) for name in named]
    elif method == "modelopt" and config.get("quant_algo", "") is None:  # the same
        return None
    elif method not in ("fp8", "fbgemm_fp8") and (method, config.get("quant_algo")) != MODELOPT:
        raise UnsupportedError(OTHER_KINDS)
    if block not in (None, [BLOCK, BLOCK]) or config.get("fmt", "e4m3") not in (
        "e4m3",
        "float8_e4m3fn",
    ):
        raise UnsupportedError(OTHER_KINDS)
    spared = tuple(str(name) for key in SPARED_KEYS for name in config.get(key) or ())
    for entry in (*spared, *targets):
        re.compile(entry[3:] if entry.startswith("re:") else "")
    return Quantization(block is not None, spared, tuple(targets))


def _block_of(schemes: list[dict[str, Any]]) -> Any:
    """Return the shape of the blocks that share a scale in compressed-tensors' groups, if any."""
    kinds = {(one["type"], one["num_bits"], one["strategy"] == "block") for one in schemes}
    if kinds not in ({("float", 8, False)}, {("float", 8, True)}):
        raise UnsupportedError(OTHER_KINDS)
    return schemes[0].get("block_structure")


def _matches(modules: tuple[str, ...], entries: tuple[str, ...]) -> bool:
    """True if an entry has one of these names, also as a multimodal checkpoint would spell it."""
    names = [*modules, *(f"language_model.{module}" for module in modules)]
    names += [module.replace("model.", "model.language_model.", 1) for module in modules]
    return any(
        re.match(entry[3:], name)
        if entry.startswith("re:")
        else fnmatchcase(f".{name}.", f"*.{entry}.*")
        for entry in entries
        for name in names
    )
