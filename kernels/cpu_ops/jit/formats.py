"""Conversions between fp32 and the narrower floats, inside a kernel. Widening is exact."""

from sluice.kernels import fp8
from sluice.kernels.cpu_ops.jit.values import BYTE, FLOAT, HALF, INT, LONG, SHORT, Value
from sluice.kernels.runtime.base import FP8

STORED_AS = {
    "float32": FLOAT,
    "bfloat16": SHORT,
    "float16": SHORT,
    FP8: BYTE,
    "int32": INT,
    "int64": LONG,
}


def widen(stored: Value, dtype: str, has_half: bool) -> Value:
    if dtype == "bfloat16":
        return (stored.to(INT) << 16).bits_as(FLOAT)
    if dtype == "float16":
        return _from_half(stored, has_half)
    if dtype == FP8:  # the bits of an fp16 that is 256 times smaller
        bits = (stored.to(SHORT) << 7) & ~0x4000
        return _from_half(bits | ((bits + 0x80) & 0x4000), has_half) * 256  # only NaN carries
    return stored.to(LONG) if dtype == "int32" and not stored.lanes else stored


def to_fp8(x: Value) -> Value:
    """Convert to FP8 as `fp8.narrow` does: ties to even, and saturating. NaN stays NaN."""
    size = x.apply("fabs").min(fp8.LARGEST)
    bits = size.bits_as(INT)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 2.0**14).bits_as(INT) & 0xF  # the sum's last bit is worth 2**-9
    sign = (x.bits_as(INT) >> 24) & 0x80
    return (subnormal.where(size < 2.0**-6, normal).where(x == x, 0x7F) | sign).to(BYTE)


def _from_half(stored: Value, has_half: bool) -> Value:
    if has_half:
        return stored.bits_as(HALF).to(FLOAT)
    bits = stored.to(INT, signed=False)
    size = (bits & 0x7FFF) << 13
    finite = (size.bits_as(FLOAT) * 2.0**112).bits_as(INT)
    size = finite.where(size < 0x7C00 << 13, size | 0x7F800000)
    return (size | ((bits & 0x8000) << 16)).bits_as(FLOAT)
