"""Authentication: the middleware for API keys, and the guard of the admin routes.

An API key never grants admin.
"""

import asyncio
import functools
import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sluice.services.gateway.console.page import FILES as CONSOLE_FILES
from sluice.services.gateway.http.budgets import PROTECTED
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.hosts import AllowedHosts, is_loopback, parse_address
from sluice.services.gateway.http.openapi import DOCS_FILES, Handler
from sluice.services.gateway.tenants.callers import ADMIN_KEY, NO_KEY
from sluice.services.gateway.tenants.keyring import Keyring
from sluice.services.gateway.tenants.tenants import Tenants
from sluice.shared.settings import Settings, split_list

OPEN_PATHS = {
    "/live",
    "/health",
    "/health_generate",
    "/ready",
    "/metrics",
    *CONSOLE_FILES,
    "/docs",
    *DOCS_FILES,
    "/openapi.json",
}
STORAGE_PATHS = ("/v1/files", "/v1/batches")


class AdminGuard:
    """Lets in the admin key, a trusted network, or anyone on a loopback server with no keys."""

    def __init__(self, settings: Settings, bound_to: str, keyring: Keyring) -> None:
        self._settings = settings
        self._keyring = keyring
        self._trusted = [
            ipaddress.ip_network(network, strict=False)
            for network in split_list(settings.admin_trusted_networks)
        ]
        self._hosts = AllowedHosts(settings)
        self._may_be_open = not settings.admin_key and is_loopback(bound_to)

    def around(self, handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(request: Request) -> Response:
            peer = request.client.host if request.client else None
            await self._keyring.learn_of(_token(request.headers, self._keyring))
            # In a thread, as finding this machine's name may ask a name server.
            if refusal := await asyncio.to_thread(self.refusal, request.headers, peer):
                return _response(refusal)
            request.scope[PROTECTED] = True
            return await handler(request)

        return guarded

    def refusal(self, headers: Headers, peer: str | None) -> ApiError | None:
        """The error for a call that may not pass, or None. `peer` is the socket's own address."""
        host, settings = headers.get("host", ""), self._settings
        if self._hosts.is_foreign_origin(headers.get("origin"), host):
            return _forbidden(
                "Admin routes take no calls from the pages of an origin not in --allowed-hosts."
            )
        caller = self._keyring.find(_token(headers, self._keyring))
        if caller and caller.id == ADMIN_KEY:
            return None
        address = parse_address(peer or "")
        is_open = self._may_be_open and not self._keyring.is_needed
        if is_open or (address and any(address in network for network in self._trusted)):
            return None if self._hosts.allows(host) else _foreign("Host")
        if caller:
            return _forbidden("An API key does not work for admin routes. They need --admin-key.")
        if settings.admin_key:
            return _unauthorized("admin key")
        return _forbidden(
            "Admin routes are off. Start the server with --admin-key or --admin-trusted-networks."
        )


class KeyGuard:
    """The middleware that checks a request's API key and opens its account.

    Probes, the console and admin routes need no API key, and get no account.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        bound_to: str,
        admin_paths: Collection[str],
        tenants: Tenants,
    ) -> None:
        self._app = app
        self._tenants = tenants
        self._keyring = tenants.keyring
        self._exempt = {*OPEN_PATHS, *admin_paths}
        self._hosts = AllowedHosts(settings)
        self._origins = settings.allowed_origins
        self._is_public = not is_loopback(bound_to)
        self._has_admin_key = bool(settings.admin_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        token = _token(headers, self._keyring)
        if path in self._exempt or path.startswith("/admin/"):
            is_keyless = not self._keyring.is_needed and not self._keyring.find(token)
            if is_keyless and (refusal := await self._keyless_refusal(scope, headers)):
                return await _response(refusal)(scope, receive, send)
            return await self._app(scope, receive, send)
        try:
            if (caller := await self._keyring.identify(token)) is None:
                raise _unauthorized("API key")
            if caller.id == NO_KEY and (refusal := await self._keyless_refusal(scope, headers)):
                raise refusal
            account = await self._tenants.open_account(caller, scope)
        except ApiError as error:
            return await _response(error)(scope, receive, send)
        try:
            await self._app(scope, receive, send)
        finally:
            account.close()

    async def _keyless_refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        """Keep web pages from a loopback server, and strangers from a public server's files."""
        is_storage = scope["path"].startswith(STORAGE_PATHS)
        if self._is_public:
            if not is_storage:
                return None
            if self._has_admin_key:
                return _unauthorized("key that files and batches need on a public address")
            if not is_loopback((scope.get("client") or [""])[0]):
                return _forbidden(
                    "From another machine, files and batches need a key. Start the server with "
                    "--api-key, or run `sluice keys create`."
                )
        host = headers.get("host", "localhost")  # a browser always sends one
        origin = headers.get("origin")
        is_allowed = origin in self._origins or ("*" in self._origins and not is_storage)
        if not is_allowed and self._hosts.is_foreign_origin(origin, host):
            return _foreign("Origin", " To let that site's pages in, name it in --allowed-origins.")
        if self._hosts.is_listed(host) or await asyncio.to_thread(self._hosts.allows, host):
            return None
        return _foreign("Host")


def _token(headers: Headers, keyring: Keyring) -> bytes:
    """The bytes of a request's key. Anthropic's clients may send two, of which one is stale."""
    scheme, _, text = headers.get("authorization", "").partition(" ")
    bearer = text.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    other = headers.get("x-api-key", "").strip().encode("latin-1")
    if bearer and other and not keyring.find(bearer) and keyring.find(other):
        return other
    return bearer or other


def _foreign(header: str, advice: str = "") -> ApiError:
    return _forbidden(
        f"A call with no key is refused if its {header} header names another site, as a web page "
        f"may have sent it. To call the server by that name, add it to --allowed-hosts.{advice}"
    )


def _forbidden(message: str) -> ApiError:
    return ApiError(message, status=403, code="forbidden")


def _unauthorized(key: str) -> ApiError:
    message = f"The {key} is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return ApiError(message, status=401, code="invalid_api_key")


def _response(error: ApiError) -> Response:
    response = error.response()
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
