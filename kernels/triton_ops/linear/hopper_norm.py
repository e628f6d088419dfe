"""The residual add and the norm of a lone token, within the Hopper matmul that reads it.

That spares a launch, and launches are most of a small model's step. Every program norms the token
for itself, into shared memory, with the bits that `step/norm.py` gives. The program that is the
last to have read the residual writes it back.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.layers import Norm
from sluice.kernels.ops import SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of
from sluice.kernels.triton_ops.rms import NormArguments, load_factors, norm_arguments, normed

BY_COLUMN = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class PendingArguments(NamedTuple):
    """A `PendingNorm` as the kernel takes it."""

    residual: Tensor
    x: SplitKPartials
    readers: Tensor
    norm: NormArguments | None
    WIDTH: gl.constexpr
    BLOCK: gl.constexpr
    SPLITS: gl.constexpr  # 0 if there is no x to add


@dataclass
class PendingNorm:
    """An `add_norm` of one token that has been left to its reader."""

    residual: Tensor
    x: SplitKPartials | None  # None once it has been added
    norm: Norm
    readers: Tensor  # a count of programs, which is 0 between launches

    @property
    def shape(self) -> tuple[int, int]:
        return tuple(self.residual.shape)

    def arguments(self) -> PendingArguments:
        width, norm = self.shape[1], norm_arguments(self.norm)
        x, splits = (self.residual, 0) if self.x is None else (self.x, splits_of(self.x))
        sizes = width, max(triton.next_power_of_2(width), 1024), splits
        return PendingArguments(self.residual, x, self.readers, norm, *map(gl.constexpr, sizes))


@gluon.jit
def make_room(pending, TYPE: gl.constexpr, COLUMNS: gl.constexpr):
    """Allocate the token's tiles, and load the norm's weight, which needs no wait."""
    shape: gl.constexpr = [pending.BLOCK // COLUMNS, 8, COLUMNS]
    column = gl.arange(0, pending.BLOCK, BY_COLUMN)
    factors = load_factors(pending.norm, column, column < pending.WIDTH)
    return gl.allocate_shared_memory(TYPE, shape, gl.NVMMASharedLayout(128, 16)), factors


@gluon.jit
def norm_into(tiles, factors, pending):
    """Fill the tiles with the token's norm. Return the new residual, and this program's ticket."""
    column = gl.arange(0, pending.BLOCK, BY_COLUMN)
    inside = column < pending.WIDTH
    total = gl.load(pending.residual + column, inside, 0)
    if pending.SPLITS:
        total += load_partials(pending.x + column, inside, pending.WIDTH, pending.SPLITS)
    values = normed(total, factors, pending.norm, pending.WIDTH).to(tiles.dtype)
    # A wide tile lies as a row of narrow ones, each of 8 tokens by 64 columns. The first token is
    # not swizzled, and the others may hold anything.
    narrow = tiles._reinterpret(tiles.dtype, [pending.BLOCK // 64, 8 * 64], PLAIN)
    narrow.slice(0, 64, dim=1).store(values.reshape([pending.BLOCK // 64, 64]))
    hopper.fence_async_shared()
    gl.thread_barrier()
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    ticket = thread
    if pending.SPLITS:  # `atomic_add` would await its answer here, and this one wraps to 0
        ticket = gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.eq.s32 p, $2, 0; mov.u32 $0, 0;"
            " @p atom.relaxed.gpu.global.inc.u32 $0, [$1], $3; }",
            "=&r,l,r,r", [pending.readers + thread, thread, gl.num_programs(0) - 1],
            gl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    return total, ticket


@gluon.jit
def write_back(kept, pending):
    total, ticket = kept
    if pending.SPLITS:
        column = gl.arange(0, pending.BLOCK, BY_COLUMN)
        is_last = gl.max(ticket) == gl.num_programs(0) - 1
        gl.store(pending.residual + column, total, (column < pending.WIDTH) & is_last)
