"""The decoder that all families share: embedding, layers, final norm and head.

A family only describes its layers, in shared/model/families/. They are built here.
"""

from collections.abc import Hashable
from copy import copy
from typing import Any, Self

from sluice.kernels.layers import Branch, Linear, Norm
from sluice.kernels.ops import Batch, MixerSpec, Ops
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.layer_embedding import EmbeddingGate, LayerEmbeddings
from sluice.services.worker.models.mixer import ForwardPass, ImageInputs
from sluice.services.worker.models.mlp import declare_mlp
from sluice.services.worker.models.scope import Scope
from sluice.services.worker.models.select import MIXERS
from sluice.services.worker.vision.select import TOWERS
from sluice.services.worker.weights.parameters import EMBEDDING, HEAD, SCORE_HEAD, Parameters
from sluice.services.worker.weights.renames import TensorNames
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.layers import LayerConfig
from sluice.shared.vision.config import VisionConfig

# Where a draft head wants a hidden state: a column of its features, their width, and any norm.
Tap = tuple[int, int, Norm | None]


class DecoderLayer:
    """A mixer and an MLP, with their norms. Each one's result is added by the next norm."""

    def __init__(self, scope: Scope, config: LayerConfig) -> None:
        hidden, self.config = scope.config.hidden_size, config
        self.input_norm = scope.norm("input_layernorm", hidden)
        self.mixer = MIXERS[type(config.mixer)](scope, config.mixer)
        self.mlp = declare_mlp(scope, config)
        self.mlp_norm = scope.norm("post_attention_layernorm", hidden)
        self.mixer_post_norm = self.mlp_post_norm = None
        if config.post_norms:  # the checkpoint's name then means what it says
            self.mixer_post_norm = self.mlp_norm
            self.mlp_norm = scope.norm("pre_feedforward_layernorm", hidden)
            self.mlp_post_norm = scope.norm("post_feedforward_layernorm", hidden)
        self.gate = EmbeddingGate(scope) if scope.config.layer_embedding else None
        self.scale = scope.tensor("layer_scalar", 1) if config.scaled else None
        self.taps: list[Tap] = []  # of its input

    @property
    def kind(self) -> Hashable:
        """A key that is equal for layers that launch the same kernels."""
        return (
            self.config,
            self.mixer.kind,
            self.mixer.output.format,
            self.mlp.kind,
            bool(self.taps),
        )

    def mix(self, step: ForwardPass, residual: Tensor, x: Branch | None) -> Tensor:
        """Add x, the previous layer's output, to the residual, and run the mixer on its norm."""
        x = step.ops.add_norm(residual, x, self.input_norm, self.mixer.reader)
        mixed = self.mixer.forward(step, x)  # only now has x surely been added
        for tap in self.taps:
            step.ops.heads.keep(residual, *tap)
        return mixed

    def feed_forward(
        self, ops: Ops, residual: Tensor, mixed: Tensor, embeddings: Tensor | None = None
    ) -> Branch:
        """Run the rest of the layer on the mixer's result. It treats each token by itself."""
        x = Branch(ops.linear_partials(mixed, self.mixer.output), self.mixer_post_norm)
        normed = ops.add_norm(residual, x, self.mlp_norm, self.mlp.reader)
        x = Branch(
            self.mlp.forward(ops, normed, residual), self.mlp_post_norm, whole=self.mlp.whole
        )
        if self.gate:
            x = self.gate.forward(ops, residual, x, embeddings)
        return x._replace(scale=self.scale)


