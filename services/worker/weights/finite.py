"""Refuses weights that hold NaN or infinity, from which tokens would be drawn at random."""

import numpy as np

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.shared.errors import SluiceError


def cast_finite(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """Return the values in `dtype`, contiguous, unless one of them is not finite in that type."""
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, NUMPY_TYPES[dtype])
    # As integers, NaNs and infinities lie above every other float of their sign. This needs no
    # second array, and is fast for narrow types too. FP8 has no infinity, and one NaN of each sign.
    first = np.nan if dtype == FP8 else np.inf
    for kind, limit in (("i", first), ("u", -first)):
        bits = f"{kind}{values.itemsize}"
        if values.view(bits).max(initial=0) >= np.array(limit, values.dtype).view(bits):
            raise SluiceError(f"The checkpoint's {name} holds NaN or infinity as {dtype}.")
    return values
