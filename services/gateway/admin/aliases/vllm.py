"""vLLM's control routes, and the one that SkyRL adds to them."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.aliases.parameters import MemoryParameters, read_parameters
from sluice.services.gateway.admin.routes import (
    ALIAS_TIMEOUT,
    AdminRoutes,
    Level,
    RequestIds,
    memory_tags,
)
from sluice.services.gateway.control import changes
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.routes import HttpRoute, json_reply
from sluice.shared.protocol.control import TIERS, Tier

LOCAL_TIERS: tuple[Tier, ...] = ("device", "host")


class VllmPause(Struct):
    """What a pause does to running requests and to the cache."""

    mode: changes.PauseMode = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class VllmReset(Struct):
    """What a clear takes, beyond the device and host tiers."""

    reset_running_requests: bool = False
    reset_external: bool = False


class VllmSleep(MemoryParameters):
    """How deep a sleep is, and what it does to running requests."""

    level: Level = 1
    mode: changes.PauseMode = "abort"


class VllmAbort(Struct):
    """The requests to abort. No ids means all."""

    request_ids: RequestIds = []


class VllmNamedAbort(Struct):
    """The requests to abort."""

    request_ids: RequestIds


class VllmRoutes(AdminRoutes):
    """The handlers of vLLM's control routes."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/pause", self.pause),
            HttpRoute("POST", "/resume", self.resume),
            HttpRoute("GET", "/is_paused", self.is_paused),
            HttpRoute("POST", "/reset_prefix_cache", self.reset_prefix_cache),
            HttpRoute("POST", "/reset_encoder_cache", self.drop_nothing),
            HttpRoute("POST", "/reset_mm_cache", self.drop_nothing),
            HttpRoute("POST", "/finish_session", self.drop_nothing),
            HttpRoute("POST", "/sleep", self.sleep),
            HttpRoute("POST", "/wake_up", self.wake_up),
            HttpRoute("GET", "/is_sleeping", self.is_sleeping),
            HttpRoute("POST", "/abort_requests", self.abort_requests, VllmAbort),
            HttpRoute("POST", "/inference/v1/abort_requests", self.abort_named, VllmNamedAbort),
        ]

    async def pause(self, request: Request) -> Response:
        """vLLM's pause: ?mode=abort&clear_cache=true.

        `keep` clears nothing. With clear_cache=false too, requests keep their KV across an update.
        """
        given = await read_parameters(request, VllmPause)
        mode: changes.PauseMode = "wait" if given.wait_for_inflight_requests else given.mode
        clears = given.clear_cache and mode != "keep"
        keep_kv = mode == "keep" and not given.clear_cache
        drop = LOCAL_TIERS if clears else ()
        await self.finish(changes.pause(mode, drop, recompute=clears, keep_kv=keep_kv))
        return json_reply({"status": "paused"})

    async def resume(self, request: Request) -> Response:
        """vLLM's resume."""
        await self.finish(changes.resume())
        return json_reply({"status": "resumed"})

    async def is_paused(self, request: Request) -> Response:
        """Whether generation is paused."""
        return json_reply({"is_paused": (await self.control()).paused})

    async def reset_prefix_cache(self, request: Request) -> Response:
        """vLLM's clear: ?reset_running_requests=false&reset_external=false."""
        given = await read_parameters(request, VllmReset)
        tiers = TIERS if given.reset_external else LOCAL_TIERS
        await self.finish(changes.clear(tiers, given.reset_running_requests))
        return json_reply({"success": True})

    async def drop_nothing(self, request: Request) -> Response:
        """Succeed, with nothing to do: updates drop encoded images, and no session is held."""
        return json_reply({"success": True})

    async def sleep(self, request: Request) -> Response:
        """vLLM's sleep: ?level=1&mode=abort."""
        given = await read_parameters(request, VllmSleep)
        await self.finish(changes.sleep(given.level, given.mode, memory_tags(given.tag_list)))
        return json_reply({"status": "sleeping", "level": given.level})

    async def wake_up(self, request: Request) -> Response:
        """vLLM's wake: ?tags=weights&tags=kv_cache."""
        given = await read_parameters(request, MemoryParameters)
        await self.finish(changes.wake(memory_tags(given.tag_list)))
        status = "sleeping" if (await self.control()).asleep else "awake"
        return json_reply({"status": status, "tags": given.tag_list or None})

    async def is_sleeping(self, request: Request) -> Response:
        """Whether any of the device's memory has been given back."""
        return json_reply({"is_sleeping": bool((await self.control()).asleep)})

    async def abort_requests(self, request: Request) -> Response:
        """vLLM's abort. No ids means all."""
        body = await read_parameters(request, VllmAbort)
        count = await self.operator.abort(body.request_ids or None, ALIAS_TIMEOUT)
        return json_reply({"status": "aborted", "aborted": count})

    async def abort_named(self, request: Request) -> Response:
        """The abort beside vLLM's token route. It takes only the requests that it names."""
        body = await read_body(request, VllmNamedAbort)
        count = await self.operator.abort(body.request_ids, ALIAS_TIMEOUT)
        return json_reply({"status": "aborted", "aborted": count})
