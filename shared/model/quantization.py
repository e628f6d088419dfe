"""Which format each of a checkpoint's linear layers is in, from its `quantization_config`."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from sluice.shared.model.folder import read_json
from sluice.shared.model.overrides import NO_OVERRIDES, Overrides, read_config_json
from sluice.shared.model.weight_formats import BLOCK, SPAN, WIDE, FourBit, Fp8, WeightFormat

SPARED_KEYS = ["ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules"]
EVERY = ("*",)
LARGEST_GROUP = 128
NVFP4, MXFP4 = FourBit("fp4", 16), FourBit("fp4", 32)

Config = dict[str, Any]
# How a checkpoint stores a 4-bit weight. services/worker/weights/four_bit/ has a reader for each.
Packing = Literal["awq", "gptq", "gptq_v2", "ct_int4", "ct_nvfp4", "ct_mxfp4", "modelopt", "mxfp4"]
AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


class UnsupportedError(Exception):
    """A model has a feature that Sluice lacks and cannot ignore. The text names the feature."""


@dataclass(frozen=True)
class FormatRule:
    """Modules that have one format, as names, wildcards, or `re:` and a pattern."""

    format: WeightFormat
    packing: Packing | None = None  # in 4 bits
    targets: tuple[str, ...] = EVERY


@dataclass(frozen=True)
class Quantization:
    """Which linear layers are in FP8 and which in 4 bits. By default all are in FP8, by row."""

    blocks: bool = False  # of FP8's scales; else each row of a weight has one
    spared: tuple[str, ...] = ()  # modules that stay in 16 bits, whatever else names them
    targets: tuple[str, ...] = EVERY  # the modules in FP8
    four_bit: tuple[FormatRule, ...] = ()

    @property
    def formats(self) -> list[WeightFormat]:
        """The formats that its layers may have besides 16 bits, the narrowest first."""
        return [rule.format for rule in self.four_bit] + [Fp8(self.blocks)] * bool(self.targets)

    def format_of(self, *names: str) -> WeightFormat:
        """Return the format of a module, which may go by several names."""
        rule = None if self._spared.has(names) else self.rule_of(*names)
        return rule.format if rule else WIDE

    def rule_of(self, *names: str) -> FormatRule | None:
        """Return the rule that targets a module, spared or not."""
        return next((rule for rule, targets in self._rules if targets.has(names)), None)

    @cached_property
    def _spared(self) -> "ModuleNames":
        return ModuleNames(self.spared)

    @cached_property
    def _rules(self) -> list[tuple[FormatRule, "ModuleNames"]]:
        rules = [*self.four_bit, FormatRule(Fp8(self.blocks), targets=self.targets)]
        rules.sort(key=lambda rule: "*" in rule.targets)  # one that names a module comes first
        return [(rule, ModuleNames(rule.targets)) for rule in rules]


class ModuleNames:
    """The modules that a config lists. It may list thousands, so plain names are looked up."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain, self._patterns = set(), []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append((re.compile(entry[3:]), ""))
            elif re.search(r"[*?\[]", entry):
                self._patterns.append((re.compile(fnmatch.translate(f"*.{entry}.*")), "."))
            else:
                self._plain.add(entry.strip("."))

    def has(self, modules: tuple[str, ...]) -> bool:
        """True if an entry has one of these names, also as a multimodal checkpoint spells it."""
        names = [*modules, *(f"language_model.{module}" for module in modules)]
        names += [module.replace("model.", "model.language_model.", 1) for module in modules]
        if any(one.match(dot + name + dot) for one, dot in self._patterns for name in names):
            return True
        return bool(self._plain) and any(
            ".".join(parts[first:end]) in self._plain
            for parts in (name.split(".") for name in names)
            for first in range(len(parts))
            for end in range(first + 1, len(parts) + 1)
        )


