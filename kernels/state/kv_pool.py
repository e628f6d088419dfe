"""The KV pool. It is block-major: all layers of a block are contiguous, so a swap is one copy.

    pool    | block 0 (null) | block 1 | block 2 | ...
    block   | layers.0.keys | layers.0.values | layers.1.keys | ...
    region  [heads, block_size, width]

Padding and finished rows write to the null block, which nothing reads.

A block holds the regions of one cache group, and a row has a block table for each group. Group 0
has every region that keeps all of a row's tokens. Layers with a window fill further groups of no
more bytes, so that any block can serve any group, and those behind the window can be freed.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from sluice.kernels.runtime.base import NUMPY_TYPES, DType, Pointer
from sluice.kernels.runtime.device import Device
from sluice.kernels.state.row_states import RowStates, State
from sluice.kernels.state.rows import GRID, Bounds, group_table

NULL_BLOCK = 0


@dataclass(frozen=True)
class Region:
    """One layer's keys, values or latent vectors, within each block of its cache group.

    Its place is settled only once the whole model has been declared.
    """

    layout: "CacheLayout" = field(repr=False)
    name: str
    heads: int
    width: int
    window: int  # a token reads itself and those just before it, so many in all; 0: every one
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.heads * self.layout.block_size * self.width * NUMPY_TYPES[self.dtype].itemsize

    @property
    def group(self) -> int:
        return self.layout.packing.places[self.name][0]

    @property
    def offset(self) -> int:
        """Where it starts in a block, in elements of its type."""
        return self.layout.packing.places[self.name][1] // NUMPY_TYPES[self.dtype].itemsize

    @property
    def stride(self) -> int:
        """The length of a block, in elements of its type."""
        return self.layout.block_bytes // NUMPY_TYPES[self.dtype].itemsize

    @property
    def blocks(self) -> str:
        """The name of its group's table of each row's blocks."""
        return group_table("blocks", self.group)

    @property
    def slots(self) -> str:
        """The name of its group's table of each token's slot."""
        return group_table("slots", self.group)


class Packing(NamedTuple):
    """How regions fall into cache groups."""

    groups: list[list[Region]]  # the first is empty if every layer has a window
    places: dict[str, tuple[int, int]]  # each region's group, and its first byte in a block
    block_bytes: int


class CacheLayout:
    """The regions of blocks and the states of rows, which a model declares with its layers."""

    def __init__(self, block_size: int, dtype: DType) -> None:
        self.block_size = block_size
        self.dtype = dtype  # of regions that name no other
        self.regions: dict[str, Region] = {}
        self.states: dict[str, State] = {}

    def declare(
        self, name: str, heads: int, width: int, window: int = 0, dtype: DType | None = None
    ) -> Region:
        """Add a region. Those whose names differ only after the last dot share a group."""
        assert name not in self.regions
        self.regions[name] = Region(self, name, heads, width, window, dtype or self.dtype)
        vars(self).pop("packing", None)
        return self.regions[name]

    def declare_state(
        self, name: str, shape: tuple[int, ...], dtype: DType, snapshot: bool
    ) -> State:
        """Add recurrent state of this shape for each row. `row_states.py` has its rules."""
        assert name not in self.states
        self.states[name] = State(name, shape, dtype, snapshot)
        return self.states[name]

    @cached_property
    def packing(self) -> Packing:
        return _pack(list(self.regions.values()))

    @property
    def groups(self) -> list[list[Region]]:
        return self.packing.groups

    @property
    def block_bytes(self) -> int:
        return self.packing.block_bytes

    @property
    def block_elements(self) -> int:
        return self.block_bytes // NUMPY_TYPES[self.dtype].itemsize

    @property
    def window(self) -> int:
        """The widest window, which is kept for all groups that have one."""
        return max((region.window for region in self.regions.values()), default=0)

    @property
    def snapshot_blocks(self) -> int:
        """How many blocks a snapshot of a row's state takes."""
        nbytes = sum(state.nbytes for state in self.states.values() if state.snapshot)
        return nbytes and -(-nbytes // self.block_bytes)

    def fit(self, bounds: Bounds) -> Bounds:
        """Return these bounds with this layout's groups, window and grid."""
        grid = GRID if self.states else 0
        return replace(bounds, groups=len(self.groups), window=self.window, grid=grid)

    def describe(self) -> str:
        """Describe the layout in a string, equal for two only if their blocks are swappable."""
        parts = [
            f"{name}:{region.heads}x{region.width}"
            + (f"/{region.window}" if region.window else "")
            + (f"/{region.dtype}" if region.dtype != self.dtype else "")
            for name, region in self.regions.items()
        ]
        parts += [f"{s.name}:{s.shape}/{s.dtype}" for s in self.states.values() if s.snapshot]
        return f"{self.dtype} {self.block_size} {' '.join(parts)}"


def _pack(regions: list[Region]) -> Packing:
    """Put the regions with no window in one group, and the layers with one in as few as fit."""
    groups: list[list[Region]] = [[region for region in regions if not region.window]]
    layers: dict[str, list[Region]] = {}
    for region in regions:
        if region.window:
            layers.setdefault(region.name.rpartition(".")[0], []).append(region)
    block_bytes = max(map(_bytes_of, [*groups, *layers.values()]))
    if not groups[0]:
        block_bytes = _bytes_of(regions)
    for layer in layers.values():
        if len(groups) == 1 or _bytes_of(groups[-1] + layer) > block_bytes:
            groups.append([])
        groups[-1] += layer
    places = {}
    for number, group in enumerate(groups):
        start = 0
        for region in group:
            itemsize = NUMPY_TYPES[region.dtype].itemsize
            assert start % itemsize == 0 and block_bytes % itemsize == 0, region.name
            places[region.name] = number, start
            start += region.nbytes
    return Packing(groups, places, block_bytes)


def _bytes_of(regions: list[Region]) -> int:
    return sum(region.nbytes for region in regions)


class KvPool:
    """The device memory of all KV blocks, and beside them that of the rows' recurrent state."""

    def __init__(
        self, device: Device, layout: CacheLayout, num_blocks: int, states: RowStates | None = None
    ) -> None:
        self.layout = layout
        self.num_blocks = num_blocks  # not counting the null block
        self.memory = device.allocate((num_blocks + 1) * layout.block_bytes)
        self.states = states or RowStates(device, [], 0)

    def pointer(self, region: Region) -> Pointer:
        """Point to a region within block 0. Each later block is `region.stride` further on."""
        return Pointer(
            self.memory.address + self.layout.packing.places[region.name][1], region.dtype
        )
