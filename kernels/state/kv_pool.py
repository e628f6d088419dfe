"""The KV pool. It is block-major: all layers of a block are contiguous, so a swap is one copy.

    pool    | block 0 (null) | block 1 | block 2 | ...
    block   | layers.0.keys | layers.0.values | layers.1.keys | ...
    region  [heads, block_size, width]

Padding and finished rows write to the null block, which nothing reads.
"""

from dataclasses import dataclass

from sluice.kernels.runtime.base import NUMPY_TYPES, DType, Pointer
from sluice.kernels.runtime.device import Device

NULL_BLOCK = 0


@dataclass(frozen=True)
class Region:
    """The place within each block of one layer's keys, values or latent vectors."""

    offset: int  # in elements, from the start of a block
    heads: int
    width: int


class CacheLayout:
    """The named regions of a block, which a model declares as it builds its layers."""

    def __init__(self, block_size: int, dtype: DType) -> None:
        self.block_size = block_size
        self.dtype = dtype
        self.regions: dict[str, Region] = {}
        self.block_elements = 0

    def declare(self, name: str, heads: int, width: int) -> Region:
        assert name not in self.regions
        self.regions[name] = Region(self.block_elements, heads, width)
        self.block_elements += heads * self.block_size * width
        return self.regions[name]

    @property
    def block_bytes(self) -> int:
        return self.block_elements * NUMPY_TYPES[self.dtype].itemsize

    def describe(self) -> str:
        """Describe the layout in a string, equal for two only if their blocks are swappable."""
        regions = (f"{name}:{r.heads}x{r.width}" for name, r in self.regions.items())
        return f"{self.dtype} {self.block_size} {' '.join(regions)}"


class KvPool:
    """The device memory of all KV blocks."""

    def __init__(self, device: Device, layout: CacheLayout, num_blocks: int) -> None:
        self.layout = layout
        self.num_blocks = num_blocks  # not counting the null block
        self.memory = device.allocate((num_blocks + 1) * layout.block_bytes)

    def pointer(self, region: Region) -> Pointer:
        """Point to a region within block 0. Each later block is `block_elements` further on."""
        itemsize = NUMPY_TYPES[self.layout.dtype].itemsize
        return Pointer(self.memory.address + region.offset * itemsize, self.layout.dtype)
