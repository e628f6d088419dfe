"""FP8 (E4M3) in NumPy: the weights are quantised with it, and the CPU computes with it.

A weight [rows, inputs] is its FP8 values times its scales, in fp32:

    [rows, 1]                        one for each row
    [rows / BLOCK, inputs / BLOCK]   one for each square

An input is quantised as it is used, with a scale for each token. KV is stored divided by its
layer's two scales, one for keys and one for values.
"""

from functools import cache

import numpy as np

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES

LARGEST = 448.0
SMALLEST_SCALE = 2.0**-100
MAGNITUDE = 0x7FFF  # of a bf16's bits


def narrow(values: np.ndarray) -> np.ndarray:
    """Convert to FP8, rounding to the nearest and saturating as a card does."""
    return np.clip(values, -LARGEST, LARGEST).astype(NUMPY_TYPES[FP8])


def narrow_kv(values: np.ndarray, scale: np.float32) -> np.ndarray:
    """Scale KV and convert it to FP8. Infinity becomes NaN: saturating would hide the overflow."""
    with np.errstate(over="ignore"):
        return narrow(np.where(np.isfinite(values), values * (1 / scale), np.nan))


def widen(values: np.ndarray) -> np.ndarray:
    return _widened().take(values.view(np.uint8))


def round_tokens(x: np.ndarray) -> np.ndarray:
    """Round an input [tokens, width] as an FP8 linear layer does, with a scale for each token."""
    scales = np.maximum(np.abs(x).max(axis=1, keepdims=True) / np.float32(LARGEST), SMALLEST_SCALE)
    return widen(narrow(x * (1 / scales))) * scales


def dequantize(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (_tiles(widen(values), scales.shape) * scales[:, None, :, None]).reshape(values.shape)


def choose_scales(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Choose a weight's scales as powers of two, which cost no precision and divide exactly."""
    bits = _tiles(_bf16_bits(weight), shape)
    highest = bits.view(np.int16).max(axis=3, initial=0).view(np.uint16)
    largest = np.maximum(highest, bits.max(axis=3) & MAGNITUDE).max(axis=1)  # or the lowest
    largest = largest.view(NUMPY_TYPES["bfloat16"]).astype(np.float32)
    return np.exp2(np.ceil(np.log2(np.maximum(largest / np.float32(LARGEST), SMALLEST_SCALE))))


def quantize(weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Convert a weight to FP8, with the scales of `choose_scales`.

    It uses a lookup table, which is far faster than a cast, and frees the GIL.
    """
    bits = _tiles(_bf16_bits(weight), scales.shape)
    out = np.empty(bits.shape, np.uint8)
    stride = max(1, (1 << 17) // bits[0].size)  # so that the temporaries stay in the cache
    for first in range(0, len(bits), stride):
        some = slice(first, first + stride)
        wide = np.left_shift(bits[some], 16, dtype=np.uint32)
        wide.view(np.float32)[:] *= 1 / scales[some, None, :, None]
        _narrowed().take(wide >> 16, out=out[some], mode="clip")
    return out.reshape(weight.shape).view(NUMPY_TYPES[FP8])


def _tiles(values: np.ndarray, scales: tuple[int, ...]) -> np.ndarray:
    return values.reshape(scales[0], -1, scales[1], values.shape[1] // scales[1])


def _bf16_bits(weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight, NUMPY_TYPES["bfloat16"]).view(np.uint16)


@cache
def _widened() -> np.ndarray:
    return np.arange(1 << 8, dtype=np.uint8).view(NUMPY_TYPES[FP8]).astype(np.float32)


@cache
def _narrowed() -> np.ndarray:
    with np.errstate(invalid="ignore"):
        every_bf16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
        return narrow(every_bf16).view(np.uint8)
