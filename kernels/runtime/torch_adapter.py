"""The runtime on PyTorch."""

import socket
from collections.abc import Callable, Sequence

import torch

from sluice.kernels.runtime.base import DType, Graph, Runtime, Tensor
from sluice.kernels.runtime.device import CpuDevice


def has_cuda() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


def cuda_version() -> str:
    return torch.version.cuda


class TorchRuntime(Runtime):
    """PyTorch's tensors, matmul, CUDA graphs and collectives."""

    name = "torch"

    def __init__(self, cuda: bool) -> None:
        torch.set_grad_enabled(False)
        if cuda:
            from sluice.kernels.runtime.cuda_device import CudaDevice

            # The default stream cannot be captured, so everything runs on a stream of our own.
            self._stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)
            self.device = CudaDevice(self._stream.cuda_stream)
        else:
            self.device = CpuDevice()

    def empty(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device.kind)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self.empty(shape, dtype).zero_()

    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        torch.mm(x, weight.t(), out=out)

    def capture(self, launch: Callable[[], object]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
        return graph

    def release_unused(self) -> None:
        torch.cuda.empty_cache()

    def join(self, rank: int, size: int, address: str) -> None:
        backend = "nccl" if self.device.kind == "cuda" else "gloo"
        host, _, port = address.rpartition(":")
        # Left to itself, the store would listen on every interface.
        listener = None if rank else socket.create_server((host, int(port))).detach()
        store = torch.distributed.TCPStore(
            host, int(port), size, rank == 0, master_listen_fd=listener
        )
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size)

    def all_reduce(self, tensor: Tensor) -> None:
        torch.distributed.all_reduce(tensor)

    def all_gather(self, out: Tensor, tensor: Tensor) -> None:
        torch.distributed.all_gather_into_tensor(out.view(-1), tensor.view(-1))

    def all_to_all(self, out: Tensor, tensor: Tensor) -> None:
        torch.distributed.all_to_all_single(out.view(-1), tensor.view(-1))
