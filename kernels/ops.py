"""The ops that a model is written over, as protocols. `op_sets.py` lists what implements them.

A step is `stage`, then the model's forward pass from `prepare` on, then `logits` and `sample`.
Only `stage` sees host data. The rest depends on sizes and on device memory alone, so a graph can
replay it.

An op's result is valid until the next call of the same op with the same width.
"""

from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from sluice.kernels.drafts import HeadOps, LookupOps
from sluice.kernels.layers import Branch, Columns, Experts, Linear, Norm
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.adapters import AdapterState
from sluice.kernels.state.kv_pool import KvPool, Region
from sluice.kernels.state.rows import Rows, Step

SCORE_TOKENS = 128  # a prompt's logits are made for at most this many tokens at a time

Batch = Any  # an op set's own view of the step, which a model only passes on
Input = Any  # a tensor, or an op set's own form of one, which only a linear layer reads
TokenInput = Literal["ids", "rope_positions"]
SplitKPartials = Any  # a tensor, or its split-K partials, for `add_norm` and `rope_kv` to add up
MixerOps = TypeVar("MixerOps")


class MixerSpec(Generic[MixerOps]):
    """The sizes that decide a mixer's kernels and tables. A subclass is a frozen dataclass."""

    # The class of its ops in each op set, within `sluice.kernels`. Without one for "kernels", the
    # CPU runs the one for "paddle", which must then need only NumPy.
    forms: ClassVar[dict[str, str]]


class Shape(NamedTuple):
    """The size and kind of a forward pass, which decide its launches and its CUDA graph."""

    tokens: int  # padding included
    kind: Literal["decode", "cascade", "mixed"]  # cascade: decode, with common prefixes


class ExtraOps(Protocol):
    """The ops for what few requests ask for. They are never captured.

    Their arrays are int32 in pinned host memory, and must last until the step has ended. A run that
    drew no token is skipped.
    """

    def compile(self, pool: KvPool) -> None:
        """Compile the kernels. Call it only within `Ops.compiling`."""

    def list_drawn_tops(self, counts: np.ndarray, out: np.ndarray) -> None:
        """After `sample`, list counts[run] top logprobs in out [runs, 2 * MAX_TOP_LOGPROBS].

        The first half of an entry has the tokens, and the second their logprobs' bits.
        """

    def list_scored_tops(self, counts: np.ndarray, out: np.ndarray, first: int, end: int) -> None:
        """Do the same after `score`, for its slice. The arrays cover all of the step's tokens."""

    def list_masks(self, places: np.ndarray, out: np.ndarray) -> None:
        """After `sample`, list the ids that each run drew from, as a `Mask` in `out`.

        `places` is [runs, 2]: where it starts, and the room for its ids, or 0 for none.
        """

    def store_routes(self, pool: KvPool, step: Step) -> None:
        """After the forward pass and before `sample`, write its routed experts to the pool."""

    def read_routes(self, pool: KvPool, slots: np.ndarray, out: np.ndarray) -> None:
        """Then copy those of some slots to out [slots, words]. ~n is the step's n-th token's."""

    def read_region(
        self, pool: KvPool, region: Region, row: int, first: int, skipped: int, out: Tensor
    ) -> None:
        """Copy a row's keys or values from position `first` on, unscaled, but for the first few.

        `out` is a tensor [positions, heads, width] in fp32.
        """

    def copy_state(self, pool: KvPool, pieces: np.ndarray, copies: np.ndarray, save: bool) -> None:
        """Before a step, save rows' recurrent state to blocks, or restore it from them.

        A line of `copies` is a row and its snapshot's blocks. The null block restores zeros.
        """


class Ops(Protocol):
    """The ops of a decoder, and the row state that they read. `mixers/` has the mixers' ops."""

    rows: Rows
    extras: ExtraOps
    adapters: AdapterState  # each linear op adds their deltas, for a layer that has a `lora`
    lookups: LookupOps
    heads: HeadOps

    def shapes(self) -> tuple[list[Shape], list[int]]:
        """List the shapes and run counts that `stage` pads to, largest first, for warming up."""

    def compiling(self) -> AbstractContextManager[None]:
        """Open a context in which ops need only compile their kernels, so results mean nothing."""

    def stage(self, step: Step) -> tuple[Shape, int]:
        """Send the step and all queued row changes to the device. Return its shape and runs."""

    def prepare(self, shape: Shape, pool: KvPool) -> Batch:
        """Find each token's id, position and slot in the pool, from the row state.

        Grouped-query attention's rope takes the position plus its row's entry in `rope_shifts`.
        """

    def replace_inputs(self, batch: Batch, name: TokenInput, first: int, new: np.ndarray) -> None:
        """Overwrite what `prepare` found for some tokens, as int32. It is never captured."""

    def embed(self, batch: Batch, table: Tensor, scale: float = 1.0) -> Tensor:
        """Start the residual, which is in fp32, from the tokens' embeddings times `scale`."""

    def embed_layers(
        self, batch: Batch, table: Tensor, scale: float, projected: Tensor, norm: Norm
    ) -> Tensor:
        """Compute per-layer embeddings [tokens, layers * width].

        They are the tokens' rows of `table` times `scale`, plus the norm of each layer's columns of
        `projected`.
        """

    def add_norm(
        self,
        residual: Tensor,
        x: SplitKPartials | Branch | None,
        norm: Norm | None,
        reader: Linear | None = None,
    ) -> Input:
        """Add x into the residual, in place, and return its RMS norm, or with no norm its values.

        That is a tensor in the model's type, unless a reader is named. It is then in the form that
        suits that layer, which must be the first to read it.
        """

    def add_branches(self, first: Branch, second: Branch) -> Tensor:
        """Add two branches in fp32, each under its own norm. Every rank has the whole result."""

    def add_partials(self, out: Tensor, partials: Tensor) -> None:
        """Add partials [parts, tokens, width] in order, in fp32, into out [tokens, width]."""

    def sum_ranks(self, x: Tensor) -> None:
        """Add x [tokens, width] up over the ranks, in place. A lone rank does nothing."""

    def linear(self, x: Input, linear: Linear) -> Tensor: ...

    def linear_partials(self, x: Input, linear: Linear) -> SplitKPartials:
        """Compute `linear`, perhaps as split-K partials, which the next op adds up."""

    def gated_linear(self, x: Input, linear: Linear) -> Tensor:
        """Compute the layer's activation of gate and up, which it gives side by side."""

    def gated_by(self, x: Input, linear: Linear, up: Columns) -> Tensor:
        """Compute the same, where the layer gives the gate alone."""

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> SplitKPartials:
        """Compute each token's weighted sum over its chosen experts, plus `shared`.

        `residual` is for a router with a norm of its own.
        """

    def mixer(self, spec: MixerSpec[MixerOps]) -> MixerOps:
        """Find the ops of a mixer, whose spec must be among those that the op set was given."""

    def last_tokens(self, tensors: list[Tensor], runs: int) -> list[Tensor]:
        """Copy each run's last token out of each tensor [tokens, width]."""

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """Compute the logits [runs, vocabulary], in fp32."""

    def sample(self, logits: Tensor, adjusted: bool = False, filtered: bool = True) -> None:
        """Advance each run's row, draw its next token if it is due, and fill the table `drawn`.

        The flags are the step's, and spare launches. An adjusted step must have sent its masks.
        """

    def score(self, hidden: Tensor, first: int, head: Linear) -> None:
        """Compute prompt logprobs for a slice of the step's tokens, from `targets` into `scores`.

        It is never captured, and it comes after `sample`, as it may use the logits' memory.
        """
