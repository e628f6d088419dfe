"""The decoder that all models share: embedding, layers, final norm and head.

`attention.py` and `latent.py` each add one kind of attention to it.
"""

from copy import copy
from typing import Any, Self

from sluice.kernels.layers import Linear, Norm
from sluice.kernels.mixers.base import MixerSpec
from sluice.kernels.ops import Batch, Ops, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.mlp import declare_mlp
from sluice.services.worker.models.rope import rope_table
from sluice.services.worker.models.scope import Scope
from sluice.services.worker.weights.parameters import EMBEDDING, HEAD, Parameters
from sluice.shared.model.config import ModelConfig


class DecoderLayer:
    """A layer's norms, output projection and MLP. A subclass adds `self_attention`.

    `attended` is the width of that attention's result.
    """

    def __init__(self, scope: Scope, attended: int) -> None:
        config, hidden = scope.config, scope.config.hidden_size
        self.input_norm = scope.norm("input_layernorm", hidden)
        self.output = scope.linear("self_attn", attended, config.output_bias, o_proj=hidden)
        self.mlp_norm = scope.norm("post_attention_layernorm", hidden)
        self.mlp = declare_mlp(scope)

    @property
    def kind(self) -> tuple[bool, ...]:
        """A key that is equal for layers that launch the same kernels."""
        return self.output.scales is None, *self.mlp.kind

    def feed_forward(self, ops: Ops, residual: Tensor, attended: Tensor) -> SplitKPartials:
        """Apply the output projection, the norm and the MLP to attention's result."""
        x = ops.linear_partials(attended, self.output)
        return self.mlp.forward(ops, ops.add_norm(residual, x, self.mlp_norm, self.mlp.reader))


class DecoderModel:
    """A decoder's weights and its forward pass. A subclass names the class of its layers."""

    layer_class: type[Any]  # a `DecoderLayer` with `self_attention`

    def __init__(
        self, config: ModelConfig, params: Parameters, layout: CacheLayout, context: int
    ) -> None:
        table = (config.vocab_size, config.hidden_size)
        rope = params.runtime.tensor(rope_table(config, context), "float32")
        self.embedding = params.declare({EMBEDDING: table})
        self.layers = [
            self.layer_class(f"model.layers.{index}", config, params, layout, rope)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = Norm(params.declare({"model.norm.weight": table[1:]}), config.rms_norm_eps)
        if config.tie_word_embeddings:
            params.declare_tied(HEAD, EMBEDDING)
        else:
            params.declare({HEAD: table})
        self._params, self._head_bias = params, None
        if config.head_bias:
            self._head_bias = params.declare({"lm_head.bias": table[:1]})

    @property
    def head(self) -> Linear:
        """The LM head, looked up anew, as a tied model's checkpoint may have a head of its own."""
        return Linear(self._params.named[HEAD].tensor, self._head_bias)

    @property
    def mixers(self) -> list[MixerSpec[Any]]:
        """The specs of the layers' mixers, which the op set must be given."""
        return [layer.attention.heads for layer in self.layers]

    def abridged(self) -> Self:
        """Make a model of few layers that launches the same kernels, for warming up."""
        model, kinds = copy(self), {layer.kind: layer for layer in self.layers}
        model.layers = [self.layers[0], *kinds.values(), self.layers[-1]]
        return model

    def forward(self, ops: Ops, batch: Batch) -> list[Tensor]:
        """Run up to the last layer's attention, and return the residual and that attention's
        result.

        All KV is then written, so only tokens whose logits are wanted need `finish`.
        """
        residual, x = ops.embed(batch, self.embedding), None
        for layer in self.layers[:-1]:
            x = layer.feed_forward(ops, residual, layer.self_attention(ops, batch, residual, x))
        return self._results(ops, residual, self.layers[-1].self_attention(ops, batch, residual, x))

    def _results(self, ops: Ops, residual: Tensor, attended: Tensor) -> list[Tensor]:
        """Where routed experts are kept, every token needs the last MLP, and is finished here."""
        if ops.rows.bounds.routes:
            return [self.finish(ops, residual, attended)]
        return [residual, attended]

    def finish(self, ops: Ops, residual: Tensor, attended: Tensor | None = None) -> Tensor:
        """Compute the head's input for some tokens of `forward`'s results, which it overwrites."""
        if attended is None:
            return residual
        x = self.layers[-1].feed_forward(ops, residual, attended)
        return ops.add_norm(residual, x, self.norm)
