"""Draft heads: one more decoder layer, which guesses the token after the next.

    the next token's embedding ─┐
    a hidden state ─────────────┴─▶ enter ─▶ mix ─▶ finish ─▶ logits, and a hidden state to carry

For the first draft that hidden state is made of the model's, and for later ones it is the head's
own. The layer's KV lies in the model's blocks, and its weights among the model's parameters.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from sluice.kernels.layers import Linear, Norm
from sluice.kernels.ops import Input, Ops
from sluice.kernels.runtime.base import Tensor
from sluice.services.worker.drafters.eagle_checkpoint import EAGLE, EagleCheckpoint
from sluice.services.worker.models.attention import Attention
from sluice.services.worker.models.decoder import DecoderLayer, DecoderModel
from sluice.services.worker.models.mixer import ForwardPass
from sluice.services.worker.models.mlp import Moe
from sluice.services.worker.models.scope import Scope
from sluice.shared.model.draft_heads import MtpConfig


class DraftHead(ABC):
    """What MTP and EAGLE-3 have in common."""

    layer: DecoderLayer
    norm: Norm
    embedding: Tensor
    width: int  # of its hidden state
    head: Linear | None = None  # if it does not use the model's
    columns: Tensor | None = None  # each token's column of the logits, unless that is its id

    @abstractmethod
    def from_model(self, ops: Ops, tokens: int) -> Tensor:
        """Make its hidden state out of those that the model's forward pass has kept."""

    @abstractmethod
    def enter(self, ops: Ops, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Input]:
        """Compute the layer's residual, and the input of its mixer."""

    @abstractmethod
    def to_carry(self, residual: Tensor, normed: Tensor) -> Tensor:
        """Choose which of its final states the next draft starts from."""

    def mix(self, step: ForwardPass, hidden: Tensor) -> list[Tensor]:
        """Write the KV and attend. Return the arguments of `finish`, for all tokens."""
        residual, x = self._inputs(step, hidden)
        return [residual, self.layer.mixer.forward(step, x)]

    def fill(self, step: ForwardPass, hidden: Tensor) -> None:
        """Only write the KV, which later drafts attend to."""
        (_, x), mixer = self._inputs(step, hidden), self.layer.mixer
        if isinstance(mixer, Attention):
            qkv = step.ops.linear_partials(x, mixer.reader)
            step.ops.mixer(mixer.spec).rope_kv(step.batch, qkv, mixer.layer)
        else:
            mixer.forward(step, x)

    def finish(self, ops: Ops, residual: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the input of the LM head, and the state to carry, for some of `mix`'s tokens."""
        normed = ops.add_norm(residual, self.layer.feed_forward(ops, residual, mixed), self.norm)
        return normed, self.to_carry(residual, normed)

    def _inputs(self, step: ForwardPass, hidden: Tensor) -> tuple[Tensor, Input]:
        step.ops.heads.take_next_ids(step.batch)
        return self.enter(step.ops, step.ops.embed(step.batch, self.embedding), hidden)


class MtpHead(DraftHead):
    """The head in a checkpoint of Qwen3.5, DeepSeek or GLM. It reads the model's final norm."""

    def __init__(self, model: DecoderModel, config: MtpConfig, ranks: int) -> None:
        scope, width = replace(model.scope, name=config.prefix), model.scope.config.hidden_size
        scope.params.names.draft = f"{config.prefix}."
        # Copies of the model's own, and further heads.
        unused = "embed_tokens.", "shared_head.head.", *(f"layers.{n}." for n in range(1, 10))
        scope.params.ignored_modules += [f"{config.prefix}.{name}" for name in unused]
        self.width, self.embedding = width, model.embedding
        self.embedding_norm = scope.norm(config.embedding_norm, width)
        self.hidden_norm = scope.norm(config.hidden_norm, width)
        self.projection = scope.wide_linear("", 2 * width, False, **{config.projection: width})
        experts = scope.config.experts  # this rank's slice of them
        layer = config.layer.share(ranks, experts.expert.intermediate_size if experts else 0)
        self.layer = DecoderLayer(replace(scope, name=config.layer_name), layer)
        self.norm = scope.norm(config.final_norm, width)
        if isinstance(mlp := self.layer.mlp, Moe):
            # Routed experts are kept by layer. Its own go where the model's last have been read.
            mlp.experts = replace(mlp.experts, layer=len(model.layers) - 1)
        model.keeps_final_state = True

    def from_model(self, ops: Ops, tokens: int) -> Tensor:
        return ops.heads.features(tokens, self.width)

    def enter(self, ops: Ops, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Input]:
        joined = ops.heads.join(embedded, self.embedding_norm, hidden, self.hidden_norm)
        residual = ops.heads.start_residual(ops.linear(joined, self.projection))
        return residual, ops.add_norm(
            residual, None, self.layer.input_norm, self.layer.mixer.reader
        )

    def to_carry(self, residual: Tensor, normed: Tensor) -> Tensor:
        return normed


class EagleScope(Scope):
    """Declares EAGLE-3's layer, which is never quantised, and whose attention has two inputs."""

    def linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        return self.wide_linear(module, inputs * (2 if "q_proj" in outputs else 1), bias, **outputs)


class EagleHead(DraftHead):
    """An EAGLE-3 head. It reads the inputs of some layers, and may have a small vocabulary."""

    def __init__(self, model: DecoderModel, checkpoint: EagleCheckpoint, ranks: int) -> None:
        config, served = checkpoint.config, model.scope
        own, vocab = config.model.share(ranks), served.config.vocab_size
        scope = EagleScope(own, served.params, served.layout, served.context, EAGLE, served.ropes)
        scope.params.names.draft = f"{EAGLE}."
        self.width = width = own.hidden_size
        read = served.config.hidden_size
        self.embedding = model.embedding
        if checkpoint.has_embedding or width != read:
            self.embedding = scope.tensor("embed_tokens.weight", vocab, width)
        self._features = len(config.taps) * read
        self.projection = scope.linear("", self._features, False, fc=width)
        self.layer = DecoderLayer(replace(scope, name=f"{EAGLE}.layers.0"), own.layers[0])
        self.hidden_norm = scope.norm("layers.0.hidden_norm", width)
        self.norm = scope.norm("norm", width)
        self._residual_norm = self.hidden_norm if config.norm_before_residual else None
        self._input_norm = (
            scope.norm("input_norm", self._features) if config.norm_before_fc else None
        )
        self._carries_norm = config.norm_output
        if not checkpoint.shares_head or width != read:
            self.head = Linear(scope.tensor("lm_head.weight", own.vocab_size, width))
            columns = np.full(vocab, -1, np.int32)
            columns[checkpoint.token_ids] = np.arange(own.vocab_size)
            self.columns = scope.params.runtime.tensor(columns, "int32")
        places = [*(layer.taps for layer in model.layers), model.final_taps]
        for index, tap in enumerate(config.taps):
            norm = scope.norm(f"fc_norm.{index}", read) if config.fc_norm else None
            places[tap].append((index * read, self._features, norm))

    def from_model(self, ops: Ops, tokens: int) -> Tensor:
        if self._input_norm:
            ops.heads.keep(
                ops.heads.features(tokens, self._features), 0, self._features, self._input_norm
            )
        return ops.linear(ops.heads.features(tokens, self._features), self.projection)

    def enter(self, ops: Ops, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Input]:
        joined = ops.heads.join(embedded, self.layer.input_norm, hidden, self.hidden_norm)
        return ops.heads.start_residual(hidden, self._residual_norm), joined

    def to_carry(self, residual: Tensor, normed: Tensor) -> Tensor:
        return normed if self._carries_norm else residual
