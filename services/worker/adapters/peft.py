"""Reads a folder that PEFT has saved into the A and B of each of the model's modules."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from sluice.services.worker.weights.checkpoint import read_safetensors
from sluice.services.worker.weights.lora_parts import LoraParts, split_expert
from sluice.services.worker.weights.parameters import EMBEDDING, HEAD, Parameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import ADAPTER_CONFIG, read_json

ADAPTER_FILE = "adapter_model.safetensors"
FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_([AB])(?:\.\w+)?\.weight")
MERGE = "Merge it into the model's weights."
# Each changes more than a linear layer's result by B @ A.
UNSUPPORTED = """use_dora lora_bias modules_to_save trainable_token_indices layer_replication
    alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config monteclora_config"""
CHANGES_THE_BASE = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")
FIRST_TO_ORIENT_STACKS = (0, 19)  # PEFT took any stack for [experts, inputs, outputs] until then

Rank = Annotated[int, msgspec.Meta(ge=1)]


class PeftConfig(msgspec.Struct, frozen=True):
    """What of adapter_config.json bears on the result, with PEFT's defaults."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    peft_version: str = ""

    def rank_and_scale(self, *names: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, names, self.r)
        alpha = _by_pattern(self.alpha_pattern, names, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


class Factors(NamedTuple):
    """A module's delta, scale * b @ a."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float


def read_peft_config(folder: Path) -> PeftConfig:
    raw = {k: v for k, v in read_json(folder / ADAPTER_CONFIG).items() if v is not None}
    if (kind := str(raw.get("peft_type", "LORA"))).upper() != "LORA":
        raise SluiceError(f"Its peft_type is {kind}, and Sluice applies only LORA. {MERGE}")
    if key := next((key for key in UNSUPPORTED.split() if raw.get(key)), None):
        raise SluiceError(f"It sets {key}, which Sluice cannot apply. {MERGE}")
    if (init := str(raw.get("init_lora_weights")).lower()).startswith(CHANGES_THE_BASE):
        raise SluiceError(
            f"Its init_lora_weights is {init}, which changes the base weights. Have PEFT convert "
            "it as it saves, with path_initial_model_for_weight_conversion."
        )
    try:
        config = msgspec.convert(raw, PeftConfig, strict=False)
        config.rank_and_scale("")
    except (msgspec.ValidationError, re.error) as error:
        raise SluiceError(f"Its {ADAPTER_CONFIG} is not valid: {error}") from error
    return config


class PeftReader:
    """Reads adapters for one model. `params` are the whole model's, and need no memory."""

    def __init__(self, params: Parameters, max_rank: int) -> None:
        assert params.lora
        self.parts: LoraParts = params.lora
        self._params = params
        self._max_rank = max_rank

    def read(self, folder: Path) -> dict[str, Factors]:
        """Return the factors by the model's names for its modules, as views of the mapped file."""
        config, modules = read_peft_config(folder), dict[str, Factors]()
        for stored, a, b in self._pairs(read_safetensors(folder / ADAPTER_FILE)):
            for module, factors in self._served(config, stored, a, b):
                if module in modules:
                    raise SluiceError(f"It adapts {module} twice.")
                if self._is_applied(stored, module, factors):
                    modules[module] = factors
        return modules

    def _pairs(
        self, tensors: dict[str, np.ndarray]
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield each A with its B, and the name that PEFT knows their module by."""
        if not tensors:
            raise SluiceError(f"Its {ADAPTER_FILE} has no tensors.")
        tensors = {name.removeprefix("base_model.model."): one for name, one in tensors.items()}
        adapts_head = any("lm_head.lora_" in name for name in tensors)
        for name, values in tensors.items():
            if not (found := FACTOR.fullmatch(name)):
                if not (adapts_head and self._is_frozen_table(name, values)):
                    raise SluiceError(
                        f"It has {name}, which is no A or B of a linear layer. {MERGE}"
                    )
                continue
            other = name[: found.start(2)] + "AB".replace(found[2], "") + name[found.end(2) :]
            if other not in tensors:
                raise SluiceError(f"It has {name}, but no {other}.")
            if found[2] == "B":
                continue
            a, b = values, tensors[other]
            if a.ndim == 2 and b.shape[1:] == a.shape[:1]:
                yield found[1], a, b
            elif b.any():  # a convolution's that is still zero changes nothing
                problem = f"The A and B of {found[1]} are {a.shape} and {b.shape}"
                raise SluiceError(f"{problem}, which no linear layer has.")

    def _is_frozen_table(self, name: str, values: np.ndarray) -> bool:
        """PEFT saves the base model's head and embedding beside an adapter of the head."""
        name = self._params.names.renamed(name.replace(".base_layer", ""))
        return name in (HEAD, EMBEDDING) and values.shape == self._params.named[EMBEDDING].shape

    def _served(
        self, config: PeftConfig, stored: str, a: np.ndarray, b: np.ndarray
    ) -> Iterator[tuple[str, Factors]]:
        """Take a stored module apart as its weight is taken apart."""
        names = self._params.names
        name = names.renamed(f"{stored}.weight")
        if name.endswith(".experts.weight"):
            yield from self._unstacked(config, stored, name.removesuffix(".weight"), a, b)
            return
        scale = _scale(config, len(a), stored, f"{stored}.weight")
        try:
            pieces = split(b) if (split := names.splitter(name)) else {name: b}
        except (ValueError, IndexError, SluiceError) as error:
            raise _misfit(stored, a, b) from error
        for name, own in pieces.items():
            yield name.removesuffix(".weight"), Factors(a, own, scale)

    def _unstacked(
        self, config: PeftConfig, stored: str, module: str, a: np.ndarray, b: np.ndarray
    ) -> Iterator[tuple[str, Factors]]:
        """Split an adapter of `target_parameters`, whose shape alone tells which stack it is of.

        A is [experts * rank, inputs], and B is [outputs, rank * experts].
        """
        down = self.parts.named.get(f"{module}.down_proj")
        if down is None or len(a) % down.experts:
            raise _misfit(stored, a, b)
        stacks = {(down.outputs, 2 * down.inputs): "gate_up", (down.inputs, down.outputs): "down"}
        is_transposed = bool(self._params.names.splitter(f"{module}.down_proj"))
        version = tuple(map(int, re.findall(r"\d+", config.peft_version)[:2]))
        is_old = bool(version) and version < FIRST_TO_ORIENT_STACKS and not is_transposed
        each_a = a.reshape(down.experts, -1, a.shape[1])
        each_b = b.reshape(len(b), -1, down.experts).transpose(2, 0, 1)
        ways = [(each_a, each_b), (each_b.swapaxes(1, 2), each_a.swapaxes(1, 2))]
        for each_a, each_b in reversed(ways) if is_old else ways:
            if kind := stacks.get((each_a.shape[2], each_b.shape[1])):
                scale = _scale(config, each_a.shape[1], f"{stored}.{kind}_proj")
                stack = {
                    f"{module}.{kind}_proj": each_b.swapaxes(1, 2) if is_transposed else each_b
                }
                for name, own in self._params.names.served(stack, stored).items():
                    name = name.removesuffix(".weight")
                    yield name, Factors(each_a[split_expert(name)[1]], own, scale)
                return
        raise _misfit(stored, a, b)

    def _is_applied(self, stored: str, module: str, factors: Factors) -> bool:
        """Check a module's factors. False if they change nothing, though the model lacks it."""
        (a, b, _), (name, expert) = factors, split_expert(module)
        if (part := self.parts.named.get(name)) is None or expert >= part.experts:
            is_run = self._params.names.is_served(module)
            if not is_run or module.startswith(tuple(self._params.ignored_modules)) or not b.any():
                return False  # as a vision tower's B is still zero after training on text
            raise SluiceError(f"It adapts {stored}, where Sluice cannot apply an adapter. {MERGE}")
        if (a.shape[1], len(b)) != (part.inputs, part.outputs):
            raise _misfit(stored, a, b)
        if len(a) > self._max_rank:
            problem = f"It has a rank of {len(a)} in {stored}"
            raise SluiceError(f"{problem}, and --max-lora-rank is {self._max_rank}.")
        return True


def _by_pattern(values: dict[str, Any], names: tuple[str, ...], default: Any) -> Any:
    """PEFT takes the first pattern that matches the end of a name, from a dot on."""
    matching = (p for p in values for name in names if re.match(rf"(.*\.)?({p})$", name))
    return values.get(next(matching, None), default)  # type: ignore[arg-type]


def _scale(config: PeftConfig, rank: int, *names: str) -> float:
    expected, scale = config.rank_and_scale(*names)
    if rank != expected:
        raise SluiceError(f"{names[0]} has a rank of {rank}, and {ADAPTER_CONFIG} says {expected}.")
    if not math.isfinite(scale):
        raise SluiceError(f"The alpha of {names[0]} is not finite.")
    return scale


def _misfit(stored: str, a: np.ndarray, b: np.ndarray) -> SluiceError:
    return SluiceError(
        f"Its {stored} takes {a.shape[1]} inputs to {len(b)} outputs, which does not fit the "
        "served model. It was trained on another."
    )
