"""The weights and sizes that a model hands to the ops, for all layers but the mixers."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.runtime.base import DType, Tensor
from sluice.shared.model.weight_formats import BLOCK, WIDE, Fp8, WeightFormat


class Activation(NamedTuple):
    """A gated activation: gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + shift)."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0  # above 0, `gate` is first held below it, and `up` within it of 0
    shift: float = 0.0


SILU = Activation()
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def clamped_swiglu(alpha: float, limit: float) -> Activation:
    """Describe gpt-oss's activation."""
    return Activation(slope=alpha, limit=limit, shift=1.0)


class LoraTarget(NamedTuple):
    """The parts of a layer that adapters can change, side by side; see `state/adapters.py`."""

    first: int  # the number of its first part
    widths: tuple[int, ...]
    experts: int
    dtype: DType


class Linear(NamedTuple):
    """A linear layer's weight, with its bias and its FP8 scales if it has them."""

    weight: Tensor  # [outputs, inputs], or a `FourBitWeight` of that shape
    bias: Tensor | None = None
    scales: Tensor | None = None  # of a weight in FP8; `fp8.py` has their shapes
    activation: Activation = SILU  # of the ops that gate
    cap: float = 0.0  # of a head: above 0, its logits are cap * tanh(x / cap)
    lora: LoraTarget | None = None  # with --enable-lora

    @property
    def format(self) -> WeightFormat:
        if isinstance(self.weight, FourBitWeight):
            return self.weight.format
        return WIDE if self.scales is None else Fp8(blocks=self.scale_block > 0)

    @property
    def scale_block(self) -> int:
        """The side of the squares that share a scale: 0 if each row has one, or none has."""
        return 0 if self.scales is None or self.scales.shape[0] == self.weight.shape[0] else BLOCK


class Norm(NamedTuple):
    """An RMS norm. Squares that overflow give NaN, as zeros would pass for a result."""

    weight: Tensor  # a norm of attention's heads may have None
    eps: float
    offset: float = 0.0  # added to the weight
    gain: float = 1.0  # multiplies the result


class Branch(NamedTuple):
    """What a layer adds to the residual, which becomes (residual + norm(x)) * scale."""

    x: Tensor  # or its split-K partials. Ranks add theirs up before the norm...
    norm: Norm | None = None
    scale: Tensor | None = None  # [1]
    whole: bool = False  # ...unless each of them has all of x


def as_branch(x: Tensor | Branch | None) -> Branch:
    return x if isinstance(x, Branch) else Branch(x)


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
    router_bias: Tensor | None = None  # [experts]: added to the router's logits
    router_norm: Norm | None = None  # the router reads this norm of the residual, and not x
    output_scales: Tensor | None = None  # [experts]: multiply the routing weights
    shared_gate: Tensor | None = None  # [1, hidden], as `router`: `shared` is times its sigmoid
    router_lora: LoraTarget | None = None
    gate_lora: LoraTarget | None = None  # of `shared_gate`


class Columns(NamedTuple):
    """A range of the columns of a tensor [tokens, width]."""

    of: Tensor
    start: int
    width: int
