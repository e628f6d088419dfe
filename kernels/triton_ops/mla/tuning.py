"""Tile sizes for latent attention and the indexer, measured on an H200."""

import triton

from sluice.kernels.mixers.latent import LatentHeads
from sluice.kernels.runtime.base import NUMPY_TYPES, DType
from sluice.kernels.runtime.device import Device
from sluice.kernels.triton_ops.attention.tuning import Tile

MOST_PARTS = 32  # that a token's keys are split into
MOST_WAVES = 4  # of programs over the card, when they are split
PART_COST = 0.03  # of starting and ending a program, as a share of attending to all its keys
SCORE_PROGRAMS = 16  # of the indexer, for each processor


def tune_latent(device: Device, heads: LatentHeads, dtype: DType) -> Tile:
    """Choose latent attention's tile, whose queries are heads of one token."""
    narrow = NUMPY_TYPES[dtype].itemsize == 2
    published = (heads.rank, heads.rope) == (512, 64)
    if device.capability[0] == 9 and narrow and published and heads.queries > 16:
        return Tile(64, 64, 4, 1, hopper=True)
    return Tile(16, 32 if narrow else 16, 4, 3 if device.capability[0] == 9 else 2)


def tune_index(device: Device, dtype: DType, prompts: bool) -> Tile:
    """Choose the indexer's tile, whose queries are tokens with all heads: several in prefill."""
    roomy = device.capability[0] == 9 or device.kind == "cpu"
    tokens = 8 // NUMPY_TYPES[dtype].itemsize if prompts and roomy else 1
    return Tile(tokens, 128 // NUMPY_TYPES[dtype].itemsize, 4, 3)


def choose_parts(processors: int, programs: int) -> int:
    """Choose into how many parts to split each program's keys, to nearly fill the last wave."""
    most = min(max(MOST_WAVES * processors // programs, 1), MOST_PARTS)
    return min(
        range(1, most + 1),
        key=lambda parts: triton.cdiv(programs * parts, processors) * (1 / parts + PART_COST),
    )
