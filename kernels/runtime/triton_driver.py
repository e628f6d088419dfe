"""A Triton driver that needs no PyTorch.

Triton asks PyTorch for the current card and stream. The fallback of newer versions launches on the
default stream, which a graph capture would miss.
"""

import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from sluice.shared.errors import SluiceError


class StreamDriver(CudaDriver):
    """Triton's CUDA driver, fixed to one card and one stream."""

    def __init__(self, stream: int, capability: tuple[int, int]) -> None:
        # Not super().__init__(), which imports PyTorch.
        self.launcher_cls = CudaLauncher
        self.get_current_device = lambda: 0
        self.set_current_device = lambda device: None
        self.get_current_stream = lambda device=None: stream
        self.get_device_capability = lambda device=None: capability

    def load_utils(self) -> None:
        """Build Triton's driver module, which launching needs and compiling does not.

        It must come before any kernel's launcher, which takes the type of a tensor map from it as
        it loads, and would otherwise refuse every tensor descriptor.
        """
        try:
            self.utils = CudaUtils()
        except Exception as error:
            raise SluiceError(
                "Triton cannot build its driver module, which needs libcuda.so.1, a C compiler "
                f"and Python's headers (apt install gcc python3-dev): {error}"
            ) from error


def launch_triton_on(stream: int, capability: tuple[int, int]) -> StreamDriver:
    driver = StreamDriver(stream, capability)
    triton.runtime.driver.set_active(driver)
    return driver
