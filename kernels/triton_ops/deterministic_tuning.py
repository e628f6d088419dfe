"""Tile sizes under --deterministic, measured on an H200.

Tensor cores add a product's terms in the order of their columns, whatever the tile's shape. So the
step may choose the tile, while the weight alone chooses its splits. Nothing is left to the
runtime's matmul, which may split as it likes.
"""

import triton

from sluice.kernels.runtime.device import Device
from sluice.kernels.triton_ops.tuning import (
    FEW_TILES,
    Epilogue,
    MatmulTile,
    WeightShape,
    streaming_tile,
)

MOST_SPLITS = 2  # large steps must write them too
HALF_TILE_TIME = 0.55  # of a tile of 128 tokens, against one of 256


def tune_deterministic_matmul(
    device: Device,
    tokens: int,
    rows: int,
    inputs: int,
    itemsize: int,
    epilogue: Epilogue = "plain",
    scale_block: int = 0,
    in_fp32: bool = False,
) -> MatmulTile:
    """Choose a matmul's tile, with split-K that depends on the weight alone."""
    # Each half must be whole tiles of columns, however wide those are.
    is_split = epilogue == "split_k" and rows <= 64 * FEW_TILES and inputs % 512 == 0
    splits = MOST_SPLITS if is_split else 1
    narrow = itemsize <= 2 and not in_fp32
    if device.capability[0] == 9 and narrow and rows % 16 == inputs % 16 == 0:
        weight = WeightShape(rows, inputs, itemsize, scale_block)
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
