"""Latent attention (MLA) and its sparse form: sizes, layers and ops."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from sluice.kernels.layers import Columns, Linear, LoraTarget, Norm
from sluice.kernels.ops import Batch, Input, MixerSpec
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.adapters import HeadFactor
from sluice.kernels.state.kv_pool import Region

Indices = Any  # an op set's own list, for each token, of the tokens that it attends to


@dataclass(frozen=True)
class LatentHeads(MixerSpec["LatentOps"]):
    """The number of heads in latent attention (MLA), and the widths of their parts."""

    forms: ClassVar = {
        "paddle": "reference.mla:PaddleLatent",
        "kernels": "cpu_ops.mla_mixer:CpuLatent",
        "triton": "triton_ops.mla.mixer:TritonLatent",
    }

    queries: int
    plain: int  # the width of a query before its rotated part
    rope: int  # the width of that part, and of the rope key
    value: int
    rank: int  # the width of the compressed KV

    @property
    def width(self) -> int:
        """The width of a token's cached vector."""
        return self.rank + self.rope

    def lora_factors(self, of_values: bool) -> tuple[HeadFactor, HeadFactor]:
        """An adapter of the up-projection is absorbed as that is: a query goes through its head's
        part of B and then A, and attention's result through A and then B."""
        each = self.plain + self.value
        a = HeadFactor(False, self.rank, 0, 0, self.rank)
        if of_values:
            return a, HeadFactor(True, self.queries * each, self.plain, each, self.value)
        return HeadFactor(True, self.queries * each, 0, each, self.plain), a


@dataclass(frozen=True)
class LatentLayer:
    """One layer of latent attention: its region of the KV pool, its up-projection and its rope."""

    heads: LatentHeads
    latent: Region  # one head: the normed compressed KV, then the rotated rope key
    norm: Norm  # of the compressed KV
    up: Tensor  # [heads * (plain + value), rank], never in FP8: each head's keys, then its values
    rope: Tensor  # as in `AttentionLayer`
    interleaved: bool
    scale: float  # of scores
    lora: LoraTarget | None = None  # of `up`


@dataclass(frozen=True)
class Indexer:
    """The indexer of DeepSeek's sparse attention, which picks the tokens that a token attends to.

    A token's score for an earlier one is the sum over heads of weight * relu(query . key). Only the
    order of scores matters, so they have no scale. Ties go to the earlier token.
    """

    keys: Region  # one head
    key_norm: Norm  # a layer norm: it takes the mean away...
    key_bias: Tensor  # ...and adds this
    rope: Tensor  # as in `AttentionLayer`. It rotates the first columns of a head, not all.
    interleaved: bool
    chosen: int


class LatentOps(Protocol):
    """The ops of latent attention."""

    def project(self, x: Input, linear: Linear, widths: tuple[int, ...]) -> list[Columns]:
        """Compute `linear`, and cut its output into column ranges of these widths.

        The result is valid until the next call with the same widths.
        """

    def norm(self, x: Columns, norm: Norm) -> Tensor: ...

    def index(
        self, batch: Batch, queries: Columns, key: Columns, weights: Columns, indexer: Indexer
    ) -> Indices:
        """Choose the earlier tokens that each token attends to, with the indexer.

        It first norms, rotates and stores the token's own index key.
        """

    def window(self, batch: Batch, size: int) -> Indices:
        """List each token's sliding window: itself and those just before it, `size` in all."""

    def latent_attention(
        self,
        batch: Batch,
        queries: Columns,
        compressed: Columns,
        rope_key: Columns,
        indices: Indices | None,
        layer: LatentLayer,
    ) -> Tensor:
        """Write the KV pool, and compute latent attention: [tokens, heads * value].

        A token attends to its indices, or with none to its whole context. No input has been normed
        or rotated yet.
        """
