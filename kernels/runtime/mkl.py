"""A switch for the MKL inside Paddle, whose default path is three times slower on AMD."""

import os
from pathlib import Path


def use_avx2_on_amd() -> None:
    """Make MKL use AVX2 on an AMD processor. Call this before Paddle is imported."""
    cpuinfo = Path("/proc/cpuinfo")
    words = cpuinfo.read_text().split() if cpuinfo.exists() else []
    if "AuthenticAMD" in words and "avx2" in words:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
