"""The matmuls' tiles, measured on an H200. Triton's autotuner needs PyTorch and slows the start.

Tensor cores add a product's terms in the order of their columns, whatever the tile's shape. So the
step may choose the tile, while the weight alone chooses its splits. Nothing is left to cuBLAS,
which splits as it likes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton

from sluice.kernels.runtime.device import Device

FEW_TILES = 64  # a weight of no more tiles than this cannot fill the card, so its columns are split
MOST_SPLITS = 2  # large steps must write them too
RING_BYTES = 216 << 10  # of a Hopper processor's shared memory
HALF_TILE_TIME = 0.55  # of a tile of 128 tokens, against one of 256


@dataclass(frozen=True)
class MatmulTile:
    """The tile sizes, split-K and launch options of a matmul."""

    tokens: int
    rows: int  # of the weight
    columns: int
    warps: int
    stages: int = 1
    splits: int = 1
    programs: int = 0  # above 0, at most this many run the kernel in Gluon


class WeightShape(NamedTuple):
    """The sizes of a weight matrix that decide its matmul's tile."""

    rows: int
    inputs: int
    itemsize: int  # 1 in FP8
    scale_block: int


def tune_matmul(
    device: Device, tokens: int, weight: WeightShape, may_split: bool, in_fp32: bool
) -> MatmulTile:
    """Choose a matmul's tile. `in_fp32` says that the model is served in fp32."""
    rows, inputs, itemsize, scale_block = weight
    # Each half must be whole tiles of columns, however wide those are.
    splits = MOST_SPLITS if may_split and rows <= 64 * FEW_TILES and inputs % 512 == 0 else 1
    if (
        device.capability[0] == 9
        and itemsize <= 2
        and not in_fp32
        and rows % 16 == inputs % 16 == 0
    ):
        return _tune_on_hopper(device.processors, tokens, weight, splits)
    if tokens > 32:
        return MatmulTile(64, 128, scale_block or 128 // itemsize, 4, 3, splits)
    return MatmulTile(16 if tokens <= 16 else 32, 64, scale_block or 256 // itemsize, 4, 4, splits)


def _tune_on_hopper(processors: int, tokens: int, weight: WeightShape, splits: int) -> MatmulTile:
    sizes = [16, 32, 64, 128] if weight.scale_block else [16, 32, 64, 96, 128, 160, 192, 256]
    size = next((size for size in sizes if size >= tokens), None)
    if size and (size <= 64 or triton.cdiv(weight.rows, 64) <= 3 * processors):
        return streaming_tile(processors, size, weight, splits)

    def rounds(size: int) -> int:
        tiles = triton.cdiv(tokens, size) * triton.cdiv(weight.rows, 128) * splits
        return int(triton.cdiv(tiles, processors))

    if weight.scale_block or HALF_TILE_TIME * rounds(128) < rounds(256):
        return MatmulTile(128, 128, 128 // weight.itemsize, 8, 6, splits, processors)
    return MatmulTile(256, 128, 128 // weight.itemsize, 8, 4, splits, processors)


def streaming_tile(processors: int, tokens: int, weight: WeightShape, splits: int) -> MatmulTile:
    """Choose a tile for few tokens: all programs run at once, with rings as deep as fit."""
    tiles, inputs, itemsize = triton.cdiv(weight.rows, 64), weight.inputs, weight.itemsize
    sharing = min(triton.cdiv(tiles * splits, processors), 3 if tokens <= 128 else 1)
    room = RING_BYTES // sharing // (64 + tokens)  # bytes for each row, over all stages
    width = weight.scale_block or (256 if room >= 256 * (3 if tokens <= 32 else 4) else 128)
    stages = min(room // width, 8, triton.cdiv(inputs * itemsize, splits * width) + 2)
    return MatmulTile(tokens, 64, width // itemsize, 4, stages, splits, sharing * processors)
