"""Tile sizes for latent attention and the indexer, measured on an H200."""

from dataclasses import dataclass

from sluice.kernels.mixers.latent import LatentHeads
from sluice.kernels.runtime.base import NUMPY_TYPES, DType
from sluice.kernels.runtime.device import Device

SHORTEST_SEGMENT, MOST_SEGMENTS = 512, 16  # of a token's keys. These and `Tile.keys` reach the bits
MOST_WAVES = 8  # of programs over the card in one launch, each with room for a partial
SCORE_PROGRAMS = 16  # of the indexer, for each processor


@dataclass(frozen=True)
class Tile:
    """The tile sizes and launch options of latent attention, or of the indexer."""

    queries: int
    keys: int
    warps: int
    stages: int
    hopper: bool = False  # for the kernel in Gluon


def tune_latent(device: Device, heads: LatentHeads, dtype: DType) -> Tile:
    """Choose latent attention's tile, whose queries are heads of one token."""
    narrow = NUMPY_TYPES[dtype].itemsize == 2
    published = (heads.rank, heads.rope) == (512, 64)
    if device.capability[0] == 9 and narrow and published and heads.queries > 16:
        return Tile(64, 64, 4, 1, hopper=True)
    return Tile(16, 32 if narrow else 16, 4, 3 if device.capability[0] == 9 else 2)


def tune_index(device: Device, dtype: DType, prompts: bool) -> Tile:
    """Choose the indexer's tile, whose queries are tokens with all heads: several in prefill."""
    # Scores must not follow the tile. On Hopper's tensor cores, heads are added in one order.
    roomy = device.capability == (0, 0) or (device.capability[0] == 9 and dtype != "float32")
    tokens = 8 // NUMPY_TYPES[dtype].itemsize if prompts and roomy else 1
    return Tile(tokens, 128 // NUMPY_TYPES[dtype].itemsize, 4, 3)
