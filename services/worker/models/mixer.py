"""What a decoder layer needs of its mixer, the half that looks at other tokens."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from sluice.kernels.layers import Linear
from sluice.kernels.mixers.attention import AttentionLayer
from sluice.kernels.mixers.latent import Indices
from sluice.kernels.ops import Batch, Input, MixerSpec, Ops
from sluice.kernels.runtime.base import Tensor


class ImageInputs(Protocol):
    """What the images among a step's tokens change in its forward pass."""

    def place(self, ops: Ops, batch: Batch) -> None:
        """Replace ids and positions, before anything reads them."""

    def feed(self, residual: Tensor, layers_done: int) -> None:
        """Put the tower's results into the residual: before the first layer, and after each."""

    def attend(
        self, ops: Ops, batch: Batch, layer: AttentionLayer, queries: Tensor, out: Tensor
    ) -> None:
        """Overwrite the rows of a layer's causal attention that also see later tokens."""


@dataclass
class ForwardPass:
    """One pass through the layers, with what a mixer leaves for the later ones."""

    ops: Ops
    batch: Batch
    images: ImageInputs | None = None
    indices: Indices | None = None  # the tokens that latent attention attends to, if not all


class LayerMixer(Protocol):
    """A mixer's weights and cache. It is built from a layer's `Scope` and its `MixerConfig`."""

    @property
    def spec(self) -> MixerSpec[Any]:
        """What the op set builds its ops from."""

    @property
    def reader(self) -> Linear | None:
        """The linear layer that reads its input, if no other op does."""

    @property
    def output(self) -> Linear:
        """The projection of `forward`'s result, which the layer applies."""

    @property
    def kind(self) -> Hashable:
        """A key that is equal for mixers of one config that launch the same kernels."""

    def forward(self, step: ForwardPass, x: Input) -> Tensor:
        """Write the cache and mix the tokens, given the norm of the residual."""
