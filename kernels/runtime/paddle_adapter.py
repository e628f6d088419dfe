"""The runtime on Paddle. Its CUDA half follows Paddle 3.3's source, and has not run on a card."""

import os
import warnings
from collections.abc import Callable, Sequence

from sluice.kernels.runtime.base import DType, Graph, Runtime, Tensor
from sluice.kernels.runtime.device import CpuDevice, Device
from sluice.kernels.runtime.mkl import use_avx2_on_amd
from sluice.kernels.runtime.paddle_store import start_store

use_avx2_on_amd()
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "No ccache found")  # only its C++ extensions would use one
    import paddle


def has_cuda() -> bool:
    return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


def cuda_version() -> str:
    return paddle.version.cuda_version


class PaddleRuntime(Runtime):
    """Paddle's tensors, matmul, CUDA graphs and collectives."""

    name = "paddle"

    def __init__(self, cuda: bool) -> None:
        paddle.set_grad_enabled(False)
        paddle.set_device("gpu:0" if cuda else "cpu")
        self.device = _open_card() if cuda else CpuDevice()
        self.has_all_to_all = cuda  # its gloo has none
        if not cuda:
            paddle.base.core.set_num_threads(self.device.processors)  # the default is one

    def empty(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return paddle.empty(list(shape), dtype)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return paddle.zeros(list(shape), dtype)

    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        paddle.matmul(x, weight, transpose_y=True, out=out)

    def capture(self, launch: Callable[[], object]) -> Graph:
        from paddle.device.cuda.graphs import CUDAGraph

        graph = CUDAGraph(paddle.CUDAPlace(0), "thread_local")
        graph.capture_begin()
        try:
            launch()
        finally:
            graph.capture_end()
        return graph

    def release_unused(self) -> None:
        if self.device.kind == "cuda":
            paddle.device.cuda.empty_cache()

    def join(self, rank: int, size: int, address: str) -> None:
        self._store = None if rank else start_store(address)
        # Paddle reads its group from the environment. Only the master's address is ever dialled.
        os.environ.update(
            PADDLE_DISTRI_BACKEND="nccl" if self.device.kind == "cuda" else "gloo",
            PADDLE_MASTER=address,
            PADDLE_TRAINER_ID="1",  # as rank 0, it would start a store of its own
            PADDLE_TRAINERS_NUM=str(size),
            PADDLE_CURRENT_ENDPOINT=address,
            PADDLE_TRAINER_ENDPOINTS=",".join([address] * size),
            FLAGS_selected_gpus="0",
        )
        paddle.base.core.create_or_get_global_tcp_store()
        os.environ["PADDLE_TRAINER_ID"] = str(rank)
        paddle.distributed.init_parallel_env()

    def all_reduce(self, tensor: Tensor) -> None:
        if self.device.kind == "cuda":  # on the stream that is captured
            paddle.distributed.stream.all_reduce(tensor, use_calc_stream=True)
        else:
            paddle.distributed.all_reduce(tensor)

    def all_gather(self, out: Tensor, tensor: Tensor) -> None:
        flat, on_card = (out.view([-1]), tensor.view([-1])), self.device.kind == "cuda"
        paddle.distributed.stream.all_gather(*flat, use_calc_stream=on_card)

    def all_to_all(self, out: Tensor, tensor: Tensor) -> None:
        flat = out.view([-1]), tensor.view([-1])
        paddle.distributed.stream.alltoall_single(*flat, use_calc_stream=True)


def _open_card() -> Device:
    from sluice.kernels.runtime.cuda_device import CudaDevice
    from sluice.kernels.runtime.triton_driver import launch_triton_on

    # In eager mode Paddle computes and captures on one stream, that of the card's default context.
    stream = paddle._C._cuda_getCurrentRawStream(0)
    device = CudaDevice(stream)
    launch_triton_on(stream, device.capability).load_utils()
    return device
