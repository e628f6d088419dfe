"""Tile sizes, measured on an H200. Triton's autotuner needs PyTorch and slows the start."""

from dataclasses import dataclass, replace

import triton

from sluice.kernels.ops import Heads
from sluice.kernels.runtime.base import NUMPY_TYPES, DType
from sluice.kernels.runtime.device import Device


@dataclass(frozen=True)
class Tile:
    queries: int  # (token, head) pairs
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionTuning:
    prefill: Tile
    decode: Tile
    shared: Tile
    decode_programs: int  # contexts are split until there are about this many programs...
    shared_programs: int
    shortest_part: int = 32  # ...but not into parts of fewer tokens than this...
    most_parts: int = 48  # ...nor into more than this for a row, as one program merges them
    least_saving: int = 2048  # rows are grouped on a prefix if that spares reading this many tokens


def tune_attention(device: Device, heads: Heads, dtype: DType) -> AttentionTuning:
    prefill, decode, shared = Tile(128, 128, 8, 5), Tile(16, 32, 1, 5), Tile(64, 32, 4, 5)
    if device.capability[0] != 9:  # other cards may have as little as 99 KiB of shared memory
        prefill = Tile(128, 64, 8, 2)
    shrink = triton.cdiv(triton.next_power_of_2(heads.width) * NUMPY_TYPES[dtype].itemsize, 256)

    def fit(tile: Tile) -> Tile:
        queries = max(tile.queries // shrink, 16, triton.next_power_of_2(heads.group))
        return replace(tile, queries=queries, keys=max(tile.keys // shrink, 16))

    return AttentionTuning(
        fit(prefill), fit(decode), fit(shared), 6 * device.processors, 2 * device.processors
    )


@dataclass(frozen=True)
class MatmulTile:
    tokens: int
    lines: int  # of the weight
    columns: int
    warps: int
    stages: int = 1
    splits: int = 1


FEW_TILES = 64  # a weight of fewer tiles than this cannot fill the card, so its columns are split
MOST_PARTIAL_SUMS = FEW_TILES * 4 * 64 * 32  # tiles, splits, lines, tokens


def tune_matmul(
    device: Device, tokens: int, lines: int, inputs: int, itemsize: int
) -> MatmulTile | None:
    """None leaves the product to the runtime."""
    columns = triton.next_power_of_2(inputs)
    if tokens == 1 and columns <= 32768:
        return MatmulTile(1, max(8192 // columns, 1), columns, 4 if columns <= 8192 else 8)
    if tokens > 32:
        return None
    splits = 4 if triton.cdiv(lines, 64) < FEW_TILES and inputs >= 1024 else 1
    alone = splits * triton.cdiv(lines, 64) <= device.processors  # so it has all the shared memory
    stages = 6 if alone and splits == 1 and device.capability[0] == 9 else 4
    return MatmulTile(16 if tokens <= 16 else 32, 64, 256 // itemsize, 4, stages, splits)
