"""The first steps of every request: its path is made plain, and a browser's CORS is answered."""

import uuid
from collections.abc import Awaitable

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluice.services.gateway.http.limits import MAX_NAME_LENGTH
from sluice.services.gateway.http.raw_send import RawSendMiddleware
from sluice.shared.settings import Settings

PAGES = ("/console", "/docs")  # their links are relative, and would be wrong after a slash
EXPOSED_HEADERS = ("Retry-After", "X-Trace-Id")


def add_edge(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Wrap the app and its guards. A browser's preflight has no key, so it must come first."""
    if settings.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=EXPOSED_HEADERS,
        )
    if settings.enable_request_id_headers:
        app = RequestIdMiddleware(app)
    return RawSendMiddleware(PathMiddleware(app, settings.root_path))


class RequestIdMiddleware:
    """Gives a request an X-Request-Id if it has none, and puts it on the response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = MutableHeaders(scope=scope).setdefault("x-request-id", uuid.uuid4().hex)
        header = b"x-request-id", name[:MAX_NAME_LENGTH].encode("latin-1")

        def send_on(message: Message) -> Awaitable[None]:
            if "status" in message:
                message = {**message, "headers": [*message.get("headers", ()), header]}
            return send(message)

        await self._app(scope, receive, send_on)


class PathMiddleware:
    """Takes the root path and trailing slashes off a path, so that guards and routes see one form.

    A proxy may or may not have taken the root path off already.
    """

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path.startswith(f"{self._root_path}/"):
            path = path.removeprefix(self._root_path)
        plain = scope["path"] = path.rstrip("/") or "/"
        if plain in PAGES and plain != path:
            # A relative one, as a proxy may have changed the scheme, the host and the prefix.
            location = "../" * (len(path) - len(plain)) + plain.removeprefix("/")
            return await RedirectResponse(location)(scope, receive, send)
        await self._app(scope, receive, send)
