"""Per-layer embeddings, as in Gemma 4's small sizes: each layer takes in the token once more."""

from sluice.kernels.layers import GELU_TANH, Branch, Columns
from sluice.kernels.ops import Batch, Ops
from sluice.kernels.runtime.base import Tensor
from sluice.services.worker.models.scope import Scope


class LayerEmbeddings:
    """The embeddings of all layers, side by side: a lookup, plus a projection of the main one."""

    def __init__(self, scope: Scope) -> None:
        config, self.width = scope.config, scope.config.layer_embedding
        hidden, total = config.hidden_size, config.num_hidden_layers * self.width
        self.table = scope.tensor("embed_tokens_per_layer.weight", config.vocab_size, total)
        self.projection = scope.wide_linear("", hidden, False, per_layer_model_projection=total)
        # The projection is divided by sqrt(hidden) before its norm, which only moves the epsilon.
        norm = scope.norm("per_layer_projection_norm", self.width, config.rms_norm_eps * hidden)
        self.norm = norm._replace(gain=0.5**0.5)

    def forward(self, ops: Ops, batch: Batch, residual: Tensor) -> Tensor:
        projected = ops.linear(ops.add_norm(residual, None, None), self.projection)
        return ops.embed_layers(batch, self.table, (self.width / 2) ** 0.5, projected, self.norm)


class EmbeddingGate:
    """A layer's third branch: its own embedding, gated by the residual. Each rank has all of it."""

    def __init__(self, scope: Scope) -> None:
        hidden, self.width = scope.config.hidden_size, scope.config.layer_embedding
        self.start = scope.number * self.width
        gate = scope.wide_linear("", hidden, False, per_layer_input_gate=self.width)
        self.gate = gate._replace(activation=GELU_TANH)
        self.projection = scope.wide_linear("", self.width, False, per_layer_projection=hidden)
        self.norm = scope.norm("post_per_layer_input_norm", hidden)

    def forward(self, ops: Ops, residual: Tensor, x: Branch, embeddings: Tensor) -> Branch:
        """Add x, the MLP's result, to the residual, and return this branch."""
        own = Columns(embeddings, self.start, self.width)
        gated = ops.gated_by(ops.add_norm(residual, x, None), self.gate, own)
        return Branch(ops.linear_partials(gated, self.projection), self.norm, whole=True)
