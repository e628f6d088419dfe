"""The tiles of the 4-bit matmuls. As in 16 bits, the weight alone chooses its splits.

They follow from counts of instructions and from the 16-bit matmul's measurements, and have not been
timed themselves. benchmarks/four_bit.py does that.
"""

from dataclasses import dataclass, replace

import triton

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.runtime.device import Device
from sluice.kernels.triton_ops.linear.tuning import (
    MOST_SPLIT_ROWS,
    MatmulTile,
    WeightShape,
    estimate_cycles,
)

USES_GLUON = True  # on Hopper, in 16 bits. Other cards always run matmul.py
PROGRAMS = 256  # a weight is split until it has about so many tiles of 64 rows...
MOST_SPLITS, LEAST_SPLIT = 4, 256  # ...but no further, and into multiples of so many columns
MOST_UNFOLDED = 256  # tokens, in matmul.py
LEAST_WIDENED = 1536  # tokens, from which widening an INT4 weight once costs less than in each tile
MOST_WIDENED = 1 << 28  # elements of such a weight, which needs a buffer
RING_BYTES = 216 << 10  # of a Hopper processor's shared memory
MOST_TURNED = 32 << 10  # bytes of it through which a result is transposed


@dataclass(frozen=True)
class FourBitTile(MatmulTile):
    """The tile of a 4-bit matmul. The further fields are for the kernel in Gluon."""

    step: int = 0  # it widens so many columns at a time
    registers: int = 0  # of each thread at the start, before the fetching warps give theirs away


def count_splits(weight: FourBitWeight) -> int:
    """Return the splits that give each processor enough warps to widen its share in time."""
    (rows, inputs), splits = weight.shape, 1
    most = min(MOST_SPLITS, PROGRAMS // triton.cdiv(rows, 64))
    while 2 * splits <= most and inputs % (2 * splits * LEAST_SPLIT) == 0:
        splits *= 2
    return splits


def is_widened(tokens: int, weight: FourBitWeight) -> bool:
    """True if a step is better served by a 16-bit copy. FP4's factors have no place in one."""
    rows, inputs = weight.shape
    return tokens >= LEAST_WIDENED and weight.factors is None and rows * inputs <= MOST_WIDENED


def tune_dense(
    device: Device, tokens: int, weight: FourBitWeight, splits: int, in_fp32: bool
) -> FourBitTile:
    if not _runs_gluon(device, in_fp32):
        tile = _portable(tokens, in_fp32)
        return (
            replace(tile, splits=splits) if tokens <= MOST_UNFOLDED else replace(tile, folds=splits)
        )
    if tokens <= 64:
        size, programs = triton.next_power_of_2(tokens), triton.cdiv(weight.shape[0], 64) * splits
        sharing = min(triton.cdiv(programs, device.processors), 3)
        return replace(streaming_tile(device, weight, max(size, 8), 64, sharing), splits=splits)
    tile = streaming_tile(device, weight, 128, 128, 1)
    tiles = [replace(tile, folds=splits), replace(tile, splits=splits)]
    fitting = (tile for tile in tiles if tile.splits == 1 or splits * tokens <= MOST_SPLIT_ROWS)
    return min(fitting, key=lambda tile: estimate_cycles(tile, tokens, as_widened(weight)))


def tune_experts(device: Device, load: float, weight: FourBitWeight, in_fp32: bool) -> FourBitTile:
    """Choose a tile by the mean number of tokens for an expert. Only that decides its tokens."""
    if not _runs_gluon(device, in_fp32):
        return _portable(2 * load, in_fp32)
    tokens = next((size for size in (8, 16, 32, 64) if size >= 1.75 * load), 128)
    rows, sharing = (64, 3) if tokens <= 16 else (128, 2 if tokens <= 64 else 1)
    return streaming_tile(device, weight, tokens, rows, sharing)


def as_widened(weight: FourBitWeight) -> WeightShape:
    rows, inputs = weight.shape
    return WeightShape(rows, inputs, 2, 0)


def streaming_tile(
    device: Device, weight: FourBitWeight, tokens: int, rows: int, sharing: int
) -> FourBitTile:
    """Make a tile with rings as deep as fit, if so many programs share a processor."""
    columns, warps = 256 if tokens <= 32 else 128, rows // 16
    room = RING_BYTES // sharing - min(2 * tokens * rows, MOST_TURNED)
    while (stages := room // stage_bytes(weight, tokens, rows, columns)) < 3:
        columns //= 2
    return FourBitTile(
        tokens, rows, columns, warps, min(stages, 8), programs=sharing * device.processors,
        step=min(64, columns // 2), registers=80 if tokens <= 64 else 168,
    )  # fmt: skip


def stage_bytes(weight: FourBitWeight, tokens: int, rows: int, columns: int) -> int:
    scale = {"fp4": 1, "symmetric": 2, "asymmetric": 4}[weight.format.kind]
    scales = scale * int(triton.cdiv(columns, weight.format.group))
    return rows * (columns // 2 + scales) + 2 * tokens * columns


def _runs_gluon(device: Device, in_fp32: bool) -> bool:
    return USES_GLUON and device.capability[0] == 9 and not in_fp32


def _portable(tokens: float, in_fp32: bool) -> FourBitTile:
    if tokens <= 32:
        return FourBitTile(16 if tokens <= 16 else 32, 64, 64 if in_fp32 else 128, 4, 3)
    return FourBitTile(64, 64, 64, 4, 3) if in_fp32 else FourBitTile(64, 128, 64, 8, 3)
