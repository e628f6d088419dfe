"""Wraps an op set with all-reduces, which is all that makes a model's forward pass parallel.

A library's all-reduce adds in an order that follows the tensor's size, which only two ranks can
bear. More ranks send their parts as they are, and add them in the order of the ranks:

    a small step   all-gather, and each rank adds everything
    a large step   all-to-all, each rank adds its share, and all-gather: the bytes of a ring
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Branch, Linear, Norm, as_branch
from sluice.kernels.ops import Batch, Input, Shape, SplitKPartials
from sluice.kernels.runtime.base import DType, Runtime, Tensor, numpy_type
from sluice.kernels.state.kv_pool import KvPool

MOST_GATHERED = 1 << 21  # elements. Beyond this the bytes cost more than a second collective.


class AllReduceOps:
    """Ops that all-reduce whatever goes into the residual.

    So the residual is the same on all, in bits, and so are the logits and the tokens drawn.
    """

    def __init__(
        self, ops: Any, runtime: Runtime, ranks: int, scattered: Sequence[Tensor] = ()
    ) -> None:
        """`scattered` has the codes of the 4-bit weights that read every rank's inputs."""
        self._scattered = {id(codes) for codes in scattered}
        self._ops = ops
        self._runtime = runtime
        self._ranks = ranks
        self._is_warming_up = True
        self._buffers: dict[tuple[str, int, DType], Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def prepare(self, shape: Shape, pool: KvPool) -> Batch:
        # A rank warms up alone, before it has a pool, as it may yet run out of memory.
        self._is_warming_up = pool.num_blocks == 0
        return self._ops.prepare(shape, pool)

    def add_norm(
        self,
        residual: Tensor,
        x: SplitKPartials | Branch | None,
        norm: Norm | None,
        reader: Linear | None = None,
    ) -> Input:
        return self._ops.add_norm(residual, self._whole(as_branch(x), "first"), norm, reader)

    def add_branches(self, first: Branch, second: Branch) -> Tensor:
        return self._ops.add_branches(self._whole(first, "first"), self._whole(second, "second"))

    def linear(self, x: Input, linear: Linear) -> Tensor:
        return self._ops.linear(x, self._with_all_inputs(x, linear))

    def linear_partials(self, x: Input, linear: Linear) -> SplitKPartials:
        return self._ops.linear_partials(x, self._with_all_inputs(x, linear))

    def sum_ranks(self, x: Tensor) -> None:
        if self._ranks == 2:
            self._exchange(self._runtime.all_reduce, x)
            return
        (tokens, width), ranks, runtime = x.shape, self._ranks, self._runtime
        dtype, most = cast(DType, numpy_type(x).name), self._ops.bounds.tokens
        if runtime.has_all_to_all and width % ranks == 0:
            if ranks * tokens * width > MOST_GATHERED:
                parts = self._buffer("parts", [ranks, tokens, width // ranks], ranks * most, dtype)
                share = self._buffer("share", [tokens, width // ranks], most, dtype)
                self._exchange(runtime.all_to_all, parts, x)
                self._ops.add_partials(share, parts)
                self._exchange(runtime.all_gather, x, share)
                return
            most = min(most, MOST_GATHERED // (ranks * width))
        parts = self._buffer("gathered", [ranks, tokens, width], ranks * most, dtype)
        self._exchange(runtime.all_gather, parts, x)
        self._ops.add_partials(x, parts)

    def _with_all_inputs(self, x: Input, linear: Linear) -> Linear:
        """Gather all ranks' x for a shard of whole groups that `desc_act` has scattered."""
        weight = linear.weight
        if not (isinstance(weight, FourBitWeight) and id(weight.codes) in self._scattered):
            return linear
        most, dtype = self._ranks * self._ops.bounds.tokens, cast(DType, numpy_type(x).name)
        gathered = self._buffer("inputs", [self._ranks, *x.shape], most, dtype)
        self._exchange(self._runtime.all_gather, gathered, x)
        return linear._replace(weight=replace(weight, gathered=gathered))

    def _whole(self, branch: Branch, name: str) -> Branch:
        if (x := branch.x) is None or branch.whole:
            return branch
        if len(x.shape) == 3:  # their sum in the model's type is a fraction of the bytes
            x = self._buffer(name, list(x.shape[1:]), self._ops.bounds.tokens, self._ops.dtype)
            self._ops.add_partials(x, branch.x)
        self.sum_ranks(x)
        return branch._replace(x=x)

    def _exchange(self, collective: Any, *tensors: Tensor) -> None:
        if not self._is_warming_up:
            collective(*tensors)

    def _buffer(self, name: str, shape: list[int], most_rows: int, dtype: DType) -> Tensor:
        """View the start of a buffer that never moves. The warm-up makes them all."""
        if (key := (name, shape[-1], dtype)) not in self._buffers:
            self._buffers[key] = self._runtime.zeros([most_rows * shape[-1]], dtype)
        return self._runtime.view(self._buffers[key], shape)
