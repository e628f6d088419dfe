"""Builds the stand-in for NCCL. A server takes it if its folder is in LD_LIBRARY_PATH."""

import subprocess
from pathlib import Path


def build_socket_nccl(folder):
    """Return the library's path."""
    library = Path(folder) / "libnccl.so.2"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
    return library
