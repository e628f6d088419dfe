"""The routes that say what this server is and how it is doing."""

import importlib.metadata
import time
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import json_reply
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.telemetry.metrics import Metrics
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.model.folder import hub_name_or_folder

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
VLLM_VERSION = "0.35.0"  # the newest that TRL 1.21 supports


class ModelCard(Struct):
    """The served model, or one of its adapters."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    root: str  # the repository or folder, from which vLLM's clients load its tokenizer
    parent: str | None = None  # of an adapter: the base model


class ModelList(Struct):
    """The served model, under each of its names, and its adapters."""

    object: Literal["list"]
    data: list[ModelCard]


class Probe(Struct):
    """The reply of a health check that has passed."""

    status: Literal["ok"]


class SglangLoad(Struct):
    """How many requests one replica is running and holding."""

    num_running_reqs: int
    num_waiting_reqs: int


class Loads(Struct):
    """The load of each replica."""

    loads: list[SglangLoad]


class Version(Struct):
    """The release of vLLM whose protocol this server speaks, and Sluice's own."""

    version: str
    sluice_version: str


class StatusRoutes:
    """The handlers of the probes, /v1/models, /v1/loads, /version and /metrics."""

    def __init__(self, model: ServedModel, router: Router, fleet: Fleet, metrics: Metrics) -> None:
        self._model = model
        self._router = router
        self._fleet = fleet
        self._metrics = metrics
        self._started = int(time.time())
        self._version = Version(VLLM_VERSION, importlib.metadata.version("sluice-llm"))

    async def models(self, request: Request) -> Response:
        """List the served model and its adapters."""
        cards = list(map(self._model_card, self._model.names))
        cards += [self._model_card(*one) for one in (await self._model.adapters.sources()).items()]
        return json_reply(ModelList("list", cards))

    async def model(self, request: Request) -> Response:
        """Describe the served model or an adapter."""
        if not (adapter := await self._model.find_adapter(name := request.path_params["name"])):
            return json_reply(self._model_card(name))
        return json_reply(self._model_card(adapter.name, adapter.source))

    async def live(self, request: Request) -> Response:
        """200 while this process answers."""
        return json_reply(Probe("ok"))

    async def health(self, request: Request) -> Response:
        """200 while a whole replica is up, even if it is paused or asleep."""
        await self._router.wait_for_replica()
        if not self._router.ready:
            raise ApiError("No replica is up.", status=503, code="not_ready")
        return json_reply(Probe("ok"))

    async def ready(self, request: Request) -> Response:
        """200 if a request sent now would run."""
        await self._router.check_ready()
        return json_reply(Probe("ok"))

    async def loads(self, request: Request) -> Response:
        """Each replica's requests, as SGLang reports them. slime waits for none after an abort."""
        replicas = self._fleet.statuses.values()
        return json_reply(
            Loads([SglangLoad(status.load.running, status.load.waiting) for status in replicas])
        )

    async def version(self, request: Request) -> Response:
        """vLLM's version, from which trainers tell what a server can do, and Sluice's."""
        return json_reply(self._version)

    async def metrics(self, request: Request) -> Response:
        """Prometheus metrics."""
        return Response(await self._metrics.text(), media_type=PROMETHEUS_TEXT)

    def _model_card(self, name: str, adapter_source: str | None = None) -> ModelCard:
        length, root = self._model.max_model_len, hub_name_or_folder(self._model.settings.model)
        parent = self._model.name if adapter_source else None
        return ModelCard(
            name, "model", self._started, "sluice", length, adapter_source or root, parent
        )
