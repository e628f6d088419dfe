"""What the replies of all routes share: a whole one, or the server-sent events of a stream."""

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from sluice.services.gateway.generation.deltas import OutputDelta, VersionSpan
from sluice.services.gateway.generation.job import Job
from sluice.services.gateway.generation.options import StreamOptions
from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.http.lazy_json import LazyJson, Splicer, array_parts, encode, parts_of
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import Scores

INLINE_ENTRIES = 4096  # tokens and their alternatives


class PromptDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: str | None = None
    stop_reason: int | str | UnsetType | None = UNSET
    weight_versions: list[VersionSpan] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET


class Reply:
    """Turns pieces of output into JSON. It may run in a thread, so it reads nothing else."""

    repeats_scores = False  # whether each choice states its prompt's logprobs
    repeats_output = False  # whether each chunk of a stream holds all the output so far
    kept_bytes = 0  # of output that has been written, for that
    _echo = ""  # what stands before each choice's text

    def __init__(self, job: Job, model: ServedModel, id_prefix: str) -> None:
        self.id = f"{id_prefix}-{uuid.uuid4().hex}"
        self.weight_version = ""
        self._job = job
        self._model = model
        self._scores: dict[int, Scores] = {}
        self._encode = encode

    @property
    def echoed_characters(self) -> int:
        return len(self._echo) * self._job.choices

    def whole(self, pieces: list[OutputDelta]) -> Iterator[bytes]:
        """The parts of the reply, each made when it is asked for. Pieces may be packed."""
        raise NotImplementedError

    def event_parts(self, pieces: list[OutputDelta]) -> Iterator[bytes]:
        """What `events` gives, in parts that are made when asked for. Pieces may be packed."""
        splicer = Splicer()
        self._encode = splicer.encode
        for piece in pieces:
            yield from splicer.fill(self.events([piece.unpacked()]))
        self._encode = encode

    def events(self, pieces: list[OutputDelta]) -> bytes:
        chunks = []
        for piece in pieces:
            if piece.tokens or piece.ending:
                chunks += [b"data: ", self._chunk(piece), b"\n\n"]
        return b"".join(chunks)

    def last_event(self) -> bytes:
        return b""

    def usage(self) -> Usage | None:
        """Of all that has been written. None if nothing has."""
        return None

    def take_from(self, group: RequestOutput) -> list[OutputDelta]:
        """The unsent pieces, with their weights' version. Call it on the loop, before writing."""
        self.weight_version = group.weight_version
        return group.take_packed()

    def is_long(self, pieces: Iterable[OutputDelta]) -> bool:
        """Whether to write these in parts and in a thread, to keep other streams moving."""
        job, entries = self._job, 0
        for piece in pieces:
            entries += len(piece.tokens) * (1 + (job.alternatives or 0))
            if piece.blocks:
                return True
            if piece.prompt_scores:
                width = 1 + (job.prompt_alternatives or 0)
                entries += len(piece.prompt_scores.logprobs) * width * job.options.n
        return entries > INLINE_ENTRIES

    def _chunk(self, piece: OutputDelta) -> bytes:
        raise NotImplementedError

    def _prompt_of(self, piece: OutputDelta) -> list[int]:
        return self._job.prompts[piece.index // self._job.options.n]

    def _scores_of(self, piece: OutputDelta) -> Scores | None:
        """The choices of a prompt share its scores. One that was aborted early has none."""
        prompt = piece.index // self._job.options.n
        if piece.prompt_scores:
            self._scores[prompt] = piece.prompt_scores
        return self._scores.get(prompt)


class ChoicesReply(Reply):
    """A reply in OpenAI's style: choices and usage in an envelope. A subclass shapes both."""

    def __init__(
        self, job: Job, model: ServedModel, id_prefix: str, stream_options: StreamOptions
    ) -> None:
        super().__init__(job, model, id_prefix)
        self._created = int(time.time())
        self._stream_options = stream_options
        self._started: set[int] = set()
        self._opened = False
        self._prompt_tokens = sum(map(len, job.prompts))
        self._cached_tokens = self._output_tokens = 0

    def whole(self, pieces: list[OutputDelta]) -> Iterator[bytes]:
        each = (parts_of(self._counted_choice(piece.unpacked())) for piece in pieces)
        choices: Any = LazyJson(array_parts(each))
        usage: Any = LazyJson(self._usage_parts())  # it follows the choices, which count it
        return parts_of(self._envelope(choices, usage, pieces[0]))

    def _usage_parts(self) -> Iterator[bytes]:
        yield encode(self._usage())

    def last_event(self) -> bytes:
        if not self._stream_options.include_usage:
            return b""
        return event(encode(self._envelope([], self._usage(), None)))

    def usage(self) -> Usage | None:
        return self._usage() if self._started else None

    def _chunk(self, piece: OutputDelta) -> bytes:
        return self._chunk_with(self._counted_choice(piece), piece)

    def _chunk_with(self, choice: Choice, piece: OutputDelta) -> bytes:
        opening, self._opened = None if self._opened else piece, True
        options = self._stream_options
        usage: Usage | UnsetType | None = UNSET
        if options.include_usage:
            usage = self._usage() if options.continuous_usage_stats else None
        return self._encode(self._envelope([choice], usage, opening))

    def _counted_choice(self, piece: OutputDelta) -> Choice:
        if first := piece.index not in self._started:
            self._started.add(piece.index)
            if piece.index % self._job.options.n == 0:
                self._cached_tokens += piece.cached_tokens
        self._output_tokens += len(piece.tokens)
        choice = self._choice(piece, first)
        if ending := piece.ending:
            choice.finish_reason = choice.finish_reason or ending.reason
            at_eos = ending.matched in self._model.sampling.eos_ids
            choice.stop_reason = None if at_eos else ending.matched
            choice.weight_versions = ending.weight_versions
        return choice

    def _usage(self) -> Usage:
        prompt, output = self._prompt_tokens, self._output_tokens
        return Usage(prompt, output, prompt + output, PromptDetails(self._cached_tokens))

    def _choice(self, piece: OutputDelta, first: bool) -> Choice:
        """`first` says that this is the first piece of its choice."""
        raise NotImplementedError

    def _envelope(
        self, choices: list[Any], usage: Usage | UnsetType | None, opening: OutputDelta | None
    ) -> Struct:
        """`opening` is the reply's first piece, in the envelope that holds it."""
        raise NotImplementedError


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
