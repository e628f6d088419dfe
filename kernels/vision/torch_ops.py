"""A tower's ops in PyTorch."""

from collections.abc import Sequence

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import DType, Tensor
from sluice.kernels.vision.ops import TowerOps

# Not cuDNN, which would build a plan for each new size of picture.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchTowerOps(TowerOps):
    """PyTorch's form of `TowerOps`."""

    def describe(self) -> str:
        threads = torch.get_num_threads() if self.runtime.device.kind == "cpu" else 0
        return f"torch {torch.__version__}, {threads} threads"

    def cast(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        return x.to(getattr(torch, dtype or self.dtype))

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(*axes)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts])

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return self.plain(table).index_select(0, indices)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, self.plain(linear.weight).flatten(1), linear.bias)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight, eps)

    def gelu(self, x: Tensor, tanh: bool = True) -> Tensor:
        return functional.gelu(x, approximate="tanh" if tanh else "none")

    def clip(self, x: Tensor, least: Tensor, most: Tensor) -> Tensor:
        return x.clamp(least, most)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        swapped = x.flip(-2)
        return torch.addcmul(x * cos, swapped, sin, out=swapped)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None
    ) -> Tensor:
        heads = (x.transpose(0, 1)[None] for x in (q, k, v))
        with sdpa_kernel(ATTENTION):
            mixed = functional.scaled_dot_product_attention(*heads, attn_mask=mask, scale=scale)
        return mixed[0].transpose(0, 1).flatten(1)

    def put(self, target: Tensor, start: int, x: Tensor, add: bool = False) -> None:
        rows = target[start : start + len(x)]
        (rows.add_ if add else rows.copy_)(x)
