"""Weights in MXFP4, which are widened as they load.

A weight [rows, inputs] is stored as two tensors of bytes:

    weight_blocks  [rows, inputs / 32, 16]   two E2M1 numbers a byte, the first in its low half
    weight_scales  [rows, inputs / 32]       each block's power of two, plus 127
"""

from functools import cache
from pathlib import Path

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.shared.errors import SluiceError

BLOCKS, SCALES = "_blocks", "_scales"
BLOCK_BYTES = 16
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]  # of E2M1, whose highest bit is the sign
WIDE = NUMPY_TYPES["bfloat16"]  # it holds every product exactly
Packed = tuple[np.ndarray, np.ndarray]  # blocks and scales


def take_mxfp4(tensors: dict[str, np.ndarray], folder: Path) -> dict[str, Packed]:
    """Remove and return the packed weights. Each leaves an array of its shape, with no memory."""
    taken = {}
    for name in [name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)]:
        if name + SCALES not in tensors:
            raise SluiceError(f"The checkpoint in {folder} lacks {name}{SCALES}.")
        blocks, scales = taken[name] = tensors.pop(name + BLOCKS), tensors.pop(name + SCALES)
        fits = scales.ndim == 2 and blocks.shape == (*scales.shape, BLOCK_BYTES)
        if name in tensors or not fits or not blocks.dtype == scales.dtype == np.uint8:
            raise SluiceError(f"The blocks and scales of {name} in {folder} make no MXFP4 weight.")
        shape = len(scales), scales.shape[1] * 2 * BLOCK_BYTES
        tensors[name] = np.broadcast_to(np.zeros((), WIDE), shape)
    return taken


def widen_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return a packed weight in bf16. It uses a lookup table, which is fast and frees the GIL."""
    places = np.left_shift(scales, 8, dtype=np.uint16)[..., None] | blocks
    return _pairs().take(places).view(WIDE).reshape(len(blocks), -1)


@cache
def _pairs() -> np.ndarray:
    """Tabulate a byte's two numbers, as 32 bits, by its scale and then its value."""
    numbers, byte = np.array([*MAGNITUDES, *(-m for m in map(float, MAGNITUDES))]), np.arange(256)
    pairs = np.stack([numbers[byte & 15], numbers[byte >> 4]], axis=1)
    scales = np.append(np.exp2(byte[:-1] - 127.0), np.nan)
    with np.errstate(over="ignore"):
        return (scales[:, None, None] * pairs).astype(WIDE).view(np.uint32).reshape(-1)
