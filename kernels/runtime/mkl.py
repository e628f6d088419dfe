"""The MKL inside Paddle takes a path that is three times slower on AMD, unless it is told."""

import os
from pathlib import Path


def use_avx2_on_amd() -> None:
    """Call this before Paddle is imported."""
    cpuinfo = Path("/proc/cpuinfo")
    words = cpuinfo.read_text().split() if cpuinfo.exists() else []
    if "AuthenticAMD" in words and "avx2" in words:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
