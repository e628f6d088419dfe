"""One request's way through the later stages. It takes answers and sends messages, with no I/O.

    text ─▶ hop 0 ─▶ hop 1 ─▶ ... ─▶ audio ─▶ client

A hop keeps each chunk until its stage has answered it. It sends one on only while there is room
for the answer, so a slow client stops the last stage, which stops the one before. What waits is
then text, whose length the model's context bounds.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.wakeup import Wakeup
from sluice.services.gateway.speech.text_chunker import TextChunker
from sluice.shared.protocol.stages import (
    Add,
    Chunk,
    Drop,
    Failed,
    FromStage,
    Made,
    Params,
    StageStatus,
    ToStage,
)

WINDOW = 2  # chunks that a stage has been sent, and answers that have not been passed on
MAX_DEATHS = 2  # the request may be their cause
STAGE_WAIT_SECONDS = 60

Members = Mapping[str, Collection[StageStatus]]  # the live processes of each stage
Send = Callable[[str, ToStage], None]  # to an incarnation


@dataclass(slots=True)
class Hop:
    """One request's state at one stage: its unanswered chunks, and the process that has them."""

    stage: str
    prewarm: bytes | None = None  # until the first Add has taken it
    chunks: deque[tuple[bytes, bool]] = field(default_factory=deque)  # data, and whether it is last
    answered: int = 0  # so the index of chunks[0]
    sent: int = 0  # of `chunks`, in this attempt
    attempt: int = -1
    start: int = 0  # the index of this attempt's first chunk
    target: StageStatus | None = None
    instances: set[str] = field(default_factory=set)  # its target, and earlier ones that are silent
    deaths: int = 0
    waited: float = 0.0  # with no live process
    in_doubt: bool = False
    done: bool = False


class Flow:
    """Passes one request's chunks from stage to stage, until its last audio, error or abort."""

    def __init__(
        self, placeholder: Add, params: Params, hops: list[Hop], send: Send, seconds: float
    ) -> None:
        self.id = placeholder.request
        self.names: Collection[str] = ()  # what its client calls it
        self.changed = Wakeup()
        self.ended = self.aborted = False
        self.error: ApiError | None = None
        self.text_ended = False
        self.gathered = 0  # bytes of audio that were taken, and are kept for a whole reply
        self.placeholder = placeholder
        self._params, self._hops, self._send = params, hops, send
        self._seconds = self._seconds_left = seconds
        self._chunker = TextChunker()
        self._audio: list[bytes] = []

    @property
    def held_bytes(self) -> int:
        return self.gathered + sum(map(len, self._audio))

    def write(self, text: str, *, last: bool = False) -> None:
        self.text_ended = last
        if not self.ended and (chunks := self._chunker.add(text, last=last)):
            for count, chunk in enumerate(chunks, 1):
                self._hops[0].chunks.append((chunk.encode(), last and count == len(chunks)))
            self._pump()

    def take(self) -> list[bytes]:
        """Return the audio that has come since the last call, and make room for more."""
        audio, self._audio = self._audio, []
        self._pump()
        return [data for data in audio if data]

    def on_answer(self, answer: FromStage) -> None:
        at, hop = next((at, h) for at, h in enumerate(self._hops) if h.stage == answer.stage)
        if self.ended or hop.done or answer.attempt != hop.attempt:
            return
        if isinstance(answer, Failed):
            problem = f"The {hop.stage} stage failed. {answer.message}"
            return self.end(ApiError(problem, status=500, code="stage_failed"))
        if not isinstance(answer, Made) or answer.index != hop.answered:
            assert hop.target is not None
            return self._add(hop, hop.target)
        _, hop.done = hop.chunks.popleft()
        hop.answered, hop.sent = hop.answered + 1, hop.sent - 1
        if hop is self._hops[-1]:
            self._audio.append(answer.data)
            self.ended = hop.done
            self.changed.set()
        else:
            self._hops[at + 1].chunks.append((answer.data, hop.done))
        self._pump()

    def doubt(self) -> None:
        """Mark every hop for a new attempt, as a message may have been lost."""
        for hop in self._hops:
            hop.in_doubt = True

    def count_deaths(self, instances: set[str]) -> None:
        """Count these dead processes against the hops that used them. A stall or a stop is none."""
        for hop in self._hops:
            hop.deaths += len(hop.instances & instances)
            hop.instances -= instances
            if hop.deaths >= MAX_DEATHS and not hop.done:
                problem = f"The {hop.stage} stage died {MAX_DEATHS} times with this request."
                self.end(ApiError(problem, status=503, code="stage_lost"))

    def place(self, members: Members) -> None:
        """Give each hop a live process."""
        for hop in self._hops:
            if self.ended or hop.done or not (live := members[hop.stage]):
                continue
            hop.waited = 0.0
            old = hop.target
            new = min(live, key=lambda s: (not old or s.instance != old.instance, s.requests))
            if hop.in_doubt or not old or new.incarnation != old.incarnation:
                self._add(hop, new)
            hop.instances -= {status.instance for status in live if status.instance != new.instance}

    def tick(self, seconds: float, members: Members) -> None:
        """Count time in which the request could have run."""
        self._seconds_left -= seconds
        if self._seconds_left <= 0:
            problem = f"The request did not finish within {self._seconds:g} seconds."
            self.end(ApiError(problem, status=504, code="timeout"))
        for hop in self._hops:
            if not hop.done and not members[hop.stage]:
                hop.waited += seconds
                if hop.waited > STAGE_WAIT_SECONDS:
                    self.end(stage_is_down(hop.stage))

    def abort(self) -> None:
        self.aborted = self.aborted or not self.ended
        self.end(None)

    def end(self, error: ApiError | None) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            for hop in self._hops:
                if hop.target and not hop.done:
                    self._send(hop.target.incarnation, Drop(self.id))
            self.changed.set()

    def _add(self, hop: Hop, target: StageStatus) -> None:
        hop.instances.add(target.instance)
        if hop.target and hop.target.incarnation != target.incarnation:
            self._send(hop.target.incarnation, Drop(self.id))  # it may be only stalled
        hop.target, hop.attempt, hop.start, hop.sent = target, hop.attempt + 1, hop.answered, 0
        hop.in_doubt = False
        target.requests += 1  # until its next heartbeat says so
        prewarm, hop.prewarm = hop.prewarm, None
        add = replace(self.placeholder, attempt=hop.attempt, start=hop.start, prewarm=prewarm)
        self._send(target.incarnation, add)
        self._pump()

    def _pump(self) -> None:
        backlog = len(self._audio)  # of the hop after this one
        for hop in [] if self.ended else reversed(self._hops):
            while hop.target and hop.sent < min(len(hop.chunks), WINDOW - backlog):
                index, (data, last) = hop.answered + hop.sent, hop.chunks[hop.sent]
                params = self._params if index == hop.start else None
                chunk = Chunk(self.id, hop.attempt, index, data, last, params)
                self._send(hop.target.incarnation, chunk)
                hop.sent += 1
            backlog = len(hop.chunks) - hop.sent


def stage_is_down(stage: str) -> ApiError:
    problem = f"The {stage} stage is not running. Start it with `sluice stage`, and see its log."
    return ApiError(problem, status=503, code="stage_not_ready")
