"""Runs a stage's model, step by step: its forward pass, and its prewarm hooks around that."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from sluice.services.stages.model import StageModel, StageRequest, Steps
from sluice.services.stages.scheduler import StageStep
from sluice.shared.protocol.prewarm import unpack
from sluice.shared.protocol.stages import Chunk

log = logging.getLogger(__name__)


class StageRunner:
    """Applies each StageStep to the stage's model, and keeps the state of its requests."""

    def __init__(self, model: StageModel) -> None:
        self.requests: dict[str, StageRequest] = {}
        self._model = model
        self._begun: dict[str, Steps] = {}  # the requests whose chunk is part done
        self._on_added = getattr(model, "on_added", None)
        self._prefetch = getattr(model, "prefetch", None)
        self._to_prefetch: dict[str, None] = {}  # a queue, of requests with no chunk yet
        self._was_idle = False
        self._warned: set[str] = set()

    @property
    def takes_prewarm(self) -> bool:
        return bool(self._on_added or self._prefetch)

    @property
    def wants_idle_steps(self) -> bool:
        return bool(self._to_prefetch)

    def run(self, step: StageStep) -> bytes | Future[Any] | None:
        """Return what the step's chunk became, if it has one. Only the forward pass can raise.

        A chunk that needs another step gives None, or a Future that must be done first.
        """
        for request in step.ended:
            self.requests.pop(request, None)
            self._begun.pop(request, None)
            self._to_prefetch.pop(request, None)
            self._guarded("release", self._model.release, request)
        if step.prewarms:
            if self._on_added:
                self._guarded("on_added", self._deliver, step.prewarms)
            if self._prefetch:
                self._to_prefetch |= dict.fromkeys(step.prewarms)
        # One empty step may be only the gap between two chunks of a reply. Two are idleness.
        idle = step.chunk is None
        may_prefetch, self._was_idle = idle and self._was_idle and not step.paused, idle
        if may_prefetch and self._to_prefetch:
            request = next(iter(self._to_prefetch))
            if not self._guarded("prefetch", self._model.prefetch, request):
                del self._to_prefetch[request]
        return b"" if step.chunk is None else self._forward(step.chunk, step.tenant)

    def _deliver(self, prewarms: dict[str, bytes]) -> None:
        self._model.on_added({request: unpack(data) for request, data in prewarms.items()})

    def _forward(self, chunk: Chunk, tenant: str) -> bytes | Future[Any] | None:
        steps = self._begun.pop(chunk.request, None) or self._begin(chunk, tenant)
        try:
            awaited = next(steps)
        except StopIteration as end:
            data = end.value
        else:
            self._begun[chunk.request] = steps
            return awaited
        if not isinstance(data, bytes):
            raise TypeError(f"forward must return bytes, not {type(data).__name__}")
        return data

    def _begin(self, chunk: Chunk, tenant: str) -> Steps:
        self._to_prefetch.pop(chunk.request, None)
        if chunk.params is not None:
            self.requests[chunk.request] = StageRequest(chunk.request, chunk.params, tenant=tenant)
        request = self.requests[chunk.request]
        request.index, request.last = chunk.index, chunk.last
        return self._model.forward_in_steps(request, chunk.data)

    def _guarded(self, name: str, hook: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return hook(argument)
        except Exception:
            level = logging.DEBUG if name in self._warned else logging.WARNING
            self._warned.add(name)
            log.log(level, "The %s hook failed. Requests go on without it.", name, exc_info=True)
            return None
