"""A tower's ops in Paddle."""

import itertools
from collections.abc import Sequence

import paddle
from paddle.nn import functional

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import DType, Tensor
from sluice.kernels.vision.ops import TowerOps

MOST_SCORES = {"cpu": 1 << 20, "cuda": 1 << 26}  # at a time. On a CPU they then stay in its cache


class PaddleTowerOps(TowerOps):
    """Paddle's form of `TowerOps`."""

    def describe(self) -> str:
        return f"paddle {paddle.__version__}, {self.runtime.device.processors} processors"

    def cast(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        return x.astype(dtype or self.dtype)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.transpose(list(axes)).contiguous()

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return paddle.concat([*parts])

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return paddle.gather(self.plain(table), indices)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        out = paddle.matmul(x, self.plain(linear.weight).flatten(1), transpose_y=True)
        return out if linear.bias is None else out.add_(linear.bias)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        wide = x.astype("float32")
        wide = wide * paddle.rsqrt((wide * wide).mean(axis=-1, keepdim=True) + eps)
        return (wide if weight is None else wide * weight.astype("float32")).astype(x.dtype)

    def gelu(self, x: Tensor, tanh: bool = True) -> Tensor:
        return functional.gelu(x, approximate=tanh)

    def clip(self, x: Tensor, least: Tensor, most: Tensor) -> Tensor:
        return paddle.minimum(paddle.maximum(x, least), most)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        wide = x.astype("float32").contiguous()
        swapped = paddle.concat(paddle.split(wide, 2, axis=-2)[::-1], axis=-2)
        return (wide * cos + swapped * sin).astype(x.dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None
    ) -> Tensor:
        count, heads, width = q.shape
        rows = max(MOST_SCORES[self.runtime.device.kind] // k.shape[0], 256)
        q, k, v = (self.permute(x, [1, 0, 2]) for x in (q * scale, k, v))
        mixed = []
        for head, first in itertools.product(range(heads), range(0, count, rows)):
            scores = paddle.matmul(q[head, first : first + rows], k[head], transpose_y=True)
            if mask is not None:
                scores.add_(mask[first : first + rows])
            mixed.append(paddle.matmul(functional.softmax(scores), v[head]))
        by_head = paddle.concat(mixed).reshape([heads, count, width])
        return self.permute(by_head, [1, 0, 2]).flatten(1)

    def put(self, target: Tensor, start: int, x: Tensor, add: bool = False) -> None:
        x, row_bytes = x.astype(target.dtype).contiguous(), target.element_size() * target.shape[1]
        if add:
            x = target[start : start + x.shape[0]] + x
        address = target.data_ptr() + start * row_bytes
        self.runtime.device.copy(address, x.data_ptr(), x.shape[0] * row_bytes)
