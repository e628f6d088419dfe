"""A CUDA card through the driver API, on the stream that the framework computes on.

Both adapters share this file, so all of it runs on real hardware whichever one is tested.
"""

import ctypes
import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver

from sluice.kernels.runtime.device import Device, Event, Memory


def checked(reply: tuple[Any, ...]) -> Any:
    """Unpack a driver call's (status, values...), and raise unless it succeeded."""
    status, *values = reply
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error: {status.name}")
    return values[0] if len(values) == 1 else values


class CudaDevice(Device):
    """The first visible card. CUDA_VISIBLE_DEVICES chooses it."""

    kind = "cuda"

    def __init__(self, stream: int) -> None:
        checked(driver.cuInit(0))
        card = checked(driver.cuDeviceGet(0))
        self.stream = driver.CUstream(stream)
        self._context = checked(driver.cuDevicePrimaryCtxRetain(card))  # the frameworks use it too
        self.enter()

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(driver.cuDeviceGetAttribute(code, card))

        self.capability = (
            attribute("COMPUTE_CAPABILITY_MAJOR"),
            attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.description = checked(driver.cuDeviceGetName(128, card)).partition(b"\0")[0].decode()

    def enter(self) -> None:
        """A new thread has no context until it is given one."""
        checked(driver.cuCtxSetCurrent(self._context))

    def memory(self) -> tuple[int, int]:
        free, total = checked(driver.cuMemGetInfo())
        return free, total

    def allocate(self, nbytes: int) -> Memory:
        memory = Memory(int(checked(driver.cuMemAlloc(nbytes))), nbytes)
        weakref.finalize(memory, driver.cuMemFree, memory.address).atexit = False
        return memory

    def pinned(self, nbytes: int) -> Memory:
        address = int(checked(driver.cuMemAllocHost(nbytes)))
        buffer = (ctypes.c_uint8 * nbytes).from_address(address)
        weakref.finalize(buffer, driver.cuMemFreeHost, address).atexit = False
        return Memory(address, nbytes, np.frombuffer(memoryview(buffer), np.uint8))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.enter()
        checked(driver.cuMemcpyAsync(target, source, nbytes, self.stream))

    def event(self) -> Event:
        return CudaEvent(self)

    def synchronize(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream))


class CudaEvent:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._handle = checked(driver.cuEventCreate(0))
        weakref.finalize(self, driver.cuEventDestroy, self._handle).atexit = False

    def record(self) -> None:
        checked(driver.cuEventRecord(self._handle, self._device.stream))

    def wait(self) -> None:
        self._device.enter()
        checked(driver.cuEventSynchronize(self._handle))

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CudaEvent)
        return checked(driver.cuEventElapsedTime(earlier._handle, self._handle)) / 1000
