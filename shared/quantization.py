"""Which of a checkpoint's linear layers are in FP8, from its `quantization_config`."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

BLOCK = 128  # the side of the squares of a weight that share a scale, in checkpoints that have them
SPARED_KEYS = ["ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules"]


@dataclass(frozen=True)
class Quantization:
    blocks: bool = False  # else each line of a weight has a scale
    spared: tuple[str, ...] = ()  # modules not in FP8: names, wildcards, or `re:` and a pattern

    def spares(self, module: str) -> bool:
        return any(
            re.match(entry[3:], module)
            if entry.startswith("re:")
            else fnmatchcase(f".{module}.", f"*.{entry}.*")
            for entry in self.spared
        )


def parse_quantization(config: Any) -> Quantization | None:
    """None for any other kind of quantisation."""
    if not isinstance(config, dict):
        return None
    method, block = config.get("quant_method"), config.get("weight_block_size")
    if method == "compressed-tensors":
        groups = [dict(group)["weights"] for group in dict(config["config_groups"]).values()]
        kinds = {
            (group["type"], group["num_bits"], group["strategy"] == "block") for group in groups
        }
        if kinds not in ({("float", 8, False)}, {("float", 8, True)}):
            return None
        block = groups[0].get("block_structure")
    elif method not in ("fp8", "fbgemm_fp8") and (method, config.get("quant_algo")) != (
        "modelopt",
        "FP8",
    ):
        return None
    if block not in (None, [BLOCK, BLOCK]) or config.get("fmt", "e4m3") != "e4m3":
        return None
    spared = tuple(str(name) for key in SPARED_KEYS for name in config.get(key) or ())
    for entry in spared:
        re.compile(entry[3:] if entry.startswith("re:") else "")
    return Quantization(block is not None, spared)
