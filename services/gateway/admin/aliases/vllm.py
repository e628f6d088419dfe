"""vLLM's control routes, and the one that prime-rl adds to them."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.routes import (
    ALIAS_TIMEOUT,
    AdminRoutes,
    Level,
    RequestIds,
    WeightSource,
    memory_tags,
)
from sluice.services.gateway.control import changes
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.routes import HttpRoute, json_reply, query
from sluice.shared.protocol.control import TIERS, Tier

LOCAL_TIERS: tuple[Tier, ...] = ("device", "host")


class VllmAbort(Struct):
    """The requests to abort. No ids means all."""

    request_ids: RequestIds = []


class PrimeUpdate(Struct):
    """The folder of prime-rl's new weights."""

    weight_dir: WeightSource


class VllmRoutes(AdminRoutes):
    """The handlers of vLLM's control routes."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/pause", self.pause),
            HttpRoute("POST", "/resume", self.resume),
            HttpRoute("GET", "/is_paused", self.is_paused),
            HttpRoute("POST", "/reset_prefix_cache", self.reset_prefix_cache, reply=str),
            HttpRoute("POST", "/sleep", self.sleep, reply=str),
            HttpRoute("POST", "/wake_up", self.wake_up, reply=str),
            HttpRoute("GET", "/is_sleeping", self.is_sleeping),
            HttpRoute("POST", "/abort_requests", self.abort_requests, VllmAbort),
            HttpRoute("POST", "/update_weights", self.update_weights, PrimeUpdate),
        ]

    async def pause(self, request: Request) -> Response:
        """vLLM's pause: ?mode=abort&clear_cache=true. `keep` clears nothing."""
        mode: changes.PauseMode = query(request, "mode", changes.PauseMode, "abort")
        if query(request, "wait_for_inflight_requests", bool, False):
            mode = "wait"
        clears = query(request, "clear_cache", bool, True) and mode != "keep"
        await self.finish(changes.pause(mode, LOCAL_TIERS if clears else (), recompute=clears))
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
        tiers = TIERS if query(request, "reset_external", bool, False) else LOCAL_TIERS
        recompute = query(request, "reset_running_requests", bool, False)
        await self.finish(changes.clear(tiers, recompute))
        return Response()

    async def sleep(self, request: Request) -> Response:
        """vLLM's sleep: ?level=1&mode=abort."""
        level = query(request, "level", Level, 1)
        mode: changes.PauseMode = query(request, "mode", changes.PauseMode, "abort")
        parts = memory_tags(request.query_params.getlist("tags"))
        await self.finish(changes.sleep(level, mode, parts))
        return Response()

    async def wake_up(self, request: Request) -> Response:
        """vLLM's wake: ?tags=weights&tags=kv_cache."""
        await self.finish(changes.wake(memory_tags(request.query_params.getlist("tags"))))
        return Response()

    async def is_sleeping(self, request: Request) -> Response:
        """Whether any of the device's memory has been given back."""
        return json_reply({"is_sleeping": bool((await self.control()).asleep)})

    async def abort_requests(self, request: Request) -> Response:
        """vLLM's abort. No ids means all."""
        body = await read_body(request, VllmAbort)
        count = await self.operator.abort(body.request_ids or None, ALIAS_TIMEOUT)
        return json_reply({"status": "aborted", "aborted": count})

    async def update_weights(self, request: Request) -> Response:
        """prime-rl's weight update, from a folder."""
        body = await read_body(request, PrimeUpdate)
        await self.finish(changes.update_weights(self.source(body.weight_dir, "weight_dir"), None))
        return json_reply({"status": "ok"})
