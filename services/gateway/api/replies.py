"""The base of the replies that have choices and usage: OpenAI's two, and vLLM's generate."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from sluice.services.gateway.api.logprobs import LogprobWriter
from sluice.services.gateway.api.replay import experts_as_npy
from sluice.services.gateway.generation.deltas import OutputDelta, RoutedExperts, VersionSpan
from sluice.services.gateway.generation.reply import PromptDetails, Reply, Usage, event
from sluice.services.gateway.http.lazy_json import LazyJson, array_parts, encode, parts_of
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import StreamOptions
from sluice.services.gateway.text.served_model import ServedModel


class Choice(Struct, kw_only=True):
    """The fields that a choice has on every route."""

    index: int
    finish_reason: str | None = None
    stop_reason: int | str | UnsetType | None = UNSET
    weight_versions: list[VersionSpan] | UnsetType = UNSET
    token_ids: list[int] | UnsetType | None = UNSET
    routed_experts: str | dict[str, Any] | UnsetType | None = UNSET


class ChoicesReply(Reply):
    """A reply in OpenAI's style: choices and usage in an envelope. A subclass shapes both."""

    _is_text_only = False  # whether a choice's chunks differ only in text, but for the two ends

    def __init__(
        self, job: Job, model: ServedModel, id_prefix: str, stream_options: StreamOptions
    ) -> None:
        super().__init__(job, model, id_prefix)
        self._created = int(time.time())
        forced = model.settings.enable_force_include_usage
        self._stream_options = StreamOptions(True, True) if forced else stream_options
        self._started: set[int] = set()
        self._opened = False
        self._prompt_tokens = sum(map(len, job.prompts))
        self._cached_tokens = self._output_tokens = 0
        self._frames: dict[int, tuple[str, list[bytes]]] = {}  # by choice, with its weight version

    def whole(self, deltas: list[OutputDelta]) -> Iterator[bytes]:
        each = (parts_of(self._counted_choice(delta.unpacked())) for delta in deltas)
        choices: Any = LazyJson(array_parts(each))
        usage: Any = LazyJson(self._usage_parts())  # it follows the choices, which count it
        return parts_of(self._envelope(choices, usage, deltas[0]))

    def _usage_parts(self) -> Iterator[bytes]:
        yield encode(self._usage())

    def last_event(self) -> bytes:
        if not self._stream_options.include_usage:
            return b""
        return event(encode(self._envelope([], self._usage(), None)))

    def usage(self) -> Usage | None:
        return self._usage() if self._started else None

    def _chunk(self, delta: OutputDelta) -> bytes:
        if self._is_text_only and delta.index in self._started and not delta.ending:
            version, frame = self._frames.get(delta.index) or self._new_frame(delta.index)
            if version != self.weight_version:
                version, frame = self._new_frame(delta.index)
            self._output_tokens += len(delta.tokens)
            return encode("".join(delta.texts)).join(frame)
        return self._chunk_with(self._counted_choice(delta), delta)

    def _new_frame(self, index: int) -> tuple[str, list[bytes]]:
        """Keep what stands before and after the text in a choice's chunks."""
        gap = OutputDelta(index, [uuid.uuid4().hex])
        frame = self._chunk_with(self._choice(gap, False), gap).split(encode(gap.texts[0]))
        self._frames[index] = self.weight_version, frame
        return self._frames[index]

    def _chunk_with(self, choice: Choice, delta: OutputDelta) -> bytes:
        opening, self._opened = None if self._opened else delta, True
        options = self._stream_options
        usage: Usage | UnsetType | None = UNSET
        if options.include_usage:
            usage = self._usage() if options.continuous_usage_stats else None
        return self._encode(self._envelope([choice], usage, opening))

    def _counted_choice(self, delta: OutputDelta) -> Choice:
        if first := delta.index not in self._started:
            self._started.add(delta.index)
            if delta.index % self._job.options.n == 0:
                self._cached_tokens += delta.cached_tokens
        self._output_tokens += len(delta.tokens)
        choice = self._choice(delta, first)
        if ending := delta.ending:
            choice.finish_reason = choice.finish_reason or ending.reason
            at_eos = ending.matched in self._model.sampling.eos_ids
            choice.stop_reason = None if at_eos else ending.matched
            choice.weight_versions = choice.weight_versions or ending.weight_versions
            if experts := ending.experts:
                choice.routed_experts = self._routed_experts(experts)
            elif self._job.routes:
                choice.routed_experts = None
        return choice

    def _routed_experts(self, experts: RoutedExperts) -> Any:
        return experts_as_npy(experts)

    def _logprob_writer(self, as_ids: bool | None) -> LogprobWriter:
        """Make the writer of logprobs. A request that says nothing gets the server's spelling."""
        if as_ids is None:
            as_ids = self._model.settings.return_tokens_as_token_ids
        return LogprobWriter(self._model.tokenizer.vocabulary, as_ids=as_ids)

    def _usage(self) -> Usage:
        prompt, output = self._prompt_tokens, self._output_tokens
        return Usage(prompt, output, prompt + output, PromptDetails(self._cached_tokens))

    def _choice(self, delta: OutputDelta, first: bool) -> Choice:
        """Make the choice for a delta. `first` says that it is the choice's first."""
        raise NotImplementedError

    def _envelope(
        self, choices: list[Any], usage: Usage | UnsetType | None, opening: OutputDelta | None
    ) -> Struct:
        """Wrap choices in a reply or a chunk.

        The first envelope gets the first delta as `opening`.
        """
        raise NotImplementedError
