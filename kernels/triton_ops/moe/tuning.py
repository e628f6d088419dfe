"""Tile sizes for the experts' matmuls, measured on an H200."""

from dataclasses import replace

import triton

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import numpy_type
from sluice.kernels.runtime.device import Device
from sluice.kernels.triton_ops.linear.tuning import MatmulTile

# By the mean number of tokens for an expert, at most. Columns are in bytes.
EXPERT_TILES = {
    0.25: MatmulTile(16, 64, 256, 4, 4),
    8: MatmulTile(16, 128, 256, 4, 3),
    64: MatmulTile(64, 128, 128, 4, 3),
    float("inf"): MatmulTile(128, 256, 128, 8, 4),
}
MANY_TOKENS = 48  # for an expert. Beyond this, `hopper_experts.py` takes what it can
MOST_LONE_INPUTS = 2048  # of `hopper_lone.py`, which holds a whole token in shared memory
LONE_TILES = {True: (128, 96), False: (128, 112)}  # columns and a program's KiB, by whether gated


def tune_experts(device: Device, load: float, linear: Linear) -> MatmulTile:
    tile = next(tile for most, tile in EXPERT_TILES.items() if load <= most)
    itemsize = numpy_type(linear.weight).itemsize
    if tile.rows > 128 and (device.capability[0] != 9 or linear.scale_block or itemsize == 4):
        tile = replace(tile, rows=128, stages=3)  # for less shared memory, or a second sum
    return replace(tile, columns=linear.scale_block or tile.columns // itemsize)


def tune_lone_expert(inputs: int, block: int, gated: bool) -> tuple[int, int]:
    """Choose a turn's columns and a ring's stages, beside a token of `block` columns."""
    columns, room = LONE_TILES[gated]
    stages = ((room << 10) - 16 * block) // (128 * columns)
    return columns, min(stages, triton.cdiv(inputs, columns))
