"""What a mixer's Triton form may add to a step: tables, and the host's plan of its work."""

from typing import NamedTuple

from sluice.kernels.mixers.base import Mixer, Spec
from sluice.kernels.ops import Shape
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.rows import Step


class TritonBatch(NamedTuple):
    """A step's padded shape and its KV pool."""

    shape: Shape
    pool: KvPool


class TritonMixer(Mixer[Spec]):
    """The base of the mixers' Triton forms. They are built before the op set has its tables."""

    cascades = False  # whether `plan` may ask for a step of the kind "cascade"

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        """List the tables that this mixer needs, under names that `named` has made."""
        return {}

    def plan(self, step: Step, tokens: int) -> bool:
        """Queue the tables of a step padded to this many tokens, and tell whether it cascades.

        It is not called for a step that `metadata_reuse.py` finds the tables to serve already.
        """
        return False

    def named(self, table: str) -> str:
        """Make a table's name unique to this spec."""
        return f"{table} of {self.spec}"
