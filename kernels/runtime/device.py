"""A device as raw memory, copies and events. No tensor framework is involved at this level."""

import ctypes
import mmap
import os
import platform
import tempfile
import time
import uuid
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import psutil

from sluice.shared.cgroups import memory_limit, usable_cores
from sluice.shared.errors import SluiceError


@dataclass
class Memory:
    """An allocation outside the framework's allocator. It is freed with this object."""

    address: int
    nbytes: int
    array: np.ndarray | None = None  # the same bytes, where the host can reach them
    descriptor: int | None = None  # of the file behind shared memory
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def host_view(self, dtype: type[np.generic] | np.dtype) -> np.ndarray:
        assert self.array is not None, "this memory is on the card"
        return self.array.view(dtype)


class Event(Protocol):
    """A mark in the device's stream, to wait for or to time."""

    def record(self) -> None:
        """Mark the point that the stream has been filled to."""

    def wait(self) -> None:
        """Block until the device has passed the mark. Any thread may wait."""

    def seconds_since(self, earlier: "Event") -> float: ...


class Device(ABC):
    """A CPU or a card: memory, copies and events.

    All work goes down one stream, in order. On a CPU it is done by the time that it returns.
    """

    kind: Literal["cpu", "cuda"]
    description: str
    capability = (0, 0)
    processors = 1
    driver_version = 0  # the newest CUDA that a card's driver runs, as 12030 for 12.3
    shares_memory = True  # until the self-check finds otherwise

    @property
    def has_dependent_launch(self) -> bool:
        """True if a kernel may start before the last has ended. Graphs allow it from CUDA 12.3."""
        return self.capability >= (9, 0) and not 0 < self.driver_version < 12030

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes of memory."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Allocate uninitialised memory that another process could map."""

    @abstractmethod
    def export(self, memory: Memory) -> bytes | None:
        """Make a handle with which another local process can map an allocation, if possible."""

    @abstractmethod
    def attach(self, handle: bytes, nbytes: int) -> Memory:
        """Map another process's allocation. Let go of it before its owner frees it."""

    @abstractmethod
    def pinned(self, nbytes: int) -> Memory:
        """Allocate pinned host memory, which the device can copy while the host goes on."""

    def pinned_beside_work(self, nbytes: int) -> Memory:
        """Allocate pinned memory, holding up other threads' launches as little as possible."""
        return self.pinned(nbytes)

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between any two addresses. An unpinned source is read before it returns."""

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def require(self, nbytes: int, what: str, fix: str) -> None:
        free, _ = self.memory()
        if nbytes > free:
            raise SluiceError(
                f"Too little memory on {self.description}: {nbytes / 2**30:.2f} GiB are needed for "
                f"{what}, and {free / 2**30:.2f} GiB are free. {fix}"
            )


class CpuEvent:
    """An event on the CPU, which is just the time at which it was recorded."""

    def __init__(self) -> None:
        self.time = 0.0

    def record(self) -> None:
        self.time = time.perf_counter()

    def wait(self) -> None:
        pass

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CpuEvent)
        return self.time - earlier.time


class CpuDevice(Device):
    """The CPU as a device, within its cgroup's limits."""

    kind = "cpu"

    def __init__(self) -> None:
        self.processors = usable_cores()
        self.description = f"the CPU ({platform.machine()}, {self.processors} cores)"

    def memory(self) -> tuple[int, int]:
        host = psutil.virtual_memory()
        limit = memory_limit() or host.total
        return min(host.available, limit - psutil.Process().memory_info().rss), min(
            host.total, limit
        )

    def allocate(self, nbytes: int) -> Memory:
        # Shared memory with no name, so that not even a SIGKILL leaves it behind.
        create = getattr(os, "memfd_create", None)
        with os.fdopen(create("sluice"), "r+b") if create else tempfile.TemporaryFile() as file:
            file.truncate(nbytes)
            array = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
            memory = Memory(array.ctypes.data, nbytes, array, os.dup(file.fileno()))
        weakref.finalize(memory, os.close, memory.descriptor or -1)
        return memory

    def export(self, memory: Memory) -> bytes | None:
        path = Path(f"/proc/{os.getpid()}/fd/{memory.descriptor}")
        if not self.shares_memory or not path.exists():
            return None
        return f"{path} {path.stat().st_ino}".encode()

    def attach(self, handle: bytes, nbytes: int) -> Memory:
        path, inode = handle.decode().split()
        if Path(path).stat().st_ino != int(inode):  # a descriptor's number is soon used again
            raise OSError(f"{path} is no longer that memory")
        with Path(path).open("r+b") as file:
            array = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
        return Memory(array.ctypes.data, nbytes, array)

    def pinned(self, nbytes: int) -> Memory:
        array = np.zeros(nbytes, np.uint8)
        return Memory(array.ctypes.data, nbytes, array)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def event(self) -> Event:
        return CpuEvent()

    def synchronize(self) -> None:
        pass
