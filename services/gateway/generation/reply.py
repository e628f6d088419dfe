"""The base of every API's reply: it turns output into JSON, whole or as server-sent events."""

import uuid
from collections.abc import Iterable, Iterator

from msgspec import Struct

from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.http.lazy_json import Splicer, encode
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import Scores

INLINE_ENTRIES = 4096  # tokens and their top logprobs


class PromptDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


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
            entries += len(piece.tokens) * (1 + (job.top_logprobs or 0))
            if piece.blocks:
                return True
            if piece.prompt_scores:
                width = 1 + (job.prompt_top_logprobs or 0)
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


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
