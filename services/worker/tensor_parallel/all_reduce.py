"""Wraps an op set with all-reduces, which is all that makes a model's forward pass parallel."""

from collections.abc import Callable
from typing import Any

from sluice.kernels.layers import Linear, Norm
from sluice.kernels.ops import Batch, Input, Shape, SplitKPartials
from sluice.kernels.runtime.base import Runtime, Tensor
from sluice.kernels.state.kv_pool import KvPool


class AllReduceOps:
    """Ops that all-reduce whatever goes into the residual.

    So the residual is the same on all, in bits, and so are the logits and the tokens drawn.
    """

    def __init__(
        self, ops: Any, runtime: Runtime, reduce_split_k: Callable[[SplitKPartials], Tensor]
    ) -> None:
        self._ops = ops
        self._runtime = runtime
        self._is_warming_up = True
        self._reduce_split_k = reduce_split_k

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def prepare(self, shape: Shape, pool: KvPool) -> Batch:
        # A rank warms up alone, before it has a pool, as it may yet run out of memory.
        self._is_warming_up = pool.num_blocks == 0
        return self._ops.prepare(shape, pool)

    def add_norm(
        self, residual: Tensor, x: SplitKPartials | None, norm: Norm, reader: Linear | None = None
    ) -> Input:
        if x is not None:
            x = self._reduce_split_k(x)
            if not self._is_warming_up:
                self._runtime.all_reduce(x)
        return self._ops.add_norm(residual, x, norm, reader)
