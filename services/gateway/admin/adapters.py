"""The routes that load and unload LoRA adapters, in vLLM's and SGLang's spellings."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from sluice.services.gateway.admin.routes import PRINTABLE, AdminRoutes, WeightSource
from sluice.services.gateway.control import changes
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute, json_reply
from sluice.services.gateway.text.adapter_names import AdapterNames
from sluice.shared.lora import MAX_NAME_LENGTH

log = logging.getLogger(__name__)

AdapterName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH, pattern=PRINTABLE)]
PRELOAD_INTERVAL = 0.1


class UnloadAdapter(Struct):
    """The adapter to unload."""

    lora_name: AdapterName


class LoadAdapter(UnloadAdapter):
    """The name for an adapter, its folder or hub name, and whether it may replace another."""

    lora_path: WeightSource
    load_inplace: bool = False


class AdapterRoutes(AdminRoutes):
    """The handlers of the adapters' routes, and the loading of --lora-modules."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/v1/load_lora_adapter", self.vllm_load, LoadAdapter),
            HttpRoute("POST", "/v1/unload_lora_adapter", self.vllm_unload, UnloadAdapter),
            HttpRoute("POST", "/load_lora_adapter", self.sglang_load, LoadAdapter),
            HttpRoute("POST", "/unload_lora_adapter", self.sglang_unload, UnloadAdapter),
        ]

    async def vllm_load(self, request: Request) -> Response:
        """Load an adapter on every replica or on none. With `load_inplace`, replace one."""
        body = await read_body(request, LoadAdapter)
        await self._load(
            body.lora_name, self.source(body.lora_path, "lora_path"), body.load_inplace
        )
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def vllm_unload(self, request: Request) -> Response:
        """Unload an adapter. Running requests finish on it."""
        body = await read_body(request, UnloadAdapter)
        await self.finish(changes.unload_adapter(body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def sglang_load(self, request: Request) -> Response:
        """SGLang's load. It replaces an adapter of the same name, as prime-rl expects here."""

        async def load() -> None:
            body = await read_body(request, LoadAdapter)
            await self._load(body.lora_name, self.source(body.lora_path, "lora_path"), True)

        return await self._as_sglang(load())

    async def sglang_unload(self, request: Request) -> Response:
        """SGLang's unload."""
        return await self._as_sglang(self.vllm_unload(request))

    @contextlib.asynccontextmanager
    async def preloading(self, names: AdapterNames) -> AsyncIterator[None]:
        """Load --lora-modules once a replica is up, unless a gateway has done so before."""
        task = asyncio.create_task(self._preload(names))
        try:
            yield
        finally:
            task.cancel()

    async def _preload(self, names: AdapterNames) -> None:
        left = dict(names.modules)
        while left:
            await asyncio.sleep(PRELOAD_INTERVAL)
            name, source = next(iter(left.items()))
            try:
                if not self.operator.fleet.fit:
                    continue
                if (await self.control()).preloaded.get(name) != source:
                    await self._load(name, source, replaces=True, preloads=True)
            except ApiError as error:
                if error.status >= 500 or error.status == 409:
                    continue
                if error.code != "preloaded":
                    log.error("--lora-modules: %s", error)
                    names.failures[name] = str(error)
            del left[name]

    async def _load(self, name: str, source: str, replaces: bool, preloads: bool = False) -> None:
        if name in self.settings.model_names:
            raise ApiError(f"{name!r} is a name of the base model.", "lora_name")
        for status in self.operator.fleet.members:
            if status.capacity and not status.capacity.max_adapters:
                problem = (
                    f"Replica {status.replica} takes no adapters. Start it with --enable-lora."
                )
                raise ApiError(problem, code="lora_disabled")
        await self.finish(changes.load_adapter(name, source, replaces, preloads))

    async def _as_sglang(self, work: Awaitable[object]) -> Response:
        problem, status = "", 200
        try:
            await work
        except ApiError as error:
            problem, status = str(error), error.status
        loaded = {name: one.source for name, one in (await self.control()).adapters.items()}
        reply = {"success": not problem, "error_message": problem, "loaded_adapters": loaded}
        return json_reply(reply | ({"error": {"message": problem}} if problem else {}), status)