def read_quantization(folder: Path, overrides: Overrides = NO_OVERRIDES) -> Quantization | None:
    """Read which layers a checkpoint has quantised, once `read_model_config` has accepted it.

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
    if not config:
        return None
    if not isinstance(config, dict):
        raise _unsupported(f"the quantization_config {config!r}")
    if isinstance(config.get("quantization"), dict):  # a copy of ModelOpt's own file
        config = config | config["quantization"]
    # ModelOpt's older exports name no method.
    method = str(config.get("quant_method") or ("modelopt" if "quant_algo" in config else None))
    if not (parser := PARSERS.get("modelopt" if method.startswith("modelopt") else method.lower())):
        raise _unsupported(f"the quant_method {method}")
    if not (rules := parser(config)):  # only its KV has scales
        return None
    in_fp8 = [rule for rule in rules if isinstance(rule.format, Fp8)]
    if len({rule.format for rule in in_fp8}) > 1:
        raise _unsupported("FP8 scales by block in some layers and not in others")
    spared = [str(name) for key in SPARED_KEYS for name in config.get(key) or ()]
    spared += [name for rule in rules if rule.format == WIDE for name in rule.targets]
    quantization = Quantization(
        any(rule.format == Fp8(blocks=True) for rule in in_fp8),
        tuple(spared),
        tuple(name for rule in in_fp8 for name in rule.targets),
        tuple(rule for rule in rules if rule.packing),
    )
    quantization.rule_of(), quantization.format_of()  # which compiles every pattern
    return quantization


def _fp8(config: Config) -> list[FormatRule]:
    if (kind := config.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise _unsupported(f"FP8 of the kind {kind}")
    return [FormatRule(_fp8_by(config.get("weight_block_size")))]


def _awq(config: Config) -> list[FormatRule]:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm" or config.get("backend") == "llm-awq":
        raise _unsupported(f"AWQ's {'llm-awq' if version == 'gemm' else version} packing")
    bits = config.get("bits", config.get("w_bit", 4))
    group = config.get("group_size", config.get("q_group_size", LARGEST_GROUP))
    return [FormatRule(_int4("AWQ", bits, group), "awq")]


def _gptq(config: Config) -> list[FormatRule]:
    stored: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
    stored = "marlin" if config.get("is_marlin_format") else stored
    if stored not in ("gptq", "gptq_v2"):
        raise _unsupported(f"GPTQ's {stored} packing")
    for key, plain in (("pack_dtype", "int32"), ("rotation", None)):
        if (config.get(key) or plain) != plain:
            raise _unsupported(f"GPTQ's {key} {config[key]}")

    def rule(keys: Config, targets: Iterable[str]) -> FormatRule:
        group, scattered = keys.get("group_size", LARGEST_GROUP), bool(keys.get("desc_act"))
        format = _int4("GPTQ", keys.get("bits", 4), group, ordered=scattered)
        return FormatRule(format, stored, tuple(targets))

    rules = [  # GPTQModel's exceptions: `-:` leaves modules out
        FormatRule(WIDE, targets=(f"re:{pattern[2:]}",))
        if pattern.startswith("-:")
        else rule(config | changes, [f"re:{pattern.removeprefix('+:')}"])
        for pattern, changes in dict(config.get("dynamic") or {}).items()
    ]
    listed = [name for names in config.get("modules_in_block_to_quantize") or () for name in names]
    return [*rules, rule(config, listed or EVERY)]


def _auto_round(config: Config) -> list[FormatRule]:
    """AutoRound packs as GPTQ or AWQ does. `extra_config` has exceptions, by name or pattern."""
    stored = config.get("packing_format") or "auto_round:auto_gptq"
    if stored not in AUTO_ROUND_PACKINGS:
        raise _unsupported(f"AutoRound's {stored} packing")

    def rule(keys: Config) -> FormatRule:
        if keys["bits"] >= 16:
            return FormatRule(WIDE)
        if (kind := keys.get("data_type") or "int") != "int":
            raise _unsupported(f"AutoRound's data_type {kind}")
        if (keys.get("act_bits") or 16) < 16:
            raise _unsupported(f"AutoRound's act_bits {keys['act_bits']}")
        format = _int4("AutoRound", keys["bits"], keys["group_size"])
        return FormatRule(format, AUTO_ROUND_PACKINGS[stored])

    layers = defaultdict(list)
    for name, changes in dict(config.get("extra_config") or {}).items():
        is_pattern = re.search(r"[*+?^$()\[\]{}|\\]", name)
        layers[rule(config | changes)].append(f"re:.*(?:{name})" if is_pattern else name)
    return [*(replace(one, targets=tuple(names)) for one, names in layers.items()), rule(config)]


def _compressed_tensors(config: Config) -> list[FormatRule]:
    if config.get("transform_config"):
        raise UnsupportedError("weights that were rotated (transform_config)")
    if (sparse := dict(config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedError(f"weights stored as {sparse}")
    rules = []
    for group in map(dict, dict(config.get("config_groups") or {}).values()):
        targets = ["*" if name == "Linear" else str(name) for name in group.get("targets") or EVERY]
        rule = _scheme(group["weights"], group.get("format") or config.get("format"))
        rules.append(replace(rule, targets=tuple(targets)))
    return rules


def _scheme(weights: Config, stored: str | None) -> FormatRule:
    """Read the format of one of compressed-tensors' groups."""
    kind, bits, strategy = weights["type"], weights["num_bits"], weights["strategy"]
    group, symmetric = weights.get("group_size"), weights.get("symmetric", True)
    if (kind, bits) == ("float", 8) and strategy in ("tensor", "channel", "block"):
        return FormatRule(_fp8_by(weights.get("block_structure") if strategy == "block" else None))
    if bits == 4 and stored and not stored.endswith(("pack-quantized", "mixed-precision")):
        raise _unsupported(f"4 bits in compressed-tensors' {stored} format")
    if kind == "int" and strategy in ("group", "channel"):
        scattered = weights.get("actorder") in (True, "group", "dynamic")
        format = _int4("compressed-tensors' INT", bits, group or -1, symmetric, scattered)
        return FormatRule(format, "ct_int4")
    if (kind, bits, symmetric, strategy, group) == ("float", 4, True, "tensor_group", 16):
        return FormatRule(NVFP4, "ct_nvfp4")
    if (kind, bits, symmetric, strategy, group) == ("float", 4, True, "group", 32):
        return FormatRule(MXFP4, "ct_mxfp4")
    size = f" of {group}" if group else ""
    raise _unsupported(f"the type {kind} of {bits} bits, scaled by {strategy}{size}")


