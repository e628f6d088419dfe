"""Lets a stream write its events to the server's own `send`, past every middleware.

Each middleware wraps `send` to see the start of a response, and would cost a call for every token.
"""

from starlette.types import ASGIApp, Receive, Scope, Send

RAW_SEND = "sluice.send"  # its place in the ASGI scope


class RawSendMiddleware:
    """Keeps the server's `send` in the scope. It must be the outermost middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RAW_SEND] = send
        try:
            await self._app(scope, receive, send)
        finally:
            del scope[RAW_SEND]  # it holds the scope, and the cycle would wait for a collection


def raw_send(scope: Scope) -> Send:
    """The `send` for a response's body, once its start has passed through the middlewares."""
    return scope[RAW_SEND]
