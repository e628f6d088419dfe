"""Where a picture's bytes come from: a data URL, or a host that the operator has allowed."""

import asyncio
import base64
import fnmatch
from collections.abc import Callable, Sequence
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from sluice.services.gateway.http import limits

REDIRECTS = (301, 302, 303, 307, 308)
URL_SAFE = bytes.maketrans(b"-_", b"+/")
HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}


class PictureError(Exception):
    """Says what is wrong with a picture, in words that follow "Image 1"."""


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    """Decode a data URL. Its media type is ignored, as clients often give a wrong one."""
    kind, _, payload = url.partition(",")
    data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    if kind.lower().endswith(";base64"):
        try:
            data = base64.b64decode(data.translate(URL_SAFE) + b"==")  # padding may be left out
        except ValueError as error:
            raise PictureError("is not valid base64.") from error
    _check_size(len(data))
    return data


async def fetch(address: str, allowed: Sequence[str], hold: Callable[[int], None]) -> bytes:
    """Download a picture, and tell `hold` of the bytes as they come.

    Every host on the way must be allowed, which is checked before its name is looked up.
    """
    try:
        if len(address) > limits.MAX_IMAGE_URL_LENGTH:
            raise ValueError("it is too long")
        url = _checked(URL(address), allowed)
        async with (
            asyncio.timeout(limits.IMAGE_FETCH_SECONDS),
            aiohttp.ClientSession(headers=HEADERS, auto_decompress=False) as session,
        ):
            for _ in range(limits.MAX_IMAGE_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in REDIRECTS or "Location" not in response.headers:
                        return await _body(response, hold)
                    url = _checked(url.join(URL(response.headers["Location"])), allowed)
    except TimeoutError as error:
        raise PictureError(f"did not arrive in {limits.IMAGE_FETCH_SECONDS} seconds.") from error
    except ValueError as error:
        raise PictureError("is neither a data URL nor a valid http or https URL.") from error
    except aiohttp.ClientError as error:
        raise PictureError(f"could not be fetched ({type(error).__name__}).") from error
    raise PictureError(f"is redirected more than {limits.MAX_IMAGE_REDIRECTS} times.")


def _checked(url: URL, allowed: Sequence[str]) -> URL:
    if url.scheme not in ("http", "https") or not (host := url.raw_host):
        raise PictureError("must be a data URL, or an http or https one. No local file is read.")
    host = f"[{host}]" if ":" in host else host
    patterns = [pattern.lower().replace("[", "[[]") for pattern in allowed]
    if not any(fnmatch.fnmatchcase(n, p) for n in (host, f"{host}:{url.port}") for p in patterns):
        raise PictureError(
            f"is on the host {host[:256]}, which is not in the server's --allowed-media-domains. "
            "Send it as a data URL."
        )
    return url


async def _body(response: aiohttp.ClientResponse, hold: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise PictureError(f"could not be fetched: its host answered {response.status}.")
    _check_size(response.content_length or 0)
    data = bytearray()
    async for chunk in response.content.iter_any():
        _check_size(len(data) + len(chunk))
        hold(len(chunk))
        data += chunk
    return bytes(data)


def _check_size(size: int) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        raise PictureError(f"is larger than the limit of {limits.MAX_IMAGE_BYTES} bytes.")
