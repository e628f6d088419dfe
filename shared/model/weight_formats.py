"""The formats in which a linear layer's weight is served.

A format lists the tensors that hold a weight, and says how its sides, and so its shards, must
align. An op set picks its kernel by `Linear.format`, and `quantization.py` says which layer has
which. The readers of checkpoints are in services/worker/weights/.
"""

from dataclasses import dataclass
from typing import Literal

BLOCK = 128  # the side of the squares of a weight that share a scale, in checkpoints that have them
SCALE = "_scale"  # after the name of a weight in FP8, the name of its scales
SCALES, FACTORS, ORDER = "_scales", "_factors", "_order"  # the same, for a weight in 4 bits
BAND, SPAN = 16, 32  # in 4 bits: the rows whose scales lie together, and the columns whose codes do

# By what follows the weight's name: a tensor's shape, and its type if that is not the model's.
WeightTensors = dict[str, tuple[tuple[int, ...], str | None]]


@dataclass(frozen=True)
class WeightFormat:
    """A weight in the model's own type. The other formats are subclasses."""

    @property
    def name(self) -> str:
        return "16 bits"

    @property
    def rounds_inputs(self) -> bool:
        """True if the layer's input is rounded to FP8, which not every card can do."""
        return False

    @property
    def alignment(self) -> tuple[int, int]:
        """What the rows and the inputs of a weight, or of a shard, must be multiples of."""
        return 1, 1

    @property
    def constraint(self) -> str:
        """The alignment in words, for errors."""
        return ""

    def tensors(self, rows: int, inputs: int) -> WeightTensors:
        return {"": ((rows, inputs), None)}


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """E4M3, with a scale for each row or for each square. kernels/fp8.py has its arithmetic."""

    blocks: bool = False

    @property
    def name(self) -> str:
        return "fp8"

    @property
    def rounds_inputs(self) -> bool:
        return True

    @property
    def alignment(self) -> tuple[int, int]:
        return (BLOCK, BLOCK) if self.blocks else (1, 1)

    @property
    def constraint(self) -> str:
        return f"FP8 scales by block need multiples of {BLOCK}"

    def tensors(self, rows: int, inputs: int) -> WeightTensors:
        scales = (rows // BLOCK, inputs // BLOCK) if self.blocks else (rows, 1)
        return {"": ((rows, inputs), "float8_e4m3fn"), SCALE: (scales, "float32")}


@dataclass(frozen=True)
class FourBit(WeightFormat):
    """The one layout of all 4-bit checkpoints. kernels/four_bit.py draws it."""

    kind: Literal["symmetric", "asymmetric", "fp4"]  # the first two are INT4
    group: int  # the inputs that share a scale: 32, 64 or 128, or in FP4 16 or 32
    ordered: bool = False  # its columns are sorted by group, as `desc_act` scatters them

    @property
    def name(self) -> str:
        return "int4" if self.kind != "fp4" else "nvfp4" if self.group == 16 else "mxfp4"

    @property
    def description(self) -> str:
        if self.kind == "fp4":
            return self.name.upper()
        return f"{self.kind} INT4 in groups of {self.group}{' with desc_act' * self.ordered}"

    @property
    def alignment(self) -> tuple[int, int]:
        return BAND, max(self.group, SPAN)

    @property
    def constraint(self) -> str:
        rows, inputs = self.alignment
        return f"{self.description} needs multiples of {rows} outputs and of {inputs} inputs"

    def tensors(self, rows: int, inputs: int) -> WeightTensors:
        scales = rows // BAND, inputs // self.group, BAND
        tensors: WeightTensors = {"": ((rows, inputs // 8), "int32")}
        if self.kind == "fp4":
            tensors |= {SCALES: (scales, "uint8"), FACTORS: ((rows,), "float32")}
        else:
            tensors[SCALES] = (*scales, 2) if self.kind == "asymmetric" else scales, None
        return tensors | ({ORDER: ((1, inputs), "int32")} if self.ordered else {})

    def holds(self, other: "FourBit") -> bool:
        """True if any weight in the other format can be put in this one, with the same values."""
        is_kind = other.kind == self.kind or (other.kind, self.kind) == ("symmetric", "asymmetric")
        return is_kind and other.group % self.group == 0 and other.ordered <= self.ordered


WIDE = WeightFormat()
