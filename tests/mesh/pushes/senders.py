"""The trainer's end of each wire, written from the peers' sources and with none of our code."""

import ctypes
import pickle
import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

HOST = "127.0.0.1"
PATIENCE = timedelta(seconds=120)
NCCL_TYPES = {torch.uint8: 1, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}


class Sender:
    """Rank 0 of a group. It listens at once, and `meet` waits for the others."""

    def __init__(self):
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]

    def host_store(self, size, **options):
        listener = self._listener.detach()
        self.store = distributed.TCPStore(
            HOST, self.port, size, True, PATIENCE, master_listen_fd=listener, **options
        )


class TorchSender(Sender):
    """A process group beside the default one, made as AReaL and slime make theirs."""

    def meet(self, size, backend="gloo", name="trainer"):
        self.host_store(size)
        c10d, store = distributed.distributed_c10d, distributed.PrefixStore(name, self.store)
        self.group, _ = c10d._new_process_group_helper(
            size, 0, [], distributed.Backend(backend), store, group_name=name, timeout=PATIENCE
        )
        # PyTorch's tables would keep the group alive, and its name taken.
        for table in ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag"):
            getattr(c10d._world, table).pop(self.group)
        c10d._world.tags_to_pg.clear()
        c10d._unregister_process_group(name)

    def broadcast(self, tensor):
        self.group.broadcast(tensor, 0).wait()

    def close(self):
        self.group.abort()
        del self.group, self.store


class ncclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclSender(Sender):
    """vLLM's StatelessProcessGroup and PyNcclCommunicator."""

    def __init__(self, library="libnccl.so.2", device="cpu"):
        super().__init__()
        self.nccl, self.device = ctypes.CDLL(str(library)), device

    def meet(self, size):
        self.host_store(size, use_libuv=False)
        zero = torch.zeros(1, device=self.device)
        unique_id, self.comm = ncclUniqueId(), ctypes.c_void_p()
        assert not self.nccl.ncclGetUniqueId(ctypes.byref(unique_id))
        self.store.set("broadcast_from/0/0", pickle.dumps(unique_id))
        assert not self.nccl.ncclCommInitRank(ctypes.byref(self.comm), size, unique_id, 0)
        self._run(self.nccl.ncclAllReduce, zero)

    def broadcast(self, tensor):
        self._run(self.nccl.ncclBroadcast, tensor.to(self.device))

    def close(self):
        self.nccl.ncclCommAbort(self.comm)
        del self.store

    def _run(self, collective, tensor):
        """Both take a 0 after the type: the root, or the sum."""
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if tensor.is_cuda else 0)
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        assert not collective(data, data, count, NCCL_TYPES[tensor.dtype], 0, self.comm, stream)
        if tensor.is_cuda:
            torch.cuda.synchronize()


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def flattened(tensors):
    return torch.cat([as_bytes(tensor) for tensor in tensors])


def packed_whole(tensors, buffer_bytes):
    """Yield vLLM 0.26's chunks."""
    held = []
    for tensor in tensors:
        held.append(tensor)
        if sum(one.nbytes for one in held) > buffer_bytes:
            yield flattened(held)
            held = []
    if held:
        yield flattened(held)


def packed_split(tensors, buffer_bytes):
    """Yield vLLM 0.35's chunks."""
    room, used, chunk = buffer_bytes // 16 * 16, 0, None
    for rest in map(as_bytes, tensors):
        while len(rest):
            chunk, at = chunk if used else rest.new_zeros(room), (used + 15) // 16 * 16
            piece, rest = rest[: room - at], rest[room - at :]
            chunk[at : (used := at + len(piece))] = piece
            if used > room - 16:
                yield chunk[:used]
                used = 0
    if used:
        yield chunk[:used]


def prime_stream(layers):
    """Yield prime-rl's broadcasts for a list of state dicts."""
    yield torch.tensor([len(layers)])
    for layer in layers:
        header = {}
        for name, tensor in layer.items():
            header.setdefault(tensor.dtype, []).append((name, tensor.shape, tensor.numel()))
        yield torch.tensor([len(data := pickle.dumps(header))])
        yield torch.ByteTensor(list(data))
        for entries in header.values():
            yield torch.cat([layer[name].flatten() for name, _, _ in entries])


@dataclass
class FlattenedTensorMetadata:
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int
    numel: int


def flattened_bucket(tensors):
    """Return what slime pickles for a bucket."""
    metadata, at = [], 0
    for name, one in tensors.items():
        span = (at, at := at + one.nbytes, one.nbytes)
        metadata.append(FlattenedTensorMetadata(name, one.shape, one.dtype, *span))
    return {"flattened_tensor": flattened(tensors.values()), "metadata": metadata}
