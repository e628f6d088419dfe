"""A linear layer for each head, which takes latent attention into the compressed space and back.

A head's keys are its rows of `up` times the compressed KV, so multiplying its query by those rows
gives a query for the compressed KV itself. Its values' rows are likewise applied after attention.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Columns
from sluice.kernels.mixers.latent import LatentHeads
from sluice.kernels.runtime.base import Tensor, numpy_type
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.mla.inputs import input_slice, token_start


@triton.jit(do_not_specialize=["tokens"])
def _by_head(
    out, x, up, tokens, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FIRST: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply each head of x by that head's part of `up`, found by FIRST and the strides."""
    head = tl.program_id(2)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    up += FIRST + head * HEAD_STRIDE + output * OUTPUT_STRIDE
    vectors = token_start(x, token) + head * (x.WIDTH // HEADS)
    await_inputs(OVERLAP)
    acc = tl.zeros([TOKENS, ROWS], tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        left = tl.load(vectors + column[None, :], (token < tokens) & (column[None, :] < INPUTS), 0)
        inside = (column[:, None] < INPUTS) & (output < OUTPUTS)
        right = tl.load(up + column[:, None] * INPUT_STRIDE, inside, 0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    target = token_start(out, token) + head * (out.WIDTH // HEADS) + output
    tl.store(target, acc, (token < tokens) & (output < OUTPUTS))


def absorb(launch: Launcher, out: Tensor, queries: Columns, up: Tensor, heads: LatentHeads) -> None:
    """Project queries into the compressed space: the first `rank` columns of each head of `out`."""
    _launch(launch, out, queries, up, heads, heads.rank, heads.plain, 0, 1, heads.rank)


def expand(launch: Launcher, out: Tensor, mixed: Tensor, up: Tensor, heads: LatentHeads) -> None:
    """Project the first `rank` columns of each head of `mixed` to [tokens, heads * value]."""
    x, first = Columns(mixed, 0, mixed.shape[1]), heads.plain * heads.rank
    _launch(launch, out, x, up, heads, heads.value, heads.rank, first, heads.rank, 1)


def _launch(
    launch: Launcher, out: Tensor, x: Columns, up: Tensor, heads: LatentHeads, *sizes: int
) -> None:
    tokens, width = out.shape
    height, rows = (16, 64) if tokens <= 64 else (128, 128)
    launch(
        _by_head, (triton.cdiv(sizes[0], rows), triton.cdiv(tokens, height), heads.queries),
        input_slice(Columns(out, 0, width)), input_slice(x), up, tokens, *sizes,
        (heads.plain + heads.value) * heads.rank, heads.queries,
        height, rows, 128 // numpy_type(up).itemsize,
        num_warps=4 if height == 16 else 8, num_stages=3,
    )  # fmt: skip
