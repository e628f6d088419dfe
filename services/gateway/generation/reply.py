"""The base of every API's reply: it turns output into JSON, whole or as server-sent events."""

import uuid
from collections.abc import Iterable, Iterator

from msgspec import UNSET, Struct, UnsetType

from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.lazy_json import Splicer, encode
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import Scores

INLINE_ENTRIES = 4096  # tokens and their top logprobs
INLINE_EXTRA_BYTES = 2**14  # of one choice's masks and routed experts


class PromptDetails(Struct):
    """How many of the prompt's tokens came from the prefix cache."""

    cached_tokens: int


class CompletionDetails(Struct):
    """How many of the output's tokens were reasoning."""

    reasoning_tokens: int


class Usage(Struct):
    """A request's token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | UnsetType = UNSET


class Reply:
    """Turns output deltas into JSON. It may run in a thread, so it reads nothing else.

    It frames events and errors as OpenAI's completions do. Another API overrides `events`
    and `closing_events`.
    """

    repeats_scores = False  # whether each choice states its prompt's logprobs
    repeats_output = False  # whether each chunk of a stream holds all the output so far
    kept_bytes = 0  # of output that has been written, for that
    most_bytes: int | None = None  # the limit on its JSON, if all of that is kept until the end
    reasoning_tokens = 0  # of a whole reply that has been written
    _echo = ""  # what stands before each choice's text
    _id_separator = "-"  # after the prefix of its id

    def __init__(self, job: Job, model: ServedModel, id_prefix: str) -> None:
        self.id = f"{id_prefix}{self._id_separator}{uuid.uuid4().hex}"
        self.weight_version = ""
        self._job = job
        self._model = model
        self._scores: dict[int, Scores] = {}
        self._encode = encode

    @property
    def echoed_characters(self) -> int:
        return len(self._echo) * self._job.choices

    def whole(self, deltas: list[OutputDelta]) -> Iterator[bytes]:
        """The parts of a whole reply, each made when it is asked for. Deltas may be packed."""
        raise NotImplementedError

    def event_parts(self, deltas: list[OutputDelta]) -> Iterator[bytes]:
        """What `events` gives, in parts that are made when asked for. Deltas may be packed."""
        splicer = Splicer()
        self._encode = splicer.encode
        for delta in deltas:
            yield from splicer.fill(self.events([delta.unpacked()]))
        self._encode = encode

    def events(self, deltas: list[OutputDelta]) -> bytes:
        """The server-sent events for these deltas."""
        chunks = []
        for delta in deltas:
            if delta.tokens or delta.ending:
                chunks += [b"data: ", self._chunk(delta), b"\n\n"]
        return b"".join(chunks)

    def last_event(self) -> bytes:
        """The event that follows the last choice's end, such as the usage."""
        return b""

    async def closing_events(self, error: ApiError | None) -> bytes:
        """All that ends a stream: its error or its last event, and the end marker."""
        return (event(error.json()) if error else self.last_event()) + event(b"[DONE]")

    def usage(self) -> Usage | None:
        """The token counts of all that has been written. None if nothing has."""
        return None

    def take_from(self, output: JobOutput) -> list[OutputDelta]:
        """Take the unsent deltas and their weight version. Call it on the loop, before writing."""
        self.weight_version = output.weight_version
        return output.take_packed()

    def is_long(self, deltas: Iterable[OutputDelta]) -> bool:
        """Whether to write these deltas in parts and in a thread, to keep other streams moving."""
        job, entries = self._job, 0
        for delta in deltas:
            entries += len(delta.tokens) * (1 + (job.top_logprobs or 0))
            if delta.blocks or delta.extra_bytes > INLINE_EXTRA_BYTES:
                return True
            if delta.prompt_scores:
                width = 1 + (job.prompt_top_logprobs or 0)
                entries += len(delta.prompt_scores.logprobs) * width * job.options.n
        return entries > INLINE_ENTRIES

    def _chunk(self, delta: OutputDelta) -> bytes:
        raise NotImplementedError

    def _prompt_of(self, delta: OutputDelta) -> list[int]:
        return self._job.prompts[delta.index // self._job.options.n]

    def _scores_of(self, delta: OutputDelta) -> Scores | None:
        """The logprobs of a choice's prompt, which its siblings share.

        None after an early abort.
        """
        prompt = delta.index // self._job.options.n
        if delta.prompt_scores:
            self._scores[prompt] = delta.prompt_scores
        return self._scores.get(prompt)


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
