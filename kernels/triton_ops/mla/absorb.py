"""A linear layer for each head, which takes latent attention into the compressed space and back.

A head's keys are its rows of `up` times the compressed KV, so multiplying its query by those rows
gives a query for the compressed KV itself. Its values' rows are likewise applied after attention.
"""

import triton
import triton.language as tl

from sluice.kernels.layers import Columns, LatentHeads
from sluice.kernels.runtime.base import Tensor, numpy_type
from sluice.kernels.triton_ops.launch import Launcher, await_inputs
from sluice.kernels.triton_ops.mla.inputs import line_of, source


@triton.jit(do_not_specialize=["tokens"])
def _by_head(
    out, x, up, tokens, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FIRST: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """FIRST and the strides are within `up`."""
    head = tl.program_id(2)
    output = tl.program_id(0) * LINES + tl.arange(0, LINES)[None, :]
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    up += FIRST + head * HEAD_STRIDE + output * OUTPUT_STRIDE
    vectors = line_of(x, token) + head * (x.WIDTH // HEADS)
    await_inputs(OVERLAP)
    total = tl.zeros([TOKENS, LINES], tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        left = tl.load(vectors + column[None, :], (token < tokens) & (column[None, :] < INPUTS), 0)
        inside = (column[:, None] < INPUTS) & (output < OUTPUTS)
        right = tl.load(up + column[:, None] * INPUT_STRIDE, inside, 0)
        total = tl.dot(left, right, total, input_precision="ieee")
    target = line_of(out, token) + head * (out.WIDTH // HEADS) + output
    tl.store(target, total, (token < tokens) & (output < OUTPUTS))


def absorb(launch: Launcher, out: Tensor, queries: Columns, up: Tensor, heads: LatentHeads) -> None:
    """Fill the first `rank` columns of each head of `out` [tokens, heads * (rank + rope)]."""
    _launch(launch, out, queries, up, heads, heads.rank, heads.plain, 0, 1, heads.rank)


def expand(launch: Launcher, out: Tensor, mixed: Tensor, up: Tensor, heads: LatentHeads) -> None:
    """To [tokens, heads * value], from the first `rank` columns of each head of `mixed`."""
    x, first = Columns(mixed, 0, mixed.shape[1]), heads.plain * heads.rank
    _launch(launch, out, x, up, heads, heads.value, heads.rank, first, heads.rank, 1)


def _launch(
    launch: Launcher, out: Tensor, x: Columns, up: Tensor, heads: LatentHeads, *sizes: int
) -> None:
    tokens, width = out.shape
    height, lines = (16, 64) if tokens <= 64 else (128, 128)
    launch(
        _by_head, (triton.cdiv(sizes[0], lines), triton.cdiv(tokens, height), heads.queries),
        source(Columns(out, 0, width)), source(x), up, tokens, *sizes,
        (heads.plain + heads.value) * heads.rank, heads.queries,
        height, lines, 128 // numpy_type(up).itemsize,
        num_warps=4 if height == 16 else 8, num_stages=3,
    )  # fmt: skip
