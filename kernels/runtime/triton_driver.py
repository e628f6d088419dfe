"""A Triton driver that needs no PyTorch.

Triton asks PyTorch for the current card and stream. The fallback of newer versions launches on the
default stream, which a graph capture would miss.
"""

from functools import cached_property

import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils


class StreamDriver(CudaDriver):
    """Triton's CUDA driver, fixed to one card and one stream."""

    def __init__(self, stream: int, capability: tuple[int, int]) -> None:
        # Not super().__init__(), which imports PyTorch.
        self.launcher_cls = CudaLauncher
        self.get_current_device = lambda: 0
        self.set_current_device = lambda device: None
        self.get_current_stream = lambda device=None: stream
        self.get_device_capability = lambda device=None: capability

    @cached_property
    def utils(self) -> CudaUtils:
        """Build Triton's driver module on first use, as it needs a card and compiling does not."""
        return CudaUtils()


def launch_triton_on(stream: int, capability: tuple[int, int]) -> None:
    triton.runtime.driver.set_active(StreamDriver(stream, capability))
