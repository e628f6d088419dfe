"""A trainer's group, as the relay joins it: one of PyTorch's for SGLang, or raw NCCL for vLLM."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed

from sluice.kernels.runtime.device import CpuDevice, Device, Memory
from sluice.services.worker.pushes.pickles import expecting, read_pickle
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import JoinGroup

NO_TIMEOUT = timedelta(days=1)  # the rank keeps the deadline, and kills this process
ID_KEY = "broadcast_from/0/0"  # of the first object that vLLM's rank 0 shares
ID_BYTES = 128
NCCL_UINT8, NCCL_FLOAT32, NCCL_SUM = 1, 7, 0


class TrainerGroup(ABC):
    """A group that has been joined. Broadcasts are received as bytes, whatever their type."""

    store: Any  # the trainer's TCPStore

    @abstractmethod
    def receive(self, buffer: Memory, ranges: Sequence[tuple[int, int]], sender: int) -> None:
        """Receive a broadcast into each range, and return once they have all come."""

    @abstractmethod
    def abort(self) -> None:
        """Leave without waiting for the other members."""


def join_group(order: JoinGroup, has_card: bool) -> TrainerGroup:
    """Join as the rank `order.rank_offset`."""
    store = distributed.TCPStore(order.host, order.port, order.world_size, False, NO_TIMEOUT)
    if order.transport == "raw_nccl":
        return RawNcclGroup(store, order, card_device() if has_card else CpuDevice())
    return TorchGroup(store, order)


@cache
def card_device() -> Device:
    """Open the card, once, on a stream of its own."""
    from sluice.kernels.runtime.cuda_device import CudaDevice

    return CudaDevice()


class TorchGroup(TrainerGroup):
    """A process group as SGLang's init_custom_process_group makes it, with no default group."""

    def __init__(self, store: Any, order: JoinGroup) -> None:
        self.store, self._is_nccl = store, order.transport == "nccl"
        # The first prefix is the trainer's, and PyTorch adds the others.
        for prefix in (order.group, f"{order.group}/", "cuda/" if self._is_nccl else "cpu/"):
            store = distributed.PrefixStore(prefix, store)
        kind = distributed.ProcessGroupNCCL if self._is_nccl else distributed.ProcessGroupGloo
        self._group = kind(store, order.rank_offset, order.world_size, NO_TIMEOUT)

    def receive(self, buffer: Memory, ranges: Sequence[tuple[int, int]], sender: int) -> None:
        whole = _card_tensor(buffer) if self._is_nccl else torch.from_numpy(buffer.array)
        for work in [self._group.broadcast(whole[start:end], sender) for start, end in ranges]:
            work.wait()
        if self._is_nccl:
            torch.cuda.synchronize()

    def abort(self) -> None:
        self._group.abort()


def _card_tensor(buffer: Memory) -> Any:
    interface = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": (buffer.address, False)}
    view = SimpleNamespace(__cuda_array_interface__=interface | {"version": 2})
    return torch.as_tensor(view, device="cuda")


class NcclId(ctypes.Structure):
    """NCCL's ncclUniqueId, which is passed by value."""

    _fields_ = (("internal", ctypes.c_byte * ID_BYTES),)


class RawNcclGroup(TrainerGroup):
    """A communicator as vLLM's PyNcclCommunicator makes it."""

    def __init__(self, store: Any, order: JoinGroup, device: Device) -> None:
        self.store, self._device = store, device
        self._stream = ctypes.c_void_p(int(getattr(device, "stream", 0)))
        self._comm = ctypes.c_void_p()
        unique_id = NcclId.from_buffer_copy(read_unique_id(store.get(ID_KEY)))
        try:
            self._nccl = ctypes.CDLL("libnccl.so.2")  # PyTorch for CUDA has loaded its own
        except OSError as error:
            raise SluiceError(f"This protocol needs NCCL, and so a card: {error}.") from error
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        comm = ctypes.byref(self._comm)
        self._call("ncclCommInitRank", comm, order.world_size, unique_id, order.rank_offset)
        # vLLM warms up with an all-reduce of one float, whose sum nobody reads.
        scratch = device.allocate(4)
        one = ctypes.c_void_p(scratch.address)
        self._enqueue("ncclAllReduce", one, one, ctypes.c_size_t(1), NCCL_FLOAT32, NCCL_SUM)
        device.synchronize()

    def receive(self, buffer: Memory, ranges: Sequence[tuple[int, int]], sender: int) -> None:
        for start, end in ranges:
            target, count = ctypes.c_void_p(buffer.address + start), ctypes.c_size_t(end - start)
            self._enqueue("ncclBroadcast", None, target, count, NCCL_UINT8, sender)
        self._device.synchronize()

    def abort(self) -> None:
        self._call("ncclCommAbort", self._comm)

    def _enqueue(self, name: str, *arguments: object) -> None:
        self._call(name, *arguments, self._comm, self._stream)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._nccl, name)(*arguments):
            raise RuntimeError(f"{name}: {self._nccl.ncclGetErrorString(status).decode()}")


def read_unique_id(data: bytes) -> bytes:
    """Return the bytes of a pickled ctypes structure."""
    call = read_pickle(data, {"_unpickle", "ncclUniqueId"})
    with expecting("an NCCL id"):
        _, (_, unique_id) = call.arguments
        if not isinstance(unique_id, bytes) or len(unique_id) != ID_BYTES:
            raise ValueError
    return unique_id
