"""The tiles of the LoRA kernels. Only `split_of` and SHRINK_WARPS have a bearing on a result."""

from typing import NamedTuple

import triton

MOST_SPLITS, LEAST_SHARE = 16, 1024
SHRINK_WARPS = 4  # on Hopper, where they divide a split among them
FEW_TOKENS = 256


class LoraTile(NamedTuple):
    """The tiles of both kernels, for a rank of 16 in 16 bits."""

    tokens: int
    inputs: int  # columns of a turn of `shrink`; on Hopper, of each warp
    shrink_warps: int
    outputs: int  # columns of a program of `expand`, or of gate and up together
    expand_warps: int  # on Hopper, at most one for each 128 outputs
    lines: int = 64  # of A in a program of `shrink`, at most
    registers: tuple[int | None, int | None] = None, None  # the most for each kernel


# By the step's tokens, at most. Hopper's first and last are measured on an H200.
LORA_TILES = {
    64: LoraTile(8, 128, 2, 256, 4),
    FEW_TOKENS: LoraTile(16, 128, 2, 256, 4),
    float("inf"): LoraTile(64, 128, 4, 128, 4),
}
HOPPER_TILES = {
    64: LoraTile(8, 256, SHRINK_WARPS, 512, 4, 16, (None, 96)),
    FEW_TOKENS: LoraTile(16, 256, SHRINK_WARPS, 512, 4, 16, (168, 144)),
    float("inf"): LoraTile(16, 128, SHRINK_WARPS, 512, 4, 64, (128, 128)),
}


def split_of(inputs: int) -> tuple[int, int]:
    """Return into how many splits the inputs go, and the columns of each."""
    grain = max(64 * SHRINK_WARPS, 256)
    share = max(LEAST_SHARE, triton.cdiv(inputs, MOST_SPLITS * grain) * grain)
    return triton.cdiv(inputs, share), min(share, triton.cdiv(inputs, grain) * grain)


def tune_lora(tokens: int, rank: int, itemsize: int, on_hopper: bool) -> LoraTile:
    """Choose the tiles, narrower for a large rank so that they fit the registers."""
    tiles = HOPPER_TILES if on_hopper else LORA_TILES
    tile = next(tile for most, tile in tiles.items() if tokens <= most)
    tile = tile._replace(lines=min(tile.lines, rank))
    if on_hopper:
        if rank == 16:
            return tile
        inputs = max(tile.inputs * 16 // tile.lines, 64)
        return tile._replace(inputs=inputs, registers=(168, 255))
    return tile._replace(
        tokens=min(tile.tokens, max(4096 // rank, 16)),
        inputs=tile.inputs * 2 // itemsize,
        outputs=min(tile.outputs, widest_tile(rank, itemsize)),
    )


def widest_tile(rank: int, itemsize: int) -> int:
    """The most columns of an adapter's lines that a program holds at once."""
    return max((32 << 10) // (rank * itemsize), 32)
