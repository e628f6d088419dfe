"""The OpenAPI schema and its page, made from the very types that parse bodies and write replies."""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib import resources
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from sluice.services.gateway.http.errors import ANTHROPIC_PATH, AnthropicErrorReply, ErrorReply
from sluice.services.gateway.http.streams import EarlyStartMiddleware

Json = dict[str, Any]
Handler = Callable[[Request], Awaitable[Response]]

JSON = "application/json"
SCRIPT, STYLE, ICON = "swagger-ui-bundle.js", "swagger-ui.css", "favicon.png"
DOCS_FILES = {f"/docs/{name}": name for name in (SCRIPT, STYLE, ICON)}
STREAM = "With `stream`, server-sent events: each holds a part of the reply, or an error."


@dataclass
class OpenApiOperation:
    """A route as the schema describes it."""

    method: str
    path: str
    description: str
    body: Any
    reply: Any


@dataclass
class MultipartForm:
    """A body that is multipart/form-data, with the fields of this type."""

    fields: Any


class Api(FastAPI):
    """The FastAPI app, with an OpenAPI schema that describes the routes that msgspec parses."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(docs_url=None, redoc_url=None, redirect_slashes=False, **settings)
        self.add_middleware(EarlyStartMiddleware)
        self.add_route("/docs", _send_page, include_in_schema=False)
        for path, name in DOCS_FILES.items():
            self.add_route(path, partial(_send_page_file, name), ["GET"], include_in_schema=False)
        self.operations: list[OpenApiOperation] = []
        self._encoded_schema = b""
        # Ahead of FastAPI's own route, which encodes the schema again for each caller.
        self.routes.insert(0, Route("/openapi.json", self._send_schema, include_in_schema=False))

    async def _send_schema(self, request: Request) -> Response:
        self._encoded_schema = self._encoded_schema or msgspec.json.encode(self.openapi())
        return Response(self._encoded_schema, media_type=JSON)

    def openapi(self) -> Json:
        if self.openapi_schema is None:
            _describe(super().openapi(), self.operations)
        assert self.openapi_schema is not None
        return self.openapi_schema


async def _send_page(request: Request) -> Response:
    """Send Swagger UI, with relative links: it needs no internet, and works under a prefix."""
    return get_swagger_ui_html(
        title="Sluice",
        openapi_url="./openapi.json",
        swagger_js_url=f"docs/{SCRIPT}",
        swagger_css_url=f"docs/{STYLE}",
        swagger_favicon_url=f"docs/{ICON}",
    )


async def _send_page_file(name: str, request: Request) -> Response:
    return FileResponse(str(resources.files("fastapi_offline") / "static" / name))


def add_route(
    app: FastAPI, method: str, path: str, handler: Handler, *, body: Any = None, reply: Any = Any
) -> None:
    """Add a route that its handler's docstring describes. A `str` reply is text; `bytes`, audio."""
    assert isinstance(app, Api)
    app.add_route(path, handler, [method], include_in_schema=False)
    description = inspect.getdoc(getattr(handler, "func", handler)) or ""
    app.operations.append(
        OpenApiOperation(method, path.replace(":path}", "}"), description, body, reply)
    )


def _describe(document: Json, operations: list[OpenApiOperation]) -> None:
    kinds = [ErrorReply, AnthropicErrorReply]
    kinds += [kind for o in operations for kind in (o.body, o.reply)]
    kinds = [kind.fields if isinstance(kind, MultipartForm) else kind for kind in kinds]
    (openai_error, anthropic_error, *schemas), components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(components)
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"key": []}]  # needed only if the server has a key
    for operation, body, reply in zip(operations, schemas[::2], schemas[1::2], strict=True):
        content: Json = {"text/plain" if operation.reply is str else JSON: {"schema": reply}}
        if operation.reply is bytes:
            content = {"audio/wav": {}, "audio/pcm": {}}
        error = anthropic_error if ANTHROPIC_PATH.match(operation.path) else openai_error
        entry: Json = {
            "summary": operation.description.partition("\n")[0],
            "description": operation.description,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", operation.path)
            ],
            "responses": {
                "200": {"description": "Done.", "content": content},
                "4XX": {"description": "Refused.", "content": {JSON: {"schema": error}}},
                "5XX": {"description": "Failed.", "content": {JSON: {"schema": error}}},
            },
        }
        if isinstance(operation.body, MultipartForm):
            form = {"multipart/form-data": {"schema": body}}
            entry["requestBody"] = {"required": True, "content": form}
        elif operation.body is not None:
            fields = _allow_nulls(body, components)
            required = bool(fields.get("required"))
            entry["requestBody"] = {"required": required, "content": {JSON: {"schema": body}}}
            if "stream" in fields["properties"]:
                content["text/event-stream"] = {"schema": {"description": STREAM}}
        document["paths"].setdefault(operation.path, {})[operation.method.lower()] = entry


def _allow_nulls(reference: Json, components: Json) -> Json:
    """Let each optional field of a body be null, as body.py does. Return the body's schema."""
    schema = components[reference["$ref"].rpartition("/")[2]]
    fields, null = schema["properties"], {"type": "null"}
    for name, field in fields.items():
        if name not in schema.get("required", ()) and null not in field.get("anyOf", [field]):
            if name == "sampling_params":
                _allow_nulls(field, components)
            default = {"default": field.pop("default")} if "default" in field else {}
            fields[name] = {"anyOf": [*field.get("anyOf", [field]), null], **default}
    return schema
