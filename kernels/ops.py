"""The ops that a model is written over. Triton has them for CUDA, and `cpu_ops/` for the CPU.

A step is `stage`, then the model's forward pass from `prepare` on, then `logits` and `sample`.
Only `stage` sees host data. The rest depends on sizes and on device memory alone, so a graph can
replay it.

An op's result is valid until the next call of the same op with the same width.
"""

from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from sluice.kernels.layers import (
    AttentionLayer,
    Columns,
    Experts,
    Indexer,
    LatentLayer,
    Linear,
    Norm,
)
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.kernels.state.rows import Rows, Step

SCORE_TOKENS = 128  # a prompt's logits are made for at most this many tokens at a time

Batch = Any  # an op set's own view of the step, which a model only passes on
Input = Any  # a tensor, or an op set's own form of one, which only a linear layer reads
Indices = Any  # an op set's own list, for each token, of the tokens that it attends to
SplitKPartials = Any  # a tensor, or partial sums of one, which only `add_norm` and `rope_kv` read


class Shape(NamedTuple):
    """What a forward pass is launched for."""

    tokens: int  # padding included
    kind: Literal["decode", "shared", "mixed"]  # shared: decode, with prefixes in common


class Ops(Protocol):
    rows: Rows

    def shapes(self) -> tuple[list[Shape], list[int]]:
        """The shapes and the run counts that `stage` pads to, largest first, for warming up."""

    def compiling(self) -> AbstractContextManager[None]:
        """Within this, ops need only compile their kernels, and their results mean nothing."""

    def stage(self, step: Step) -> tuple[Shape, int]:
        """Send the step and all queued row changes to the device. Return its shape and runs."""

    def prepare(self, shape: Shape, pool: KvPool) -> Batch:
        """Find each token's id, position and slot in the pool, from the row state."""

    def embed(self, batch: Batch, table: Tensor) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, x: SplitKPartials | None, norm: Norm, reader: Linear | None = None
    ) -> Input:
        """Add x into the residual, in place, and return the residual's RMS norm.

        That is a tensor, unless a reader is named, which may want it in FP8.
        """

    def linear(self, x: Input, linear: Linear) -> Tensor: ...

    def linear_partials(self, x: Input, linear: Linear) -> SplitKPartials:
        """`linear`, with its last additions left to the next op."""

    def gated_linear(self, x: Input, linear: Linear) -> Tensor:
        """silu(gate) * up, where the linear layer gives gate and up side by side."""

    def rope_kv(self, batch: Batch, qkv: SplitKPartials, layer: AttentionLayer) -> Tensor:
        """Rotate queries and keys, write keys and values to the pool, and return the queries."""

    def attention(self, batch: Batch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        """Causal attention over each row's blocks: [tokens, query heads * width]."""

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        """From each [tokens, width], a copy of the line of each run's last token."""

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """[runs, vocabulary]"""

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        """Advance each run's row, draw its next token if it is due, and fill the table `drawn`.

        The flags are the step's, and spare launches. An adjusted step must have sent its masks.
        """

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        """From the table `targets`, fill `scores` for a slice of the step's tokens.

        It is never captured, and it comes after `sample`, as it may use the logits' memory.
        """


class ExpertOps(Ops, Protocol):
    def experts(self, x: Tensor, experts: Experts, shared: Tensor | None = None) -> SplitKPartials:
        """Each token's weighted sum over the experts that it chooses, plus `shared`."""


class LatentOps(ExpertOps, Protocol):
    """The ops of a model with `LatentHeads`, which has no use for `rope_kv` and `attention`."""

    def project(self, x: Input, linear: Linear, widths: tuple[int, ...]) -> list[Columns]:
        """`linear`, cut up. The result is valid until the next call with the same widths."""

    def norm(self, x: Columns, norm: Norm) -> Tensor: ...

    def index(
        self, batch: Batch, queries: Columns, key: Columns, weights: Columns, indexer: Indexer
    ) -> Indices:
        """Norm, rotate and store the key. Choose for each token among those up to itself."""

    def window(self, batch: Batch, size: int) -> Indices:
        """Each token and those just before it, `size` in all."""

    def latent_attention(
        self,
        batch: Batch,
        queries: Columns,
        compressed: Columns,
        rope_key: Columns,
        indices: Indices | None,
        layer: LatentLayer,
    ) -> Tensor:
        """Write the pool, then attend to the indices, or with none to all: [tokens, heads * value].

        No input has been normed or rotated yet.
        """
