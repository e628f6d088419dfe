"""The weights and sizes that a model hands to the ops, for each kind of layer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import Region
from sluice.shared.model.quantization import BLOCK


class Linear(NamedTuple):
    """A linear layer's weight, with its bias and its FP8 scales if it has them."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # of a weight in FP8; `fp8.py` has their shapes

    @property
    def scale_block(self) -> int:
        """The side of the squares that share a scale: 0 if each row has one, or none has."""
        return 0 if self.scales is None or self.scales.shape[0] == self.weight.shape[0] else BLOCK


class Norm(NamedTuple):
    """An RMS norm. Squares that overflow give NaN, as zeros would pass for a result."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Heads:
    """The numbers of query and KV heads in grouped-query attention, and their width."""

    queries: int
    kv: int
    width: int

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True)
class AttentionLayer:
    """One layer of grouped-query attention: its regions of the KV pool, its rope and its norms."""

    keys: Region
    values: Region
    rope: Tensor  # [context, width] in fp32: for each position, the cosines and then the sines
    interleaved: bool = False
    query_norm: Norm | None = None  # over each head, before the rope; both or neither
    key_norm: Norm | None = None
    # For a pool in FP8: [2] in fp32, what keys and what values are divided by as they are stored.
    kv_scales: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts. Ties go to the lower number."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits, in fp32
    groups: int = 1  # a group's merit is the sum of its two best biased scores...
    chosen_groups: int = 1  # ...and experts come only from this many of the best groups
    normalize: bool = True  # divide the chosen scores by their sum...
    scale: float = 1.0  # ...and multiply them by this, to weigh the experts' outputs


@dataclass(frozen=True)
class Experts:
    """A mixture-of-experts layer: its router, and all experts' weights stacked."""

    routing: Routing
    router: Tensor  # [experts, hidden], in the model's type or in fp32
    gate_up: Linear  # [experts * 2 * inner, hidden]: an expert's gate, its up, the next expert's
    down: Linear  # [experts * hidden, inner]
    bias: Tensor | None = None  # [experts] in fp32: added to scores to choose, but not to weigh
    layer: int = 0  # its number in the model, under which its choices may be kept


class Columns(NamedTuple):
    """A range of the columns of a tensor [tokens, width]."""

    of: Tensor
    start: int
    width: int


@dataclass(frozen=True)
class LatentHeads:
    """The number of heads in latent attention (MLA), and the widths of their parts."""

    queries: int
    plain: int  # the width of a query before its rotated part
    rope: int  # the width of that part, and of the rope key
    value: int
    rank: int  # the width of the compressed KV


@dataclass(frozen=True)
class LatentLayer:
    """One layer of latent attention: its region of the KV pool, its up-projection and its rope."""

    latent: Region  # one head: the normed compressed KV, then the rotated rope key
    norm: Norm  # of the compressed KV
    up: Tensor  # [heads * (plain + value), rank], never in FP8: each head's keys, then its values
    rope: Tensor  # as in `AttentionLayer`
    interleaved: bool
    scale: float  # of scores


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
