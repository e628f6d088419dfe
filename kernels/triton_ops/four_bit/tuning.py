"""The tiles of the 4-bit matmuls. As in 16 bits, the weight alone chooses its splits.

Those of the kernel in Gluon were measured on an H200, at Qwen3-8B's and gpt-oss-20b's sizes.
"""

from dataclasses import dataclass, replace

import triton

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.runtime.device import Device
from sluice.kernels.triton_ops.linear.tuning import MOST_SPLIT_ROWS, MatmulTile, WeightShape

USES_GLUON = True  # on Hopper, in 16 bits. Other cards always run matmul.py
PROGRAMS = 256  # a weight is split until it has about so many tiles of 64 rows...
MOST_SPLITS, LEAST_SPLIT = 4, 256  # ...but no further, and into multiples of so many columns
MOST_UNFOLDED = 256  # tokens, in matmul.py
LEAST_WIDENED = 1536  # tokens, from which widening an INT4 weight once costs less than in each tile
MOST_WIDENED = 1 << 28  # elements of such a weight, which needs a buffer
RING_BYTES = 216 << 10  # of a Hopper processor's shared memory
MOST_TURNED = 32 << 10  # bytes of it through which a result is transposed
MOST_SHARING = 3  # programs on a processor
MOST_BY_WARP = 16  # tokens of a tile
LARGE_TOKENS = 128  # of a tile for many tokens...
LARGE_ROWS = {128: 9.5, 192: 13.5}  # ...and its rows, with their time for a column, in cycles
TILE_END = 100  # columns that take as long as storing such a tile
PARTIAL = 0.002  # cycles that the whole card spends on an element of partials


@dataclass(frozen=True)
class FourBitTile(MatmulTile):
    """The tile of a 4-bit matmul. The further fields are for the kernel in Gluon."""

    step: int = 0  # it widens so many columns at a time
    registers: int = 0  # of each thread at the start, before the fetching warps give theirs away
    consumers: int = 1  # warpgroups that multiply, each with an equal share of the rows
    by_warp: bool = False  # each warp multiplies for itself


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
        tile = streaming_tile(
            device, weight, max(size, 8), 64, sharing := _sharing(device, programs)
        )
        if size <= 8 and sharing == MOST_SHARING:  # deeper rings were measured to be slower
            tile = replace(tile, stages=min(tile.stages, 4))
        return replace(tile, splits=splits)
    tiles = [large_tile(device, weight, rows) for rows in LARGE_ROWS]
    folded = replace(tiles[0], folds=splits)  # three consumers lack the registers for that
    if splits > 1 and splits * tokens > MOST_SPLIT_ROWS:
        return folded
    tiles = [folded, *(replace(tile, splits=splits) for tile in tiles)]
    return min(tiles, key=lambda tile: _estimate_cycles(tile, tokens, weight))


def tune_experts(
    device: Device, pairs: int, experts: int, weight: FourBitWeight, in_fp32: bool
) -> FourBitTile:
    """Choose a tile by the mean number of tokens for an expert. Only that decides its tokens."""
    load, own_rows = pairs / experts, weight.shape[0] // experts
    if not _runs_gluon(device, in_fp32):
        return _portable(2 * load, in_fp32)
    tokens = next((size for size in (8, 16, 32, 64) if size >= 1.75 * load), LARGE_TOKENS)
    if tokens <= 16:
        programs = min(pairs, experts) * triton.cdiv(own_rows, 64)
        return streaming_tile(device, weight, tokens, 64, _sharing(device, programs))
    if tokens <= 64:
        return streaming_tile(device, weight, tokens, 128, 2)
    rows = min(LARGE_ROWS, key=lambda rows: triton.cdiv(own_rows, rows) * LARGE_ROWS[rows])
    return large_tile(device, weight, rows)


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
        by_warp=tokens <= MOST_BY_WARP,
    )  # fmt: skip


def large_tile(device: Device, weight: FourBitWeight, rows: int) -> FourBitTile:
    """Make a tile for many tokens. One whose rows are no power of two has a consumer for 64."""
    tile = streaming_tile(device, weight, LARGE_TOKENS, rows, 1)
    return tile if rows == 128 else replace(tile, warps=4, registers=128, consumers=rows // 64)


def stage_bytes(weight: FourBitWeight, tokens: int, rows: int, columns: int) -> int:
    scale = {"fp4": 1, "symmetric": 2, "asymmetric": 4}[weight.format.kind]
    scales = scale * int(triton.cdiv(columns, weight.format.group))
    return rows * (columns // 2 + scales) + 2 * tokens * columns


def _sharing(device: Device, programs: int) -> int:
    """Count the programs on a processor. With room for more, they would crowd on the first free."""
    return min(int(triton.cdiv(programs, device.processors)), MOST_SHARING)


def _estimate_cycles(tile: FourBitTile, tokens: int, weight: FourBitWeight) -> float:
    """Estimate a large tile's time, whose last round may leave much of the card idle."""
    rows, inputs = weight.shape
    tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(rows, tile.rows) * tile.splits
    each = (inputs / tile.splits + TILE_END) * LARGE_ROWS[tile.rows]
    return (
        int(triton.cdiv(tiles, tile.programs)) * each + PARTIAL * (tile.splits - 1) * tokens * rows
    )


def _runs_gluon(device: Device, in_fp32: bool) -> bool:
    return USES_GLUON and device.capability[0] == 9 and not in_fp32


def _portable(tokens: float, in_fp32: bool) -> FourBitTile:
    if tokens <= 32:
        return FourBitTile(16 if tokens <= 16 else 32, 64, 64 if in_fp32 else 128, 4, 3)
    return FourBitTile(64, 64, 64, 4, 3) if in_fp32 else FourBitTile(64, 128, 64, 8, 3)
