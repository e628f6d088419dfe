"""The one layout of 4-bit weights, and its arithmetic in NumPy.

    codes    [rows, inputs / 8] in int32
    scales   [rows / 16, groups, 16]: a band of 16 rows has each group's side by side
    factors  [rows] in fp32, for FP4
    order    [parts, inputs] in int32, with `desc_act`: the input that each column multiplies

Four words hold a span of 32 columns, as the threads of a tensor core hold them. Each pair of
neighbours lies 16 bits apart, so one mask makes two 16-bit floats of it:

    word t of a span:   nibble j is column 8j + 2t,   nibble 4 + j is column 8j + 2t + 1

    symmetric    (code - 8) * scale, with scales in the model's type
    asymmetric   (code - zero) * scale, with a last axis of two on the scales for the zeros
    fp4          E2M1(code) * FP4_UNIT * E5M3(scale) * factor

An E5M3 is a byte: a positive fp16 without its last 7 bits, and with no subnormals. With the factor
it holds NVFP4's scales exactly, and those of MXFP4 within 2**30 of their row's largest.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sluice.kernels.runtime.base import Runtime, Tensor
from sluice.shared.model.weight_formats import BAND, FourBit

FP4_UNIT = 2.0**-14  # an E2M1's bits, as the top of an fp16, are its value times this
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()  # by code
E5M3_SHIFT, E5M3_OFFSET = 20, (127 - 15) << 3  # an fp32's bits are (byte + offset) << shift
E5M3_TOP = 30  # the highest exponent, as 31 is infinity's
LOW_NIBBLES = np.uint32(0x0F0F0F0F)


@dataclass(frozen=True, eq=False)
class FourBitWeight:
    """A weight in 4 bits, which stands where a `Linear` has a plain weight."""

    format: FourBit
    codes: Tensor
    scales: Tensor
    factors: Tensor | None = None
    order: Tensor | None = None  # fused parts have the same, and each expert has its own
    gathered: Tensor | None = None  # [ranks, tokens, inputs]: if given, `order` picks from this

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 8 * self.codes.shape[1]

    def expert(self, number: int, count: int) -> Self:
        """View one of `count` stacked weights."""
        views = {}
        for name in ("codes", "scales", "factors", "order"):
            if (tensor := getattr(self, name)) is not None:
                size = tensor.shape[0] // count
                views[name] = tensor[number * size : (number + 1) * size]
        return replace(self, **views)

    def download(self, runtime: Runtime) -> np.ndarray:
        """Return its values in fp32, with the columns as they are stored."""
        factors = None if self.factors is None else runtime.download(self.factors)
        codes, scales = runtime.download(self.codes), runtime.download(self.scales)
        return dequantize(self.format, codes, scales, factors)


def pack_codes(plain: np.ndarray) -> np.ndarray:
    """Lay out codes that come as bytes [rows, inputs / 2], the first of each two in the low half.

    Word j of a span has its columns from 8j on, so this is a transposition, done on whole words.
    """
    words = np.ascontiguousarray(plain).view(np.uint32).reshape(-1)
    out = np.empty(4 * words.size, np.uint8)
    for pair in range(2):
        first, second = words[2 * pair :: 4], words[2 * pair + 1 :: 4]
        even = first & LOW_NIBBLES | (second & LOW_NIBBLES) << 4
        odd = first >> 4 & LOW_NIBBLES | second & ~LOW_NIBBLES
        out[pair::4], out[2 + pair :: 4] = even.view(np.uint8), odd.view(np.uint8)
    return out.view(np.int32).reshape(len(plain), -1)


def unpack_codes(codes: np.ndarray) -> np.ndarray:
    """Return the codes of the layout's words, one a byte, as [rows, inputs]."""
    spans = nibbles(codes).reshape(-1, 4, 2, 4)  # by word, half and j
    return spans.transpose(0, 3, 1, 2).reshape(len(codes), -1)


def nibbles(packed: np.ndarray) -> np.ndarray:
    """Split the integers of each row into their nibbles, from the lowest on."""
    pairs = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def in_bands(scales: np.ndarray) -> np.ndarray:
    """Lay out scales that come as [rows, groups, ...]."""
    return scales.reshape(-1, BAND, *scales.shape[1:]).swapaxes(1, 2)


def split_fp4_scales(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Write fp32 scales [rows, groups] of at most 4 bits as E5M3 bytes times a factor a row."""
    levels = (scales.view(np.int32) >> E5M3_SHIFT).astype(np.int16)
    lift = (levels.max(axis=1) >> 3) - E5M3_TOP
    factors = np.ldexp(np.float32(1 / FP4_UNIT), lift - (E5M3_OFFSET >> 3))
    largest = scales.max(axis=1)
    factors = np.where((largest > 0) & (largest < np.inf), factors, largest)
    return np.maximum(levels - 8 * lift[:, None], 0).astype(np.uint8), factors


def dequantize(
    format: FourBit, codes: np.ndarray, scales: np.ndarray, factors: np.ndarray | None
) -> np.ndarray:
    """Return a weight in fp32, with its columns as they are stored."""
    rows = len(codes)
    groups = unpack_codes(codes).reshape(rows, -1, format.group)
    scales = scales.swapaxes(1, 2).reshape(rows, groups.shape[1], -1)
    if factors is not None:
        scales = ((scales.astype(np.int32) + E5M3_OFFSET) << E5M3_SHIFT).view(np.float32)
        values = E2M1[groups] * (scales * np.float32(FP4_UNIT) * factors[:, None, None])
    else:
        scales = scales.astype(np.float32)
        zeros = scales[..., 1:] if format.kind == "asymmetric" else np.float32(8)
        values = (groups - zeros) * scales[..., :1]
    return values.reshape(rows, -1)
