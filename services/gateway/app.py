"""The HTTP routes."""

import asyncio
import importlib.metadata
import time

from fastapi import FastAPI, Request
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from sluice.services.gateway.bodies import (
    MAX_BODY_BYTES,
    BodyT,
    ChatBody,
    CompletionBody,
    parse_body,
)
from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.generation import Generation
from sluice.services.gateway.metrics import ReplicaMetrics
from sluice.services.gateway.model import ServedModel, output_budget
from sluice.services.gateway.replies import ChatReply, CompletionReply, Reply
from sluice.services.gateway.response import GenerationResponse
from sluice.services.gateway.router import Router
from sluice.shared.messages import Submit

INLINE_BODY_BYTES = 2**17  # a larger body is checked in a thread, to keep streams moving
PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Routes:
    def __init__(self, model: ServedModel, router: Router) -> None:
        self._model = model
        self._router = router
        self._started = int(time.time())
        self._version = importlib.metadata.version("sluice-llm")

    async def completions(self, request: Request) -> Response:
        return await self._generate(await _body_of(request, CompletionBody), CompletionReply)

    async def chat(self, request: Request) -> Response:
        return await self._generate(await _body_of(request, ChatBody), ChatReply)

    async def _generate(self, body: CompletionBody | ChatBody, kind: type[Reply]) -> Response:
        model, router = self._model, self._router
        model.check_name(body.model)
        prompt = await model.prompt_of(body)
        await router.wait_for_replica()
        replica = router.choose()
        assert replica.capacity is not None, "a ready replica has a worker"
        max_tokens = output_budget(body, len(prompt), replica.capacity.max_request_tokens)
        params = model.sampling.resolve(body, max_tokens)

        vocabulary = model.tokenizer.vocabulary
        reply = kind(body, prompt, model.name, vocabulary)
        submit = Submit(reply.id, router.link.gateway, prompt, params, body.cache_salt)
        token_bytes = (
            vocabulary.bytes_without_special if body.skip_special_tokens else vocabulary.token_bytes
        )
        generation = Generation(token_bytes, body.stop_strings, body.stream)
        return GenerationResponse(router, replica, submit, generation, reply)

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request) -> Response:
        self._model.check_name(request.path_params["name"])
        return JSONResponse(self._model_card())

    def _model_card(self) -> dict[str, object]:
        lengths = [s.capacity.max_model_len for s in self._router.replicas.values() if s.capacity]
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "sluice",
            "max_model_len": min(lengths, default=self._model.context_length),
        }

    async def live(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def health(self, request: Request) -> Response:
        await self._router.wait_for_replica()
        if not self._router.ready:
            raise ApiError("No replica is up.", status=503, code="not_ready")
        return JSONResponse({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        await self._router.wait_for_replica()
        self._router.choose()
        return JSONResponse({"status": "ok"})

    async def version(self, request: Request) -> Response:
        return JSONResponse({"version": self._version})

    async def metrics(self, request: Request) -> Response:
        text = generate_latest(ReplicaMetrics(self._model.name, self._router))
        return Response(text, media_type=PROMETHEUS_TEXT)


def create_app(model: ServedModel, router: Router) -> FastAPI:
    # msgspec parses the bodies, so FastAPI has no schema to publish and no arguments to solve.
    app = FastAPI(openapi_url=None)
    routes = Routes(model, router)
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/live", routes.live, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/ready", routes.ready, ["GET"])
    app.add_route("/version", routes.version, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _body_of(request: Request, kind: type[BodyT]) -> BodyT:
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                message = f"The body is larger than the limit of {MAX_BODY_BYTES} bytes."
                raise ApiError(message, status=413, code="body_too_large")
            chunks.append(chunk)
    except ClientDisconnect as error:
        raise ApiError("The client closed the connection.") from error
    data = b"".join(chunks)
    if size > INLINE_BODY_BYTES:
        return await asyncio.to_thread(parse_body, data, kind)
    return parse_body(data, kind)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError("Internal error. The server's log has the cause.", status=500).response()
