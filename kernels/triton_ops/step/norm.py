"""The residual add and the RMS norm in one pass. One program holds one token of [tokens, width].

The residual is in fp32. Gemma 4's per-layer embeddings, which are normed too, are also here.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Branch, Norm
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.linear.quantize import store_token, warps_for, with_scales
from sluice.kernels.triton_ops.linear.split_k import load_partials, splits_of
from sluice.kernels.triton_ops.rms import load_factors, norm_arguments, normed


@triton.jit
def _add_norm(
    out, scales, total, residual, x, branch_norm, branch_scale, norm,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    if norm is not None:
        factors = load_factors(norm, column, inside)
    if branch_norm is not None:
        branch_factors = load_factors(branch_norm, column, inside)
    await_inputs(OVERLAP)
    # Last token first: the L2 cache has the end of the matmul before, and the next starts at 0.
    token = tl.num_programs(0) - 1 - tl.program_id(0)
    offset = token.to(tl.int64) * WIDTH + column
    values = 0.0 if residual is None else tl.load(residual + offset, inside, 0)
    if x is not None:
        branch = load_partials(x + offset, inside, tl.num_programs(0) * WIDTH, SPLITS)
        if branch_norm is not None:
            branch = normed(branch, branch_factors, branch_norm, WIDTH)
        values += branch
        if branch_scale is not None:
            values *= tl.load(branch_scale).to(tl.float32)
        tl.store(total + offset, values, inside)
    if norm is not None:
        values = normed(values, factors, norm, WIDTH)
    if out is not None:
        store_token(out + offset, scales, token, values, inside)


def add_norm(
    launch: Launcher,
    out: Input | None,
    total: Tensor,
    residual: Tensor | None,
    branch: Branch,
    norm: Norm | None,
) -> None:
    """Add the branch to the residual, if there is one, into `total`. Its norm goes to `out`."""
    tokens, width = total.shape
    block, splits = triton.next_power_of_2(width), splits_of(branch.x)
    warps = warps_for(block * min(splits, 2))  # partials come of a small step, which waits on this
    launch(
        _add_norm, (tokens,), *with_scales(out), total, residual, branch.x,
        norm_arguments(branch.norm), branch.scale, norm_arguments(norm),
        width, block, splits, num_warps=warps,
        maxnreg=128 if splits > 2 else None,  # or the loads go out in turns
    )  # fmt: skip


@triton.jit
def _embed_layers(
    out, table, ids, projected, norm,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token, stride = tl.program_id(0).to(tl.int64), tl.num_programs(1) * WIDTH
    column = tl.arange(0, BLOCK)
    inside, own = column < WIDTH, tl.program_id(1) * WIDTH + column
    embedded = tl.load(table + tl.load(ids + token).to(tl.int64) * stride + own, inside, 0)
    x = tl.load(projected + token * stride + own, inside, 0).to(tl.float32)
    x = normed(x, load_factors(norm, column, inside), norm, WIDTH)
    tl.store(out + token * stride + own, x + embedded.to(tl.float32) * SCALE, inside)


def embed_layers(
    launch: Launcher,
    out: Tensor,
    table: Tensor,
    ids: Pointer,
    scale: float,
    projected: Tensor,
    norm: Norm,
) -> None:
    width = norm.weight.shape[0]
    launch(
        _embed_layers, (out.shape[0], out.shape[1] // width), out, table, ids, projected,
        norm_arguments(norm), scale, width, triton.next_power_of_2(width),
    )  # fmt: skip
