"""The gated delta net: its sizes, its layer and its op.

Queries, keys and values pass a short causal convolution and a SiLU, and queries and keys are scaled
to length 1. Each value head then has a state S [value, key], which a token changes and reads:

    S <- exp(g) S;    S <- S + beta (v - S k) k';    o = S q / sqrt(key width)

No form takes these steps one by one. A chunk is the GRID positions between two grid lines
(`row_states.py`), and is always computed whole, from the state at its line and the inputs since,
with zeros for the tokens still to come. With a row for each token, and G the running sum of g:

    A = beta exp(G[t] - G[j]) k[t].k[j]  for j < t      W = inverse(I + A) beta
    P = exp(G[t] - G[j]) q[t].k[j]       for j <= t     R = V - exp(G) K S'
    O = exp(G) Q S' + P W R                             S <- exp(G[-1]) S + (exp(G[-1] - G) W R)' K

Every matrix there is lower triangular, so later tokens add only zeros to a token's sums. That is
why prefill in any cuts, decode and drafts give the same bits. S is written once a chunk.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from sluice.kernels.layers import Columns, Norm
from sluice.kernels.ops import Batch, MixerSpec
from sluice.kernels.runtime.base import DType, Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.kernels.state.row_states import State
from sluice.kernels.state.rows import GRID

TAPS = 4  # of the convolution
LENGTH_EPS = 1e-6  # added to the squared length of a query or a key


class DeltaStates(NamedTuple):
    """What a row holds for one layer. An input is a token's channels, and then its b and a."""

    state: State  # [value heads, value width, key width] at the line, as the op set lays it out
    tail: State  # the inputs just before the line, for the convolution: only channels
    recent: State  # those since the line, by position % GRID
    mixed: State  # their channels after the convolution and the SiLU


@dataclass(frozen=True)
class DeltaHeads(MixerSpec["DeltaOps"]):
    """The numbers of key and value heads in a gated delta net, and their widths."""

    forms: ClassVar = {
        "paddle": "reference.delta:HostDelta",
        "triton": "triton_ops.delta.mixer:TritonDelta",
    }

    keys: int
    values: int
    key_width: int
    value_width: int

    @property
    def group(self) -> int:
        return self.values // self.keys

    @property
    def channels(self) -> int:
        """The width of all queries, keys and values."""
        return 2 * self.keys * self.key_width + self.values * self.value_width

    @property
    def input_width(self) -> int:
        """The width of a kept input, padded so that each is aligned."""
        return -(-(self.channels + 2 * self.values) // 16) * 16

    def declare_states(self, layout: CacheLayout, name: str, dtype: DType) -> DeltaStates:
        """Declare a layer's states, in a model of this type."""
        shape = self.values, self.value_width, self.key_width
        return DeltaStates(
            layout.declare_state(f"{name}.state", shape, "float32", True),
            layout.declare_state(f"{name}.tail", (TAPS - 1, self.input_width), dtype, True),
            layout.declare_state(f"{name}.recent", (GRID, self.input_width), dtype, False),
            layout.declare_state(f"{name}.mixed", (GRID, self.channels), dtype, False),
        )


@dataclass(frozen=True)
class DeltaLayer:
    """One gated delta net, between its projections: beta = sigmoid(b), g = -rate softplus(a)."""

    heads: DeltaHeads
    states: DeltaStates
    convolution: Tensor  # [channels, 1, TAPS]: all queries, then keys, then values
    log_rates: Tensor  # [value heads] in fp32, as is the next
    decay_bias: Tensor  # added to a
    norm: Norm  # of each head's output


class DeltaOps(Protocol):
    """The op of a gated delta net."""

    def delta_net(self, batch: Batch, wide: Columns, narrow: Columns, layer: DeltaLayer) -> Tensor:
        """Advance the rows' states, and compute norm(o) * silu(gate): [tokens, values * width].

        `wide` has all queries, then keys, values and gates. `narrow` has each head's b, then its a.
        """
