"""The formats in which a linear layer's weight is served.

A format lists the tensors that hold a weight, and says how its sides, and so its shards, must
align. An op set picks its kernel by `Linear.format`, and `quantization.py` says which layer has
which. The readers of checkpoints are in services/worker/weights/.
"""

from dataclasses import dataclass

BLOCK = 128  # the side of the squares of a weight that share a scale, in checkpoints that have them
SCALE = "_scale"  # after the name of a weight in FP8, the name of its scales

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


WIDE = WeightFormat()
