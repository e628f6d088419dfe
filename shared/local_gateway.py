"""Asking a gateway on this machine for a probe, with TLS if it has that."""

import contextlib
import http.client
import ssl

from sluice.shared.settings import Settings


def status_of(settings: Settings, host: str, port: int, path: str, seconds: float) -> int:
    """GET a path, and return the status. Raises OSError or HTTPException if nothing answers."""
    # http.client, unlike urllib, ignores proxy variables.
    connection = http.client.HTTPConnection(host, port, timeout=seconds)
    if settings.ssl_certfile:
        # The certificate is for the server's public name, and a probe sends no secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=seconds, context=context)
    with contextlib.closing(connection):
        connection.request("GET", path)
        return connection.getresponse().status
