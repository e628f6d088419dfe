"""The table of inference routes, and the one shape of their errors."""

import importlib.metadata
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sluice.services.gateway.api.anthropic.body import CountBody, MessagesBody
from sluice.services.gateway.api.anthropic.reply import OutputMessage
from sluice.services.gateway.api.anthropic.routes import TokenCount, count_tokens, messages
from sluice.services.gateway.api.openai.chat import chat
from sluice.services.gateway.api.openai.chat_reply import ChatCompletion
from sluice.services.gateway.api.openai.completions import Completion, completions
from sluice.services.gateway.api.pooling.bodies import ClassifyBody, EmbeddingBody
from sluice.services.gateway.api.pooling.replies import ClassificationList, EmbeddingList
from sluice.services.gateway.api.pooling.routes import classify, embeddings
from sluice.services.gateway.api.responses.routes import ResponseRoutes
from sluice.services.gateway.api.responses.store import ResponseStore
from sluice.services.gateway.api.status import (
    Loads,
    ModelCard,
    ModelList,
    Probe,
    StatusRoutes,
    Version,
)
from sluice.services.gateway.api.tokens.sglang import (
    SglangBody,
    SglangGeneration,
    sglang_generate,
)
from sluice.services.gateway.api.tokens.tokenize import (
    DetokenizeBody,
    Detokenized,
    TokenizeBody,
    Tokens,
    detokenize,
    tokenize,
    tokenizer_info,
)
from sluice.services.gateway.api.tokens.vllm import (
    VllmBody,
    VllmGeneration,
    skyrl_generate,
    vllm_generate,
)
from sluice.services.gateway.console.page import add_console
from sluice.services.gateway.generation.submit import Submitter
from sluice.services.gateway.http.budgets import BudgetMiddleware, Budgets
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.openapi import Api, add_route
from sluice.services.gateway.inputs.openai_bodies import ChatBody, CompletionBody
from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.speech.pipeline import Pipeline
from sluice.services.gateway.speech.routes import add_speech

# A path, its handler, its body and its reply.
POST_ROUTES: list[tuple[str, Callable[..., Awaitable[Response]], Any, Any]] = [
    ("/v1/completions", completions, CompletionBody, Completion),
    ("/v1/chat/completions", chat, ChatBody, ChatCompletion),
    ("/v1/messages", messages, MessagesBody, OutputMessage),
    ("/v1/messages/count_tokens", count_tokens, CountBody, TokenCount),
    ("/v1/embeddings", embeddings, EmbeddingBody, EmbeddingList),
    ("/classify", classify, ClassifyBody, ClassificationList),
    ("/generate", sglang_generate, SglangBody, SglangGeneration | list[SglangGeneration]),
    ("/inference/v1/generate", vllm_generate, VllmBody, VllmGeneration),
    ("/skyrl/v1/generate", skyrl_generate, VllmBody, VllmGeneration),
    ("/tokenize", tokenize, TokenizeBody, Tokens),
    ("/detokenize", detokenize, DetokenizeBody, Detokenized),
]


def create_app(
    submitter: Submitter,
    status: StatusRoutes,
    pipeline: Pipeline | None,
    responses: ResponseStore,
    drain: GatewayDrain,
    budgets: Budgets,
) -> FastAPI:
    """Make the app with its inference routes, probes and console. Admin and batches add theirs."""
    app = Api(title="Sluice", version=importlib.metadata.version("sluice-llm"))
    for path, handler, body, reply in POST_ROUTES:
        parts = (submitter, pipeline) if handler is chat else (submitter,)
        add_route(app, "POST", path, partial(handler, *parts), body=body, reply=reply)
    for route in ResponseRoutes(submitter, responses).routes():
        add_route(app, route.method, route.path, route.handler, body=route.body, reply=route.reply)
    add_speech(app, pipeline, drain)
    add_route(app, "GET", "/tokenizer_info", tokenizer_info(submitter.model), reply=dict[str, Any])
    add_route(app, "GET", "/v1/models", status.models, reply=ModelList)
    add_route(app, "GET", "/v1/models/{name:path}", status.model, reply=ModelCard)
    add_route(app, "GET", "/live", status.live, reply=Probe)
    add_route(app, "GET", "/health", status.health, reply=Probe)
    add_route(app, "GET", "/health_generate", status.health, reply=Probe)  # SGLang's name
    add_route(app, "GET", "/v1/loads", status.loads, reply=Loads)
    add_route(app, "GET", "/ready", status.ready, reply=Probe)
    add_route(app, "GET", "/version", status.version, reply=Version)
    add_route(app, "GET", "/metrics", status.metrics, reply=str)
    add_console(app)
    app.add_middleware(BudgetMiddleware, budgets)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError("Internal error. The server's log has the cause.", status=500).response()