class DecoderModel:
    """A decoder's weights and its forward pass."""

    def __init__(
        self,
        config: ModelConfig,
        params: Parameters,
        layout: CacheLayout,
        context: int,
        vision: VisionConfig | None = None,
    ) -> None:
        scope, table = (
            Scope(config, params, layout, context),
            (config.vocab_size, config.hidden_size),
        )
        params.names = TensorNames(config, vision.modules if vision else ())
        self.scope, self.ropes = scope, scope.ropes
        self.keeps_final_state = False  # of every token, for a draft head
        self.final_taps: list[Tap] = []  # of the last layer's output
        self.tower = TOWERS[type(vision)](vision, params, config.hidden_size) if vision else None
        self.embedding = params.declare({EMBEDDING: table})
        self.layer_embeddings = LayerEmbeddings(scope) if config.layer_embedding else None
        self.layers = [DecoderLayer(scope.layer(n), own) for n, own in enumerate(config.layers)]
        self.norm = scope.norm("norm", config.hidden_size)
        self._config, self._params, self._head_bias = config, params, None
        if config.pooling:
            self._declare_score_head(len(config.pooling.labels))
        elif config.tie_word_embeddings:
            params.declare_tied(HEAD, EMBEDDING)
        else:
            params.declare({HEAD: table})
        if config.head_bias and not config.pooling:
            self._head_bias = params.declare({"lm_head.bias": table[:1]})
        parts = None if config.pooling else params.lora
        self._head_lora = parts.declare({"lm_head": table[0]}, table[1]) if parts else None

    def _declare_score_head(self, labels: int) -> None:
        """Declare a classifier's head. The heads that a pooling model does not use are not read."""
        self._params.ignored_modules += ["lm_head."] if labels else ["lm_head.", "score."]
        shape = labels, self._config.hidden_size
        self._score = self._params.declare({SCORE_HEAD: shape}) if labels else None

    @property
    def head(self) -> Linear:
        """The LM head, looked up anew, as a tied model's checkpoint may have a head of its own."""
        if self._config.pooling:  # an embedding model's has no weight
            return Linear(self._score)
        weight, cap = self._params.named[HEAD].tensor, self._config.logit_cap
        return Linear(weight, self._head_bias, cap=cap, lora=self._head_lora)

    @property
    def mixers(self) -> list[MixerSpec[Any]]:
        """The specs of the layers' mixers, which the op set must be given."""
        return [layer.mixer.spec for layer in self.layers]

    def abridged(self) -> Self:
        """Make a model of few layers that launches the same kernels, for warming up."""
        model, kinds = copy(self), {layer.kind: layer for layer in self.layers}
        model.layers = [self.layers[0], *kinds.values(), self.layers[-1]]
        return model

    def forward(self, ops: Ops, batch: Batch, images: ImageInputs | None = None) -> list[Tensor]:
        """Run up to the last layer's mixer, and return the arguments of `finish` for all tokens.

        The cache is then written, so only tokens whose logits are wanted need `finish`.
        """
        step, x = ForwardPass(ops, batch, images), None
        if images:
            images.place(ops, batch)
        residual, embeddings = ops.embed(batch, self.embedding, self._config.embedding_scale), []
        if images:
            images.feed(residual, 0)
        if self.layer_embeddings:
            embeddings.append(self.layer_embeddings.forward(ops, batch, residual))
        for done, layer in enumerate(self.layers[:-1], 1):
            x = layer.feed_forward(ops, residual, layer.mix(step, residual, x), *embeddings)
            if images:
                images.feed(residual, done)
        results = [residual, self.layers[-1].mix(step, residual, x), *embeddings]
        if self.keeps_final_state or self.final_taps:
            final = self.finish(ops, *results)
            for tap in self.final_taps:
                ops.heads.keep(residual, *tap)
            if self.keeps_final_state:
                ops.heads.keep(final, 0, final.shape[1])
            return [final]
        # Where routed experts are kept, every token needs the last MLP.
        return [self.finish(ops, *results)] if ops.rows.bounds.routes else results

    def finish(self, ops: Ops, residual: Tensor, *rest: Tensor) -> Tensor:
        """Compute the head's input for some tokens of `forward`'s results, which it overwrites."""
        if not rest:
            return residual
        return ops.add_norm(residual, self.layers[-1].feed_forward(ops, residual, *rest), self.norm)
