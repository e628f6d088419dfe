"""Serving the console's files. They hold no data: the page calls the API, with the user's key."""

from functools import partial
from pathlib import Path

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import FileResponse, Response

STATIC = Path(__file__).with_name("static")
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    "/console" if file.name == "index.html" else f"/console/{file.name}": file
    for file in sorted(STATIC.iterdir())
    if file.suffix in TYPES
}
HEADERS = {
    # The browser itself then refuses another origin, an inline script, and a string used as HTML.
    "content-security-policy": "default-src 'self'; media-src blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_console(app: FastAPI) -> None:
    for path, file in FILES.items():
        app.add_route(path, partial(_send, file), ["GET"], include_in_schema=False)


async def _send(file: Path, request: Request) -> Response:
    return FileResponse(file, headers=HEADERS, media_type=TYPES[file.suffix])
