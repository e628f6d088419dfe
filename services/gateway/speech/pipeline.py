"""The later stages as the routes see them: check a request, and open its flow."""

import asyncio
import contextlib
import difflib
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.speech.flow import STAGE_WAIT_SECONDS, Flow, Hop, stage_is_down
from sluice.services.gateway.speech.stage_link import RETRY_SECONDS, StageLink
from sluice.services.gateway.telemetry.middleware import current_span
from sluice.shared.bus.connection import connect_async
from sluice.shared.pipeline import INSTALL_SPEECH, StageConfig, read_pipeline, resolve
from sluice.shared.protocol.stages import Add, Params
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

MAX_FLOWS = 256  # of one gateway. Past it, only a tenant with fewer than RESERVED_FLOWS gets in
RESERVED_FLOWS = 8
HARD_MAX_FLOWS = 2 * MAX_FLOWS  # with the requests that wait for a stage to start
VOICES_NAMED = 5  # in an error


class Pipeline:
    """The stages after the language model. It checks voices and room, and opens flows."""

    def __init__(self, stages: list[StageConfig], link: StageLink, request_timeout: float) -> None:
        self.link = link
        self.request_timeout = request_timeout
        self._stages = stages
        self._payload_functions: dict[str, Callable[..., Any]] = {
            stage.name: resolve(stage.prewarm, stage) for stage in stages if stage.prewarm
        }
        self._warned: set[str] = set()
        self._waiting = 0

    async def voices(self) -> list[str] | None:
        """List the voices, once every stage has a process. None if any voice will do."""
        self._check_room()
        self._waiting += 1
        try:
            await self._wait_for_stages()
        finally:
            self._waiting -= 1
        statuses = (status for live in self.link.members.values() for status in live)
        offers = [set(status.voices) for status in statuses if status.voices is not None]
        return sorted(set.intersection(*offers)) if offers else None

    async def _wait_for_stages(self) -> None:
        deadline = time.monotonic() + STAGE_WAIT_SECONDS
        await self.link.look()
        while down := [stage for stage, live in self.link.members.items() if not live]:
            if time.monotonic() > deadline:
                raise stage_is_down(down[0])
            await asyncio.sleep(RETRY_SECONDS)

    async def check(self, voice: str, field: str) -> None:
        known = await self.voices()
        if known is not None and voice not in known:
            near = difflib.get_close_matches(voice, known, VOICES_NAMED)
            examples = near or sorted(known, key=lambda name: not name.startswith("en_US"))
            raise ApiError(
                f"There is no voice {voice!r}. Use one that GET /v1/audio/voices lists, such as "
                f"{', '.join(examples[:VOICES_NAMED])}.",
                field,
                code="unknown_voice",
            )

    @contextlib.contextmanager
    def flow(
        self,
        request: str,
        names: Collection[str],
        params: Params,
        prompt: Sequence[int] = (),
        tenant: str = "",
    ) -> Iterator[Flow]:
        """Give every stage its placeholder, and drop the request when the block is left."""
        link, hops = self.link, [Hop(stage.name) for stage in self._stages]
        for hop in hops:
            hop.prewarm = self._payload(hop.stage, params, prompt)
        trace = current_span().traceparent
        placeholder = Add(
            request, 0, link.gateway, link.control.revision, trace=trace, tenant=tenant
        )
        flow = Flow(placeholder, params, hops, link.send, self.request_timeout)
        flow.names = names
        try:
            self._check_room(tenant)
        except ApiError as error:
            flow.end(error)
        link.flows[request] = flow
        try:
            flow.place(link.members)
            yield flow
        finally:
            flow.abort()
            del link.flows[request]

    def fail_all(self, error: ApiError) -> None:
        for flow in self.link.flows.values():
            flow.end(error)

    def _check_room(self, tenant: str | None = None) -> None:
        flows = self.link.flows.values()
        is_full = len(flows) + self._waiting >= HARD_MAX_FLOWS
        if not is_full and len(flows) >= MAX_FLOWS:
            is_full = sum(flow.placeholder.tenant == tenant for flow in flows) >= RESERVED_FLOWS
        if is_full:
            count = len(flows) + self._waiting
            problem = f"{count} requests for audio are running already. Try again shortly."
            raise ApiError(problem, status=429, code="queue_full")

    def _payload(self, stage: str, params: Params, prompt: Sequence[int]) -> bytes | None:
        if (function := self._payload_functions.get(stage)) is None:
            return None
        from sluice.shared.protocol.prewarm import (  # a plain gateway needs no NumPy
            NewRequest,
            pack,
        )

        try:
            payload = function(NewRequest(dict(params), tuple(prompt)))
            return pack(payload) if payload else None
        except Exception:
            level = logging.DEBUG if stage in self._warned else logging.WARNING
            self._warned.add(stage)
            message = "The payload function of the %s stage failed. Requests go on without it."
            log.log(level, message, stage, exc_info=True)
            return None


def open_pipeline(settings: Settings) -> Pipeline | None:
    if not (stages := read_pipeline(settings)):
        return None
    link = StageLink(connect_async(settings.redis_url), [stage.name for stage in stages])
    return Pipeline(stages, link, settings.request_timeout)


def need_pipeline(pipeline: Pipeline | None, field: str | None) -> Pipeline:
    if pipeline is None:
        raise ApiError(
            f"This server cannot make audio. {INSTALL_SPEECH}, and start the server with "
            "--speech-model rhasspy/piper-voices.",
            field,
            code="unsupported_parameter",
        )
    return pipeline
