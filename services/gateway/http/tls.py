"""TLS in front of a gateway's connections, under the same limits from their first byte."""

import asyncio
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.connections import Connection, Connections
from sluice.services.gateway.http.errors import ApiError
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

OWN_PROBES = (b"/live", b"/health")  # what the supervisor and `sluice probe` ask


def protocol_for(settings: Settings, pool: Connections) -> Callable[..., Any]:
    """What uvicorn calls for each new socket."""
    if not settings.ssl_certfile:
        return partial(Connection, pool)
    kind = CertifiedConnection if settings.ssl_cert_reqs == ssl.CERT_REQUIRED else Connection
    return partial(TlsLayer, _context(settings), partial(kind, pool))


class TlsLayer(SSLProtocol):
    """asyncio's TLS for one Connection, which counts as an idle one during the handshake.

    With uvicorn's own TLS, sockets that never finish theirs would be under no limit.
    """

    max_size = 2**15  # of each socket's read buffer

    def __init__(
        self, context: ssl.SSLContext, connect: Callable[..., Connection], **arguments: Any
    ) -> None:
        self._http = http = connect(**arguments)
        no_waiter: Any = None
        super().__init__(
            http.loop,
            http,
            context,
            no_waiter,
            server_side=True,
            ssl_handshake_timeout=limits.HEADER_SECONDS,
        )

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._http.connection_made(transport)  # and again, with TLS, after the handshake

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self._http.scheme == "http":
            self._http.connection_lost(None)


class CertifiedConnection(Connection):
    """Refuses a client that showed no certificate, except for this machine's own probes."""

    _is_certified = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._is_certified = bool(transport.get_extra_info("peercert"))
        super().connection_made(transport)

    def on_headers_complete(self) -> None:
        is_local = self.client and self.server and self.client[0] == self.server[0]
        if not (self._is_certified or (is_local and self.url in OWN_PROBES)):
            raise ApiError("This server needs a client certificate.", status=403, code="forbidden")
        super().on_headers_complete()


def _context(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # A bad certificate fails the handshake. A missing one is for CertifiedConnection to refuse.
    context.verify_mode = ssl.CERT_OPTIONAL if settings.ssl_cert_reqs else ssl.CERT_NONE
    flags = "--ssl-certfile and --ssl-keyfile (a PEM certificate and its key)"
    try:
        context.load_cert_chain(settings.ssl_certfile or "", settings.ssl_keyfile, _no_password)
        if settings.ssl_ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers:
            flags = "--ssl-ciphers"
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        raise SluiceError(f"Cannot use {flags}: {error}") from error
    return context


def _no_password() -> NoReturn:
    raise SluiceError("The key of --ssl-keyfile is encrypted. Decrypt it with `openssl pkey`.")
