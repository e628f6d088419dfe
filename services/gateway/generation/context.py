"""Who a generation request is from, in one form for an HTTP request and for a batch's line."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request

from sluice.services.gateway.http.body import wait_for_disconnect
from sluice.services.gateway.http.budgets import CLAIM, Claim
from sluice.services.gateway.tenants.account import Account, account_of


@dataclass(slots=True)
class RequestContext:
    """What preparing and submitting a request need to know, besides its body."""

    account: Account
    claim: Claim  # on the gateway's memory
    name: str  # its X-Request-Id, or its batch's id. An admin can abort it by that
    disconnected: Callable[[], Awaitable[None]]  # returns once the client has gone

    @property
    def tenant(self) -> str:
        """The id of the caller's key."""
        return self.account.caller.id


def context_of(request: Request) -> RequestContext:
    name = request.headers.get("x-request-id", "")
    disconnected = partial(wait_for_disconnect, request.receive)
    return RequestContext(account_of(request), request.scope[CLAIM], name, disconnected)
