"""Grouped-query attention: its sizes, its layer and its ops."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from sluice.kernels.layers import Norm
from sluice.kernels.ops import Batch, MixerSpec, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import Region

Queries = Any  # a tensor [tokens, query heads * width]; in a gated layer, a pair of it and qkv


@dataclass(frozen=True)
class Heads(MixerSpec["AttentionOps"]):
    """The numbers of query and KV heads, their width and their window."""

    forms: ClassVar = {
        "paddle": "reference.attention:PaddleAttention",
        "kernels": "cpu_ops.attention_mixer:CpuAttention",
        "triton": "triton_ops.attention.mixer:TritonAttention",
    }

    queries: int
    kv: int
    width: int
    window: int = 0  # a token sees so many, itself included. With 0 it sees all before it.

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True)
class AttentionLayer:
    """One layer of grouped-query attention: its regions of the KV pool, and its arithmetic.

    A head is normed, then rotated, and then a query is scaled by its position.
    """

    heads: Heads
    keys: Region
    values: Region
    # [context, rotated] in fp32: for each position, the cosines and then the sines. It rotates the
    # first columns of a head.
    rope: Tensor | None
    interleaved: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    # For a pool in FP8: [2] in fp32, what keys and what values are divided by as they are stored.
    kv_scales: Tensor | None = None
    scale: float | None = None  # of scores, if it is not width ** -0.5
    query_scales: Tensor | None = None  # [context] in fp32
    sinks: Tensor | None = None  # [query heads]: a further score, unscaled, whose value is 0
    # What qkv holds. With "qk" the values are the keys as projected. With "q" the regions are an
    # earlier layer's, and nothing is stored.
    projects: Literal["qkv", "qk", "q"] = "qkv"
    gated: bool = False  # in qkv a gate follows each query, and its sigmoid scales the result

    @property
    def score_scale(self) -> float:
        return self.heads.width**-0.5 if self.scale is None else self.scale

    @property
    def query_stride(self) -> int:
        """The columns of qkv from one query to the next."""
        return self.heads.width * (1 + self.gated)

    @property
    def key_column(self) -> int:
        """The column of qkv where the keys begin."""
        return self.heads.queries * self.query_stride

    @property
    def value_column(self) -> int:
        return self.key_column + (self.projects == "qkv") * self.heads.kv * self.heads.width


class AttentionOps(Protocol):
    """The ops of grouped-query attention."""

    def mean_squares(self, qkv: SplitKPartials, layer: AttentionLayer, share: float = 1) -> Tensor:
        """Compute `share` of the mean squares of all queries and of all keys: [tokens, 2] in fp32.

        With a share of 1 / ranks, their sum over the ranks is the whole model's.
        """

    def rope_kv(
        self,
        batch: Batch,
        qkv: SplitKPartials,
        layer: AttentionLayer,
        squares: Tensor | None = None,
    ) -> Queries:
        """Norm and rotate the heads, write keys and values to the pool, and return the queries.

        Given `mean_squares`, the norms of queries and of keys span all heads, as do their weights.
        """

    def attention(self, batch: Batch, queries: Queries, layer: AttentionLayer) -> Tensor:
        """Compute causal attention over each row's blocks: [tokens, query heads * width].

        Nothing is read that lies behind the window of a run's first token.
        """
