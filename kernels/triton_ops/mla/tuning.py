"""Tile sizes for sparse models, measured on an H200."""

from dataclasses import replace

import triton

from sluice.kernels.ops import Linear
from sluice.kernels.runtime.base import NUMPY_TYPES, DType, numpy_type
from sluice.kernels.runtime.device import Device
from sluice.kernels.sparse import LatentHeads
from sluice.kernels.triton_ops.tuning import MatmulTile, Tile

MOST_PARTS = 32  # that a token's keys are split into
MOST_WAVES = 4  # of programs over the card, when they are split
PART_COST = 0.03  # of starting and ending a program, as a share of attending to all its keys
SCORE_PROGRAMS = 16  # of the indexer, for each processor

# By the mean number of tokens for an expert, at most. Columns are in bytes.
EXPERT_TILES = {
    0.25: MatmulTile(16, 64, 256, 4, 4),
    3: MatmulTile(16, 128, 256, 4, 3),
    64: MatmulTile(64, 128, 128, 4, 3),
    float("inf"): MatmulTile(128, 256, 128, 8, 4),
}


def tune_experts(device: Device, load: float, linear: Linear) -> MatmulTile:
    tile = next(tile for most, tile in EXPERT_TILES.items() if load <= most)
    itemsize = numpy_type(linear.weight).itemsize
    if tile.lines > 128 and (device.capability[0] != 9 or linear.scale_block or itemsize == 4):
        tile = replace(tile, lines=128, stages=3)  # for less shared memory, or a second sum
    return replace(tile, columns=linear.scale_block or tile.columns // itemsize)


def tune_latent(device: Device, heads: LatentHeads, dtype: DType) -> Tile:
    """A tile's queries are heads of one token."""
    narrow = NUMPY_TYPES[dtype].itemsize == 2
    published = (heads.rank, heads.rope) == (512, 64)
    if device.capability[0] == 9 and narrow and published and heads.queries > 16:
        return Tile(64, 64, 4, 1, hopper=True)
    return Tile(16, 32 if narrow else 16, 4, 3 if device.capability[0] == 9 else 2)


def tune_index(device: Device, dtype: DType, prompts: bool) -> Tile:
    """A tile's queries are tokens, with all their heads. A step of prompts has several."""
    roomy = device.capability[0] == 9 or device.kind == "cpu"
    tokens = 8 // NUMPY_TYPES[dtype].itemsize if prompts and roomy else 1
    return Tile(tokens, 128 // NUMPY_TYPES[dtype].itemsize, 4, 3)


def choose_parts(processors: int, programs: int) -> int:
    """Into how many parts to split each program's keys, so that the last wave is nearly full."""
    most = min(max(MOST_WAVES * processors // programs, 1), MOST_PARTS)
    return min(
        range(1, most + 1),
        key=lambda parts: triton.cdiv(programs * parts, processors) * (1 / parts + PART_COST),
    )
