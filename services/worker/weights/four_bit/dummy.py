"""Seeded random weights in 4 bits, for --load-format dummy."""

import math
from functools import cache

import numpy as np

from sluice.kernels.four_bit import E2M1, E5M3_OFFSET, FP4_UNIT
from sluice.shared.model.weight_formats import FACTORS, ORDER, SCALES, FourBit

PERIOD = 1_000_003  # a prime, so that no two rows of a large matrix repeat each other
SPREAD = 0.02  # as of the weights in 16 bits
CODES = np.arange(1, 16)  # which lie evenly around 0, in INT4 and in FP4
ONE = (127 << 3) - E5M3_OFFSET  # in E5M3


class DummyFourBit:
    """Makes a format's tensors. A model has thousands, so their codes are views of one draw."""

    def __init__(self) -> None:
        self._stock = cache(self._draw)

    def tensor(self, format: FourBit, suffix: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
        if suffix == ORDER:
            return np.random.default_rng(0).permutation(shape[1]).reshape(shape)
        if suffix == FACTORS:
            return np.full(shape, SPREAD / FP4_UNIT / E2M1[CODES].std(), np.float32)
        if suffix != SCALES:
            size = math.prod(shape)
            return self._stock(size)[seed % PERIOD :][:size].reshape(shape)
        if format.kind == "fp4":
            return np.full(shape, ONE, np.uint8)
        scale = SPREAD / CODES.std()
        return np.full(shape, [scale, 8] if format.kind == "asymmetric" else scale, np.float32)

    def _draw(self, size: int) -> np.ndarray:
        codes = np.random.default_rng(0).integers(CODES[0], 16, (2, 4 * PERIOD), np.uint8)
        return np.resize((codes[0] | codes[1] << 4).view(np.int32), size + PERIOD)
