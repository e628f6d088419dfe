"""Refuses weights that hold NaN or infinity, from which tokens would be drawn at random."""

import numpy as np

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.shared.errors import SluiceError

SCANNED_BYTES = 1 << 22  # at a time, so that the second look finds them in the cache


def cast_finite(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """Return the values in `dtype`, contiguous, unless one of them is not finite in that type."""
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, NUMPY_TYPES[dtype])
    require_finite(name, values)
    return values


def require_finite(name: str, values: np.ndarray) -> None:
    """Refuse a contiguous tensor that holds NaN or infinity."""
    if values.dtype.kind in "iu":
        return
    # As integers, NaNs and infinities lie above every other float of their sign. This needs no
    # second array, and is fast for narrow types too. FP8 has no infinity, and one NaN of each sign.
    first = np.nan if values.dtype == NUMPY_TYPES[FP8] else np.inf
    limits = {
        bits: np.array(limit, values.dtype).view(bits)
        for bits, limit in ((f"i{values.itemsize}", first), (f"u{values.itemsize}", -first))
    }
    flat, count = values.reshape(-1), SCANNED_BYTES // values.itemsize
    two = 1 << 8 * values.itemsize - 2  # the exponent's top bit, which no number below 2 has
    for start in range(0, flat.size, count):
        some = flat[start : start + count]
        if not np.bitwise_or.reduce(some.view(f"u{values.itemsize}")) & two:
            continue  # as most weights are small, one look will do
        if any(some.view(bits).max() >= limit for bits, limit in limits.items()):
            raise SluiceError(f"The tensor {name} holds NaN or infinity as {values.dtype}.")
