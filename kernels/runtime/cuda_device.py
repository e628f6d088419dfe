"""A CUDA card through the driver API, on the stream that the framework computes on.

Both adapters share this file, so all of it runs on real hardware whichever one is tested.
"""

import contextlib
import ctypes
import mmap
import time
import weakref
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np
from cuda.bindings import driver

from sluice.kernels.runtime.device import Device, Event, Memory

IPC_HANDLE_BYTES = 64
PINNING_GAP_SECONDS = 0.002  # in which the thread that launches steps can take the driver's lock


def checked(reply: tuple[Any, ...]) -> Any:
    """Unpack a driver call's (status, values...), and raise unless it succeeded."""
    status, *values = reply
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error: {status.name}")
    return values[0] if len(values) == 1 else values


def count_cards() -> int:
    return checked(driver.cuDeviceGetCount())


class CudaDevice(Device):
    """A CUDA card, by its index in CUDA_VISIBLE_DEVICES."""

    kind = "cuda"

    def __init__(self, stream: int | None = None, index: int = 0) -> None:
        """Open the card on the framework's stream, or with none on a new one."""
        checked(driver.cuInit(0))
        self._pinning = Lock()
        card = checked(driver.cuDeviceGet(index))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(card))  # the frameworks use it too
        self.enter()
        if stream is None:
            flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = checked(driver.cuStreamCreate(flags))
        else:
            self.stream = driver.CUstream(stream)

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(driver.cuDeviceGetAttribute(code, card))

        self.capability = (
            attribute("COMPUTE_CAPABILITY_MAJOR"),
            attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.driver_version = checked(driver.cuDriverGetVersion())
        self.description = checked(driver.cuDeviceGetName(128, card)).partition(b"\0")[0].decode()

    def enter(self) -> None:
        """Make the card's context current, as a new thread has none."""
        checked(driver.cuCtxSetCurrent(self._context))

    def memory(self) -> tuple[int, int]:
        self.enter()
        free, total = checked(driver.cuMemGetInfo())
        return free, total

    def allocate(self, nbytes: int) -> Memory:
        memory = Memory(int(checked(driver.cuMemAlloc(nbytes))), nbytes)
        self._free_with(memory, driver.cuMemFree, memory.address)
        return memory

    def export(self, memory: Memory) -> bytes | None:
        status, handle = driver.cuIpcGetMemHandle(memory.address)
        if status != driver.CUresult.CUDA_SUCCESS or not self.shares_memory:
            return None
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)

    def attach(self, handle: bytes, nbytes: int) -> Memory:
        self.enter()
        assert len(handle) == IPC_HANDLE_BYTES
        opaque = driver.CUipcMemHandle()
        ctypes.memmove(opaque.getPtr(), handle, IPC_HANDLE_BYTES)
        flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        memory = Memory(int(checked(driver.cuIpcOpenMemHandle(opaque, flags))), nbytes)
        self._free_with(memory, driver.cuIpcCloseMemHandle, memory.address)
        return memory

    def pinned(self, nbytes: int) -> Memory:
        self.enter()
        address = int(checked(driver.cuMemAllocHost(nbytes)))
        buffer = (ctypes.c_uint8 * nbytes).from_address(address)
        self._free_with(buffer, driver.cuMemFreeHost, address)
        return Memory(address, nbytes, np.frombuffer(memoryview(buffer), np.uint8))

    def pinned_beside_work(self, nbytes: int) -> Memory:
        # The driver holds a lock while it pins, and most of that time goes on faulting pages in.
        # So they are touched first, and only then given to it.
        pages = mmap.mmap(-1, -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(pages, np.uint8)
        memory = Memory(array.ctypes.data, nbytes, array[:nbytes])
        ctypes.memset(memory.address, 0, array.nbytes)
        self.enter()
        with self._pinning:
            (status,) = driver.cuMemHostRegister(memory.address, array.nbytes, 0)
            time.sleep(PINNING_GAP_SECONDS)
        if status != driver.CUresult.CUDA_SUCCESS:
            return self.pinned(nbytes)
        self._free_with(memory, lambda pages: driver.cuMemHostUnregister(pages.ctypes.data), array)
        return memory

    def _free_with(self, owner: object, free: Callable[[Any], object], what: object) -> None:
        def finalize() -> None:
            self.enter()  # the last reference may go on any thread
            free(what)

        weakref.finalize(owner, finalize).atexit = False

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.enter()
        checked(driver.cuMemcpyAsync(target, source, nbytes, self.stream))

    def event(self) -> Event:
        return CudaEvent(self)

    def synchronize(self) -> None:
        self.enter()
        checked(driver.cuStreamSynchronize(self.stream))


class CudaEvent:
    """A CUDA event on the device's stream."""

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
