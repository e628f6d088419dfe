"""The processor that kernels are compiled for, and the tile sizes that suit its registers."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm


@dataclass(frozen=True)
class Target:
    """A processor to compile for. The default is the oldest of this machine's architecture."""

    cpu: str = ""
    features: str = ""
    lanes: int = 4  # of fp32, in a vector
    tile_tokens: int = 4  # a matmul keeps two vectors of sums in registers for each

    @property
    def panel(self) -> int:
        """How many rows of a weight are packed side by side."""
        return 2 * self.lanes

    @property
    def has_half(self) -> bool:
        """Whether the processor can convert fp16 to fp32."""
        return not {"+f16c", "+neon"}.isdisjoint(self.features.split(","))

    @property
    def description(self) -> str:
        return {16: "AVX-512", 8: "AVX2"}.get(self.lanes, "128-bit vectors")


def target_for(cpu: str, features: str) -> Target:
    present = set(features.split(","))
    if {"+avx512f", "+avx512bw"} <= present:
        return Target(cpu, features, lanes=16, tile_tokens=8)
    if {"+avx2", "+fma"} <= present:
        return Target(cpu, features, lanes=8, tile_tokens=6)
    return Target(cpu, features)


@cache
def host_target() -> Target:
    try:
        return target_for(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on this system
        return Target()
