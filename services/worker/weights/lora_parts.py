"""The parts of a model that a LoRA adapter can change, which its layers declare."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sluice.kernels.layers import LoraTarget
from sluice.kernels.runtime.base import DType
from sluice.kernels.state.adapters import UNIT, LoraBounds

EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})(\..+)")


class LoraPart(NamedTuple):
    """One linear layer of the checkpoint, or that layer of all of a mixture's experts."""

    number: int
    experts: int
    inputs: int
    outputs: int

    def sizes(self, rank: int) -> tuple[int, int]:
        """The elements that A and B take in a slot."""
        a, b = (-(-self.experts * rank * n // UNIT) * UNIT for n in (self.inputs, self.outputs))
        return a, b


def split_expert(module: str) -> tuple[str, int]:
    """Return the name of a module's part, and the number of its expert, which is 0 if none."""
    found = EXPERT.fullmatch(module)
    return (found[1] + found[3], int(found[2])) if found else (module, 0)


class LoraParts:
    """Numbers the parts, and finds them by name."""

    def __init__(self, dtype: DType) -> None:
        self.named: dict[str, LoraPart] = {}
        self._dtype = dtype

    def declare(self, outputs: Mapping[str, int], inputs: int) -> LoraTarget:
        """Declare the modules of one fused layer."""
        widths = {split_expert(module)[0]: size for module, size in outputs.items()}
        first, experts = len(self.named), len(outputs) // len(widths)
        for name, width in widths.items():
            self.named[name] = LoraPart(len(self.named), experts, inputs, width)
        return LoraTarget(first, tuple(widths.values()), experts, self._dtype)

    def bounds(self, slots: int, rank: int) -> LoraBounds:
        size = sum(sum(part.sizes(rank)) for part in self.named.values())
        return LoraBounds(slots, rank, len(self.named), size)
