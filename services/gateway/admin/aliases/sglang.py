"""SGLang's control routes, which AReaL and slime call."""

from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.aliases.parameters import read_parameters
from sluice.services.gateway.admin.routes import (
    ALIAS_TIMEOUT,
    AdminRoutes,
    WeightSource,
    WeightVersion,
    memory_tags,
)
from sluice.services.gateway.control import changes
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute, json_reply


class SglangPause(Struct):
    """The body of /pause_generation."""

    mode: Literal["abort", "retract", "in_place"] = "abort"


class SglangUpdate(Struct):
    """The body of /update_weights_from_disk."""

    model_path: WeightSource
    weight_version: WeightVersion | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"


class SglangMemory(Struct):
    """Which memory to release or resume. No tags means all of it."""

    tags: list[str] = []


class SglangAbort(Struct):
    """The request to abort, or all of them."""

    rid: str = ""
    abort_all: bool = False


class SglangRoutes(AdminRoutes):
    """The handlers of SGLang's control routes."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/pause_generation", self.pause, SglangPause),
            HttpRoute("POST", "/continue_generation", self.resume),
            HttpRoute("POST", "/update_weights_from_disk", self.update_weights, SglangUpdate),
            HttpRoute("POST", "/flush_cache", self.flush_cache),
            HttpRoute("GET", "/flush_cache", self.flush_cache_by_get),
            HttpRoute("POST", "/release_memory_occupation", self.release_memory, SglangMemory),
            HttpRoute("POST", "/resume_memory_occupation", self.resume_memory, SglangMemory),
            HttpRoute("POST", "/abort_request", self.abort, SglangAbort),
            HttpRoute("GET", "/get_weight_version", self.get_weight_version),
        ]

    async def pause(self, request: Request) -> Response:
        """SGLang's pause. `retract` and `in_place` keep requests, without and with their KV."""
        mode = (await read_parameters(request, SglangPause)).mode
        ours: changes.PauseMode = "abort" if mode == "abort" else "keep"
        await self.finish(
            changes.pause(ours, recompute=mode == "retract", keep_kv=mode == "in_place")
        )
        return json_reply({"message": "Generation paused successfully.", "status": "ok"})

    async def resume(self, request: Request) -> Response:
        """SGLang's resume, which also ends a push: no trainer marks its last bucket."""
        try:
            await self.operator.pushes.settle()
        finally:  # if the push was incomplete, the old weights go on
            await self.finish(changes.resume())
        return json_reply({"message": "Generation continued successfully.", "status": "ok"})

    async def update_weights(self, request: Request) -> Response:
        """SGLang's weight update."""
        try:
            body = await read_parameters(request, SglangUpdate)
            source, abort = self.source(body.model_path, "model_path"), body.abort_all_requests
            change = changes.update_weights(source, body.weight_version, abort, body.keep_pause)
            await self.finish(change)
        except ApiError as error:
            failure = {"success": False, "message": str(error), "num_paused_requests": 0}
            return json_reply(failure, 400)
        kept = sum(s.load.running + s.load.waiting for s in self.operator.fleet.statuses.values())
        message = "The weights are updated."
        return json_reply({"success": True, "message": message, "num_paused_requests": kept})

    async def flush_cache(self, request: Request) -> Response:
        """SGLang's clear. It spares running requests and the store."""
        await self.finish(changes.clear(("device", "host"), recompute=False))
        return json_reply({"success": True, "message": "Cache flushed."})

    async def flush_cache_by_get(self, request: Request) -> Response:
        """slime sends this while paused, before an update. It changes nothing, as no GET does."""
        if (await self.control()).paused:
            message = "Nothing was flushed: new weights have new cache keys."
            return json_reply({"success": True, "message": message})
        response = ApiError("A GET changes nothing. Use POST /flush_cache.", status=405).response()
        response.headers["Allow"] = "POST"
        return response

    async def release_memory(self, request: Request) -> Response:
        """SGLang's sleep. The weights are kept in host memory."""
        parts = memory_tags((await read_parameters(request, SglangMemory)).tags)
        await self.finish(changes.sleep(1, "abort", parts))
        return json_reply(None)

    async def resume_memory(self, request: Request) -> Response:
        """SGLang's wake."""
        await self.finish(
            changes.wake(memory_tags((await read_parameters(request, SglangMemory)).tags))
        )
        return json_reply(None)

    async def abort(self, request: Request) -> Response:
        """SGLang's abort."""
        body = await read_parameters(request, SglangAbort)
        count = await self.operator.abort(None if body.abort_all else [body.rid], ALIAS_TIMEOUT)
        return json_reply({"status": "aborted", "aborted": count})

    async def get_weight_version(self, request: Request) -> Response:
        """The version of the committed weights."""
        return json_reply({"weight_version": self.weight_version(await self.control())})
