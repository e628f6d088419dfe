"""Which chunk a stage runs next. It takes messages and gives steps, and does no I/O."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from sluice.shared.protocol.stages import Add, Chunk, Drop, Failed, FromStage, Lost, Made, ToStage


@dataclass(slots=True)
class QueuedRequest:
    """A request's chunks that wait for this stage."""

    placeholder: Add
    expected: int  # the index of the next chunk to arrive
    chunks: deque[Chunk] = field(default_factory=deque)  # the gateway's window bounds it
    is_begun: bool = False  # chunks[0] has had a step
    awaited: Future[Any] | None = None  # before its next one


@dataclass(slots=True)
class StageStep:
    """One step's work for the StageRunner, which applies the fields in this order."""

    ended: list[str] = field(default_factory=list)
    prewarms: dict[str, bytes] = field(default_factory=dict)
    chunk: Chunk | None = None
    paused: bool = False
    tenant: str = ""  # of the chunk


class StageScheduler:
    """Queues each request's chunks, and shares the stage's time fairly among tenants."""

    def __init__(self, stage: str, *, takes_prewarm: bool) -> None:
        self.requests: dict[str, QueuedRequest] = {}  # in the order of their turns
        self.paused = False
        self.drained = 0  # a pause that waited for requests holds none older than this revision
        self._stage = stage
        self._takes_prewarm = takes_prewarm
        self._prewarms: dict[str, bytes] = {}
        self._ended: list[str] = []
        # Each tenant's seconds of the stage, on a clock that stands at the last one to be chosen's.
        self._served: dict[str, float] = {}
        self._clock = 0.0
        self._answers: list[tuple[str, FromStage]] = []

    @property
    def has_step(self) -> bool:
        return bool(self._ended or self._prewarms or self._runnable())

    def handle(self, message: ToStage) -> None:
        if isinstance(message, Add):
            self._add(message)
        elif isinstance(message, Drop):
            self._end(message.request)
        else:
            self._queue(message)

    def schedule(self) -> StageStep:
        """One chunk a step, of the tenant that has had the least time.

        A tenant's requests take turns, but a first chunk goes before the rest.
        """
        step = StageStep(self._ended, self._prewarms, paused=self.paused)
        self._ended, self._prewarms = [], {}
        if runnable := self._runnable():
            queued = min(runnable, key=self._turn)
            step.tenant, self._clock = queued.placeholder.tenant, self._turn(queued)[0]
            self._served = {t: time for t, time in self._served.items() if time > self._clock}
            step.chunk, queued.is_begun, queued.awaited = queued.chunks.popleft(), False, None
            self.requests[step.chunk.request] = self.requests.pop(step.chunk.request)
        return step

    def charge(self, step: StageStep, seconds: float) -> None:
        self._served[step.tenant] = self._clock + seconds

    def put_back(self, chunk: Chunk, awaited: Future[Any] | None) -> None:
        """Requeue a chunk that needs another step, once `awaited` is done."""
        queued = self.requests[chunk.request]
        queued.chunks.appendleft(chunk)
        queued.is_begun, queued.awaited = True, awaited

    def commit(self, chunk: Chunk, data: bytes) -> None:
        self._answer(Made(chunk.request, chunk.attempt, self._stage, chunk.index, data))
        if chunk.last:
            self._end(chunk.request)

    def fail(self, chunk: Chunk, message: str) -> None:
        self._answer(Failed(chunk.request, chunk.attempt, self._stage, message))
        self._end(chunk.request)

    def lose(self, request: str) -> None:
        self._answer(Lost(request, self.requests[request].placeholder.attempt, self._stage))
        self._end(request)

    def take_answers(self) -> list[tuple[str, FromStage]]:
        """Return and clear the messages to send, each with the id of its gateway."""
        answers, self._answers = self._answers, []
        return answers

    def _add(self, placeholder: Add) -> None:
        self._end(placeholder.request)
        payload, placeholder.prewarm = placeholder.prewarm, None
        if payload is not None and self._takes_prewarm:
            self._prewarms[placeholder.request] = payload
        self.requests[placeholder.request] = QueuedRequest(placeholder, placeholder.start)

    def _queue(self, chunk: Chunk) -> None:
        queued = self.requests.get(chunk.request)
        if queued is None or queued.placeholder.attempt != chunk.attempt:
            return
        if chunk.index != queued.expected:
            return self.lose(chunk.request)
        queued.expected += 1
        queued.chunks.append(chunk)

    def _turn(self, queued: QueuedRequest) -> tuple[float, bool]:
        served = self._served.get(queued.placeholder.tenant, self._clock)
        return max(served, self._clock), queued.is_begun or queued.chunks[0].index > 0

    def _runnable(self) -> list[QueuedRequest]:
        return [
            queued
            for queued in self.requests.values()
            if queued.chunks
            and (queued.awaited is None or queued.awaited.done())
            and (not self.paused or queued.placeholder.revision < self.drained)
        ]

    def _answer(self, answer: FromStage) -> None:
        self._answers.append((self.requests[answer.request].placeholder.gateway, answer))

    def _end(self, request: str) -> None:
        self._prewarms.pop(request, None)
        if self.requests.pop(request, None):
            self._ended.append(request)
