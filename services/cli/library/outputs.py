"""What a call to `LLM` returns, in vLLM's types, read from the JSON of a completion."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sluice.services.cli.library.params import SamplingParams, TokensPrompt
from sluice.services.gateway.text.vocabulary import Vocabulary
from sluice.shared.model.folder import find_folder, read_tokenizer


@dataclass
class Logprob:
    """A token's logprob. A sampled token that is outside the top ones has no rank."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a prompt's `n` outputs."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its outputs."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int | None = None


@dataclass
class EmbeddingOutput:
    """An input's vector."""

    embedding: list[float]


@dataclass
class ClassificationOutput:
    """An input's probability for each class, or its raw scores."""

    probs: list[float]


@dataclass
class PoolingRequestOutput:
    """What a pooling model gives for one input."""

    request_id: str
    outputs: EmbeddingOutput | ClassificationOutput
    num_cached_tokens: int
    finished: bool = True


def read_pooled(reply: dict[str, Any]) -> PoolingRequestOutput:
    [item], cached = reply["data"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    if "probs" in item:
        return PoolingRequestOutput(reply["id"], ClassificationOutput(item["probs"]), cached)
    return PoolingRequestOutput(reply["id"], EmbeddingOutput(item["embedding"]), cached)


class TokenTexts:
    """Each token's text, for logprobs. The tokenizer is read when the first is asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = str(Path(name).absolute()) if Path(name).is_dir() else name
        self._revision = revision

    def of(self, token: int) -> str:
        return self._vocabulary.label(token) if token < len(self._vocabulary.pieces) else ""

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        spec = read_tokenizer(find_folder(self._name, self._revision))
        last_added = max((added["id"] for added in spec["added_tokens"]), default=0)
        return Vocabulary(spec, max(len(spec["model"]["vocab"]), last_added + 1))


def read_completion(
    reply: dict[str, Any], prompt: TokensPrompt, params: SamplingParams, texts: TokenTexts
) -> RequestOutput:
    """Read a reply that was asked to give token ids, in its logprobs too."""
    scores = reply["choices"][0].get("prompt_logprobs")
    return RequestOutput(
        request_id=reply["id"],
        prompt=prompt.get("prompt"),
        prompt_token_ids=prompt["prompt_token_ids"],
        prompt_logprobs=scores
        and [top and {int(token): Logprob(**one) for token, one in top.items()} for top in scores],
        outputs=[_read_choice(choice, params, texts) for choice in reply["choices"]],
        num_cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def _read_choice(
    choice: dict[str, Any], params: SamplingParams, texts: TokenTexts
) -> CompletionOutput:
    total = positions = None
    if scores := choice["logprobs"]:
        total = sum(scores["token_logprobs"])
        ranked = 0 if params.logprob_token_ids else params.logprobs or 0
        positions = [
            _read_position(token, top, ranked, texts)
            for token, top in zip(choice["token_ids"], scores["top_logprobs"], strict=True)
        ]
    return CompletionOutput(
        index=choice["index"],
        text=choice["text"] if params.detokenize else "",
        token_ids=choice["token_ids"],
        cumulative_logprob=total,
        logprobs=positions,
        finish_reason=choice["finish_reason"],
        stop_reason=choice.get("stop_reason"),
    )


def _read_position(
    sampled: int, top: dict[str, float], ranked: int, texts: TokenTexts
) -> dict[int, Logprob]:
    """The sampled token comes first, as in vLLM. In `top`, the first `ranked` are the best."""
    found = {}
    for place, (label, logprob) in enumerate(top.items(), 1):
        token = int(label.removeprefix("token_id:"))
        found[token] = Logprob(logprob, place if place <= ranked else None, texts.of(token))
    return {sampled: found[sampled]} | found
