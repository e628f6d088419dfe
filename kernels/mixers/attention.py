"""Grouped-query attention: its sizes, its layer and its ops."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from sluice.kernels.layers import Norm
from sluice.kernels.mixers.base import MixerSpec
from sluice.kernels.ops import Batch, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import Region


@dataclass(frozen=True)
class Heads(MixerSpec["AttentionOps"]):
    """The numbers of query and KV heads in grouped-query attention, and their width."""

    forms: ClassVar = {
        "paddle": "reference.attention:PaddleAttention",
        "kernels": "cpu_ops.attention_mixer:CpuAttention",
        "triton": "triton_ops.attention.mixer:TritonAttention",
    }

    queries: int
    kv: int
    width: int

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True)
class AttentionLayer:
    """One layer of grouped-query attention: its regions of the KV pool, its rope and its norms."""

    heads: Heads
    keys: Region
    values: Region
    rope: Tensor  # [context, width] in fp32: for each position, the cosines and then the sines
    interleaved: bool = False
    query_norm: Norm | None = None  # over each head, before the rope; both or neither
    key_norm: Norm | None = None
    # For a pool in FP8: [2] in fp32, what keys and what values are divided by as they are stored.
    kv_scales: Tensor | None = None


class AttentionOps(Protocol):
    """The ops of grouped-query attention."""

    def rope_kv(self, batch: Batch, qkv: SplitKPartials, layer: AttentionLayer) -> Tensor:
        """Rotate queries and keys, write keys and values to the pool, and return the queries."""

    def attention(self, batch: Batch, queries: Tensor, layer: AttentionLayer) -> Tensor:
        """Compute causal attention over each row's blocks: [tokens, query heads * width]."""
