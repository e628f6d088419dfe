"""Turns the workers' vectors into embeddings or probabilities, and writes them as JSON."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal

import ml_dtypes
import numpy as np
from msgspec import Struct

from sluice.services.gateway.api.pooling.bodies import EmbeddingBody, PoolingBody
from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.reply import PromptDetails, Reply, Usage
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.model.pooling import PoolingActivation, PoolingConfig

INLINE_NUMBERS = 2**14  # a reply with more is written in a thread
JSON_NUMBER, JSON_ITEM = 24, 96  # the most bytes of a float with its comma, and of what is around
LEAST_NORM = 1e-12  # as in PyTorch
PACKED_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Embedding(Struct):
    """One input's vector. As a string it is in base64."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | bytes


class Classification(Struct):
    """One input's probabilities, or its raw scores, and the label of the highest."""

    index: int
    label: str
    probs: list[float]
    num_classes: int


class PoolingEnvelope(Struct):
    """All of a reply but its `data`."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    weight_version: str
    usage: Usage


class EmbeddingList(PoolingEnvelope):
    """The reply of /v1/embeddings."""

    data: list[Embedding]


class ClassificationList(PoolingEnvelope):
    """The reply of /classify."""

    data: list[Classification]


class PoolingReply(Reply):
    """Writes an item for each input, one at a time."""

    def __init__(
        self, job: Job, model: ServedModel, prefix: str, pooling: PoolingConfig, body: PoolingBody
    ) -> None:
        super().__init__(job, model, prefix)
        is_on = next(on for on in (*body.switches, pooling.use_activation) if on is not None)
        self._activation = pooling.activation if is_on else "none"
        self._pooling = pooling
        self._width = job.vector_width  # of the reply's vectors
        self._number_bytes: float = JSON_NUMBER
        self._usage: Usage | None = None

    @property
    def json_bytes(self) -> int:
        """The most that the reply can take."""
        return int(self._job.choices * (JSON_ITEM + self._width * self._number_bytes))

    def whole(self, deltas: list[OutputDelta]) -> Iterator[bytes]:
        tokens, cached = sum(map(len, self._job.prompts)), sum(d.cached_tokens for d in deltas)
        self._usage = usage = Usage(tokens, 0, tokens, PromptDetails(cached))
        name, version = self._job.model_name(self._model.name), self.weight_version
        envelope = PoolingEnvelope(self.id, "list", int(time.time()), name, version, usage)
        yield self._encode(envelope)[:-1] + b',"data":['
        for delta in deltas:
            assert delta.ending
            vector = np.frombuffer(delta.ending.vector, "<f4")[: self._width]
            item = self._item(delta.index, activated(vector, self._activation))
            yield (b"," if delta.index else b"") + self._encode(item)
        yield b"]}"

    def usage(self) -> Usage | None:
        return self._usage

    def is_long(self, deltas: Iterable[OutputDelta]) -> bool:
        return self._job.choices * (JSON_ITEM + self._width) > INLINE_NUMBERS

    def _item(self, index: int, vector: np.ndarray) -> Struct:
        raise NotImplementedError


class EmbeddingReply(PoolingReply):
    """Cuts each vector to its dimensions, before it is normalised."""

    def __init__(
        self, job: Job, model: ServedModel, pooling: PoolingConfig, body: EmbeddingBody
    ) -> None:
        super().__init__(job, model, "embd", pooling, body)
        self._body = body
        self._width = body.dimensions or pooling.dimensions or self._width
        if body.encoding_format == "base64":
            self._number_bytes = np.dtype(PACKED_TYPES[body.embed_dtype]).itemsize * 4 / 3

    def _item(self, index: int, vector: np.ndarray) -> Embedding:
        if self._body.encoding_format == "float":
            return Embedding("embedding", index, vector.tolist())
        packed = vector.astype(PACKED_TYPES[self._body.embed_dtype])
        words = packed.view(f"u{packed.itemsize}")
        order = ">" if self._body.endianness == "big" else "<"
        return Embedding("embedding", index, words.astype(f"{order}u{packed.itemsize}").tobytes())


class ClassifyReply(PoolingReply):
    """Names each input's likeliest label."""

    def _item(self, index: int, vector: np.ndarray) -> Classification:
        label = self._pooling.labels[vector.argmax()]
        return Classification(index, label, vector.tolist(), len(vector))


def activated(vector: np.ndarray, activation: PoolingActivation) -> np.ndarray:
    """Apply an activation to one vector, in float64, and round the result to float32."""
    x = vector.astype(np.float64)
    if activation == "normalize":
        x /= max(np.sqrt(np.square(x).sum()), LEAST_NORM)
    elif activation == "softmax":
        x = np.exp(x - x.max())
        x /= x.sum()
    elif activation == "sigmoid":
        x = np.exp(-np.logaddexp(0, -x))
    return x.astype(np.float32)
