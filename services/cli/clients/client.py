"""What `chat`, `bench` and `admin` share: reaching a server, with clear errors."""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from sluice.shared.errors import SluiceError

CONNECT_TIMEOUT = 30
SILENCE_TIMEOUT = 3600  # a queued request on a CPU can wait long for its first token


@dataclass(frozen=True)
class Server:
    """The URL and the API key of a running server."""

    url: str  # without /v1
    api_key: str | None

    @classmethod
    def at(cls, url: str, api_key: str | None) -> Self:
        full = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(full)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise SluiceError(f"--url cannot be {url!r}. It should look like http://HOST:PORT.")
        if api_key and not api_key.isprintable():
            raise SluiceError("A key cannot hold a line break or another control character.")
        return cls(full.rstrip("/").removesuffix("/v1"), api_key)

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        """A session whose network failures come out as a SluiceError."""
        try:
            async with aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
                # A connection a request, as separate clients would make.
                connector=aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT),
            ) as http:
                yield http
        except aiohttp.ClientConnectorCertificateError as error:
            raise SluiceError(
                f"The certificate of {self.url} is not trusted. To trust it, set SSL_CERT_FILE to "
                f"its authority's PEM file. ({error.certificate_error})"
            ) from error
        except aiohttp.ClientConnectorError as error:
            raise SluiceError(
                f"Cannot reach {self.url}. Start a server with `sluice serve`, or check --url. "
                f"({error.strerror})"
            ) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SluiceError(f"The connection to {self.url} failed: {error}") from error

    async def call(self, path: str, body: dict[str, Any] | None) -> tuple[int, Any]:
        """POST the body, or GET if there is none. Return the status and the reply's JSON."""
        method = "GET" if body is None else "POST"
        async with (
            self.session() as http,
            http.request(method, self.url + path, json=body) as reply,
        ):
            await raise_if_refused(reply)
            try:
                return reply.status, json.loads(await reply.read())
            except ValueError as error:
                raise SluiceError(f"{reply.url} did not answer in JSON. Check --url.") from error

    async def first_model(self, http: aiohttp.ClientSession) -> str:
        async with http.get(f"{self.url}/v1/models") as reply:
            await raise_if_refused(reply)
            try:
                return json.loads(await reply.read())["data"][0]["id"]
            except (ValueError, LookupError, TypeError) as error:
                raise SluiceError(f"{reply.url} lists no model. Check --url.") from error


async def raise_if_refused(reply: aiohttp.ClientResponse) -> None:
    if reply.status in (200, 202):
        return
    text = await reply.text(errors="replace")
    try:
        reason = json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        reason = " ".join(text.split())[:200] or reply.reason
    raise SluiceError(f"{reply.url} answered {reply.status}: {reason}")


def read_event(line: bytes) -> dict[str, Any] | None:
    """The object on one line of an event stream, if it has one. An error event is raised."""
    if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
        return None
    try:
        event = json.loads(data)
        error = event.get("error")
    except (ValueError, AttributeError) as cause:
        raise SluiceError(f"The server sent an event that is not JSON: {data[:200]!r}") from cause
    if error:
        reason = error.get("message", error) if isinstance(error, dict) else error
        raise SluiceError(f"The server ended a request with an error: {reason}")
    return event
