"""The tiles of the LoRA kernels. Only `split_of` has a bearing on a result."""

from typing import NamedTuple

import triton

MOST_SPLITS, LEAST_SHARE = 16, 512
FEW_TOKENS = 256


class LoraTile(NamedTuple):
    """The tiles of both kernels, for a rank of 16 in 16 bits."""

    tokens: int
    inputs: int  # columns of a turn of `shrink`
    stages: int
    shrink_warps: int
    outputs: int  # columns of a program of `expand`, or of gate and up together
    expand_warps: int


# By the step's tokens, at most.
LORA_TILES = {
    64: LoraTile(8, 128, 3, 2, 256, 4),
    FEW_TOKENS: LoraTile(16, 128, 3, 2, 256, 4),
    float("inf"): LoraTile(64, 128, 3, 4, 128, 4),
}


def split_of(inputs: int) -> tuple[int, int]:
    """Return into how many splits the inputs go, and the columns of each."""
    share = max(LEAST_SHARE, triton.cdiv(inputs, MOST_SPLITS * 256) * 256)
    return triton.cdiv(inputs, share), min(share, triton.cdiv(inputs, 256) * 256)


def tune_lora(tokens: int, rank: int, itemsize: int) -> LoraTile:
    """Choose the tiles, narrower for a large rank so that they fit the registers."""
    tile = next(tile for most, tile in LORA_TILES.items() if tokens <= most)
    most = max((32 << 10) // (rank * itemsize), 32)
    return tile._replace(
        tokens=min(tile.tokens, max(4096 // rank, 16)),
        inputs=tile.inputs * 2 // itemsize,
        outputs=min(tile.outputs, most),
    )
