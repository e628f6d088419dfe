"""Tile sizes, measured on an H200. Triton's autotuner needs PyTorch and slows the start."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import triton

from sluice.kernels.runtime.device import Device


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


Epilogue = Literal["plain", "gated", "split_k"]
FEW_TILES = 64  # a weight of fewer tiles than this cannot fill the card, so its columns are split
MOST_SPLIT_ROWS = 1024  # splits times tokens
RING_BYTES = 216 << 10  # of a Hopper processor's shared memory


class WeightShape(NamedTuple):
    """The sizes of a weight matrix that decide its matmul's tile."""

    rows: int
    inputs: int
    itemsize: int  # 1 in FP8
    scale_block: int


def tune_matmul(
    device: Device,
    tokens: int,
    rows: int,
    inputs: int,
    itemsize: int,
    epilogue: Epilogue = "plain",
    scale_block: int = 0,
    in_fp32: bool = False,
) -> MatmulTile | None:
    """Choose a matmul's tile, or None to use the runtime's matmul, which has no FP8.

    `in_fp32` says that the result is in fp32.
    """
    columns = triton.next_power_of_2(inputs)
    if tokens == 1 and (columns <= 32768 or itemsize == 1):
        warps = 4 if columns * itemsize <= 16384 else 8
        return MatmulTile(1, max(4096 * itemsize // columns, 1), columns, warps)
    narrow = itemsize <= 2 and not in_fp32
    if device.capability[0] == 9 and narrow and rows % 16 == inputs % 16 == 0:
        weight = WeightShape(rows, inputs, itemsize, scale_block)
        return _tune_on_hopper(device.processors, tokens, weight, epilogue)
    if tokens > 32:
        return MatmulTile(64, 128, 128, 4, 3) if itemsize == 1 else None
    splits = 4 if epilogue == "split_k" and rows < 64 * FEW_TILES and inputs >= 1024 else 1
    return MatmulTile(16 if tokens <= 16 else 32, 64, scale_block or 256 // itemsize, 4, 4, splits)


def _tune_on_hopper(
    processors: int, tokens: int, weight: WeightShape, epilogue: Epilogue
) -> MatmulTile | None:
    sizes = [16, 32, 64, 128] if weight.scale_block else [16, 32, 64, 96, 128, 160, 192, 256]
    size = next((size for size in sizes if size >= tokens), None)
    tile = _split_tile(processors, size, weight, epilogue) if size else None
    if weight.itemsize == 1:
        large_tiles = triton.cdiv(tokens, 256) * triton.cdiv(weight.rows, 128)
        if weight.scale_block or large_tiles < 0.7 * processors:
            return tile or MatmulTile(128, 128, 128, 8, 6, 1, processors)
        return tile or MatmulTile(256, 128, 128, 8, 4, 1, processors)
    # Past 64 tokens, cuBLAS is beaten only by saving a launch or by filling the card better.
    if tile and tokens <= (256 if tile.splits > 1 else 128 if epilogue == "gated" else 64):
        return tile
    if epilogue == "gated" and tokens > 2048:
        return MatmulTile(256, 128, 64, 8, 4, 1, processors)
    return None


def _split_tile(
    processors: int, tokens: int, weight: WeightShape, epilogue: Epilogue
) -> MatmulTile:
    """Choose a streaming tile, with enough split-K to fill the card."""
    rows, inputs, _, _ = weight
    tiles, splits = triton.cdiv(rows, 64), 1
    most_splits = min(inputs // 256, 8, MOST_SPLIT_ROWS // tokens) if epilogue == "split_k" else 1
    while 2 * splits <= min(most_splits, processors * (1.5 if tokens <= 32 else 1) / tiles):
        splits *= 2
    return streaming_tile(processors, tokens, weight, splits)


def streaming_tile(processors: int, tokens: int, weight: WeightShape, splits: int) -> MatmulTile:
    """Choose a tile for few tokens: all programs run at once, with rings as deep as fit."""
    tiles, inputs, itemsize = triton.cdiv(weight.rows, 64), weight.inputs, weight.itemsize
    sharing = min(triton.cdiv(tiles * splits, processors), 3 if tokens <= 128 else 1)
    room = RING_BYTES // sharing // (64 + tokens)  # bytes for each row, over all stages
    width = weight.scale_block or (256 if room >= 256 * (3 if tokens <= 32 else 4) else 128)
    stages = min(room // width, 8, triton.cdiv(inputs * itemsize, splits * width) + 2)
    return MatmulTile(tokens, 64, width // itemsize, 4, stages, splits, sharing * processors)
