"""Which values a start and an update take."""

import ml_dtypes
import numpy as np
import pytest

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.weights.finite import cast_finite
from sluice.shared.errors import SluiceError

DTYPES = ["float32", "float16", "bfloat16", FP8]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_finite_values_pass(dtype):
    most = ml_dtypes.finfo(NUMPY_TYPES[dtype]).max
    values = np.array([[most, -most], [0.0, -0.0]], NUMPY_TYPES[dtype])
    assert cast_finite("w", values, dtype).tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_refused(dtype, value):
    values = np.array([1, -1, value, 0], NUMPY_TYPES[dtype])
    with pytest.raises(SluiceError, match="w holds NaN or infinity"):
        cast_finite("w", values, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_is_found_after_blocks_of_small_and_of_large_values(dtype, monkeypatch):
    monkeypatch.setattr("sluice.services.worker.weights.finite.SCANNED_BYTES", 16)
    values = np.repeat([0.5, -3, 0.5, np.nan], [32, 32, 34, 1]).astype(NUMPY_TYPES[dtype])
    cast_finite("w", values[:-1], dtype)
    with pytest.raises(SluiceError, match="w holds NaN"):
        cast_finite("w", values, dtype)


def test_a_value_too_large_for_the_serving_type_is_refused():
    with pytest.raises(SluiceError, match="infinity as float16"):
        cast_finite("w", np.array([1e5], np.float32), "float16")