def _modelopt(config: Config) -> list[FormatRule]:
    def rule(keys: Config) -> FormatRule:
        algorithm, group = keys["quant_algo"], keys.get("group_size") or NVFP4.group
        if algorithm == "FP8":
            return FormatRule(_fp8_by(keys.get("weight_block_size")))
        if algorithm not in ("NVFP4", "W4A16_NVFP4") or keys.get("pre_quant_scale"):
            scaled = " with pre_quant_scale" if keys.get("pre_quant_scale") else ""
            raise _unsupported(f"ModelOpt's {algorithm}{scaled}")
        if group != NVFP4.group:
            raise _unsupported(f"NVFP4 in groups of {group}")
        return FormatRule(NVFP4, "modelopt")

    if config["quant_algo"] != "MIXED_PRECISION":
        return [rule(config)] if config["quant_algo"] else []
    layers = defaultdict(list)
    for name, keys in dict(config["quantized_layers"]).items():
        layers[rule(dict(keys))].append(str(name))
    return [replace(one, targets=tuple(names)) for one, names in layers.items()]


def _fp8_by(block: Any) -> Fp8:
    if block not in (None, [BLOCK, BLOCK]):
        raise _unsupported(f"FP8 by blocks of {block}")
    return Fp8(blocks=block is not None)


def _int4(
    method: str, bits: Any, group: Any, symmetric: bool = False, ordered: bool = False
) -> FourBit:
    """Choose the served format. A larger group, or a whole row (-1), repeats its scale."""
    if bits != 4:
        raise _unsupported(f"{method} of {bits} bits")
    if group != -1 and (not isinstance(group, int) or group <= 0 or group % SPAN):
        raise _unsupported(f"{method} in groups of {group}")
    served = SPAN if group == -1 else math.gcd(group, LARGEST_GROUP)
    return FourBit("symmetric" if symmetric else "asymmetric", served, ordered and group != -1)


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"quantised weights with {what}")


PARSERS: dict[str, Callable[[Config], list[FormatRule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": lambda config: [FormatRule(MXFP4, "mxfp4", ("experts",))],
}
