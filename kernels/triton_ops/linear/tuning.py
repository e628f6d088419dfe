"""The matmuls' tiles: small ones as measured on an H200, and large ones by costs fitted there.

Tensor cores add a product's terms in the order of their columns, whatever the tile's shape. So the
step may choose the tile, while the weight alone chooses its splits. Nothing is left to cuBLAS,
which splits as it likes, or to Triton's autotuner, which needs PyTorch and slows the start.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton

from sluice.kernels.runtime.device import Device

PROGRAMS = 128  # a weight is split until it has about so many tiles of 64 rows...
MOST_SPLITS, LEAST_SPLIT = 8, 256  # ...but no further than this, nor into fewer columns than this
MOST_SPLIT_ROWS = 4096  # splits times tokens, of partials in memory
MOST_UNFOLDED = 256  # tokens, on other cards
MOST_NORMED = 2048  # columns of a lone token that its reader norms for itself
MOST_SHARING, MOST_NORMING = 3, 1  # programs on a processor, and of those that norm
WIDE_TOKENS, WIDE = 32, 512  # so few tokens take turns of so many bytes
RING_BYTES = 216 << 10  # of a Hopper processor's shared memory
MOST_STREAMED = 128  # tokens, up to which memory is the limit
# Tiles for more, as (tokens, rows), with their time for a column, in cycles.
LARGE_TILES = {(256, 192): 23.6, (256, 128): 16.0, (192, 192): 20.0, (192, 128): 12.6}
LARGE_TILES |= {(128, 192): 12.6, (128, 128): 9.3}
NARROW_TILES = {(256, 64): 9.4, (192, 64): 7.8, (160, 64): 7.2, (128, 64): 6.0}
LARGE_START = 3000  # cycles. A large tile has no room to start beside the kernel before it
IDLE = 0.65  # what an idle processor costs. At the power limit, the others run faster for it
TILE_END = 0.08  # cycles to store an element of a tile's result
PARTIAL = 0.002  # cycles that the whole card spends on an element of partials


@dataclass(frozen=True)
class MatmulTile:
    """The tile sizes, split-K and launch options of a matmul."""

    tokens: int
    rows: int  # of the weight
    columns: int
    warps: int
    stages: int = 1
    splits: int = 1  # among programs
    programs: int = 0  # above 0, at most this many run the kernel in Gluon
    folds: int = 1  # splits that one program adds up instead
    norms: bool = False  # it has room to norm its token

    def count(self, tokens: int, rows: int) -> int:
        """Count the tiles of a product, over all its splits."""
        return int(triton.cdiv(tokens, self.tokens) * triton.cdiv(rows, self.rows) * self.splits)


class WeightShape(NamedTuple):
    """The sizes of a weight matrix that decide its matmul's tile."""

    rows: int
    inputs: int
    itemsize: int  # 1 in FP8
    scale_block: int

    @property
    def splits(self) -> int:
        """The splits that fill the card in a small step, each of whole tiles of columns."""
        tiles, splits = triton.cdiv(self.rows, 64), 1
        most = min(2 if self.scale_block else MOST_SPLITS, self.inputs // LEAST_SPLIT)
        while (
            2 * splits <= min(most, PROGRAMS // tiles)
            and self.inputs * self.itemsize % (512 * splits) == 0
        ):
            splits *= 2
        return splits


def tune_matmul(
    device: Device,
    tokens: int,
    weight: WeightShape,
    splits: int,
    in_fp32: bool,
    norms: bool = False,
) -> MatmulTile:
    """Choose a matmul's tile. `in_fp32` is of the model, and `norms` asks for room to norm."""
    rows, inputs, itemsize, scale_block = weight
    if (
        device.capability[0] == 9
        and itemsize <= 2
        and not in_fp32
        and rows % 16 == inputs % 16 == 0
    ):
        if norms and itemsize == 2 and inputs <= MOST_NORMED:
            return streaming_tile(device.processors, 8, weight, splits, norms)
        return _tune_on_hopper(device.processors, tokens, weight, splits)
    if tokens <= 32:
        return MatmulTile(
            16 if tokens <= 16 else 32, 64, scale_block or 256 // itemsize, 4, 4, splits
        )
    tile = MatmulTile(64, 128, scale_block or 128 // itemsize, 4, 3)
    return replace(tile, splits=splits) if tokens <= MOST_UNFOLDED else replace(tile, folds=splits)


def _tune_on_hopper(processors: int, tokens: int, weight: WeightShape, splits: int) -> MatmulTile:
    sizes = [8, 16, 32, 64, 128] if weight.scale_block else [8, 16, 32, 64, 96, 128, 160, 192, 256]
    size = next((size for size in sizes if size >= tokens), None)
    tiles = triton.cdiv(weight.rows, 64) * splits
    if size and (size <= 64 or (size <= MOST_STREAMED and tiles <= MOST_SHARING * processors)):
        return streaming_tile(processors, size, weight, splits)
    candidates = [
        large_tile(processors, *shape, weight, 1, splits)
        for shape in LARGE_TILES
        if has_registers(*shape, weight, splits)
    ]
    if splits == 1 or splits * tokens <= MOST_SPLIT_ROWS:
        heights = [height for height in (192, 256) if has_registers(height, 128, weight, 1)]
        candidates += [large_tile(processors, each, 128, weight, splits, 1) for each in heights]
        heights = [128, max(size or 0, 128)]
        candidates += [streaming_tile(processors, each, weight, splits) for each in heights]
    return min(candidates, key=lambda tile: estimate_cycles(processors, tile, tokens, weight))


def has_registers(tokens: int, rows: int, weight: WeightShape, folds: int) -> bool:
    """Tell whether a large tile leaves room for the sum of its folds, and for FP8's scales."""
    if weight.scale_block:
        return tokens == rows == 128
    quarters = 2 + (folds > 1) + (folds > 2) + (weight.itemsize == 1)
    return tokens // 4 * quarters <= (192 if rows == 128 else 128)


def estimate_cycles(processors: int, tile: MatmulTile, tokens: int, weight: WeightShape) -> float:
    """Estimate the time of many tokens, whose last round may leave much of the card idle."""
    tiles, shape = tile.count(tokens, weight.rows), (tile.tokens, tile.rows)
    rounds = IDLE * int(triton.cdiv(tiles, processors)) + (1 - IDLE) * tiles / processors
    columns = weight.inputs * weight.itemsize / 2 / tile.splits
    each = columns * (LARGE_TILES | NARROW_TILES)[shape] + TILE_END * tile.tokens * tile.rows
    partials = (tile.splits - 1) * tokens * weight.rows
    return rounds * each + PARTIAL * partials + LARGE_START * (shape in LARGE_TILES)


def large_tile(
    processors: int, tokens: int, rows: int, weight: WeightShape, splits: int, folds: int
) -> MatmulTile:
    """Make a tile for `hopper_large.py`, with 16 KiB of shared memory for each 64 rows' results."""
    stages = ((224 << 10) - rows * 256) // ((tokens + rows) * 128)
    columns = 128 // weight.itemsize
    return MatmulTile(tokens, rows, columns, rows // 16, stages, splits, processors, folds)


def streaming_tile(
    processors: int, tokens: int, weight: WeightShape, splits: int, norms: bool = False
) -> MatmulTile:
    """Make a tile for few tokens: all programs run at once, with rings as deep as fit.

    A tile that `norms` has its whole token in shared memory, and no ring for it.
    """
    tiles, share = triton.cdiv(weight.rows, 64) * splits, weight.inputs * weight.itemsize // splits
    sharing = min(triton.cdiv(tiles, processors), MOST_SHARING if tokens <= 128 else 1)
    if norms:
        whole = 16 * max(triton.next_power_of_2(weight.inputs), 1024)
        sharing = min(sharing, MOST_NORMING)
        room = (RING_BYTES // sharing - whole) // 64
    else:
        room = RING_BYTES // sharing // (64 + tokens)  # bytes for each row, over all stages
    width = 256 if room >= 256 * (3 if tokens <= 32 else 4) else 128
    # A turn's bookkeeping takes longer than multiplying few tokens, so they take wide ones.
    fits = share <= room and tiles <= sharing * processors
    if tokens <= WIDE_TOKENS and share % WIDE == 0 and (fits or room >= 4 * WIDE):
        width = WIDE
    width = weight.scale_block or width
    stages = min(room // width, 8, triton.cdiv(share, width) + (0 if fits and tokens <= 64 else 2))
    programs = sharing * processors
    return MatmulTile(tokens, 64, width // weight.itemsize, 4, stages, splits, programs, 1, norms)
