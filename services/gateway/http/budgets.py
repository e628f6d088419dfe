"""What all the requests in a gateway may hold together, shared so that no caller can take it all.

A caller may hold only some multiple of what is still free (a switch shares its buffer among ports
in this way). So a lone caller gets most of a budget, and whoever comes next still finds room.
"""

import logging
import resource
import time
from collections import Counter

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.shared.cgroups import memory_limit

log = logging.getLogger(__name__)

CLAIM = "sluice.claim"  # its place in the ASGI scope
KEY_ID = "sluice.key"  # in the scope of an API call: the id of its key, or "" if it has none
# Set in the scope of a counted request or an admin's call: its connection makes room for no other.
PROTECTED = "sluice.protected"
# The multiples of what is free. Output may go on growing once new requests are refused.
NEW_MEMORY, GROWING_MEMORY, NEW_REQUESTS = 2, 8, 16
LOG_SECONDS = 10
SPARE_FILES = 128  # at least; for Redis, the database, uploads and grammar checkers


def connection_limit() -> int:
    """The most connections that this process keeps open, given its limit on open files."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files == resource.RLIM_INFINITY:
        return limits.MAX_CONNECTIONS
    return min(limits.MAX_CONNECTIONS, max(files - max(SPARE_FILES, files // 8), files // 2))


def memory_budget() -> int:
    total = psutil.virtual_memory().total
    share = int(min(total, memory_limit() or total) * limits.MEMORY_BUDGET_SHARE)
    return max(limits.MIN_MEMORY_BUDGET, share)


def caller_of(scope: Scope) -> str:
    """The id of a request's key, or else its client's address."""
    return scope.get(KEY_ID) or (scope.get("client") or ("",))[0]


class SharedBudget:
    """An amount of bytes, or of open requests, of which each caller may hold only a part."""

    def __init__(self, size: int, unit: str) -> None:
        self.free = self._size = size
        self._unit = unit
        self._held = Counter[str]()
        self._logged_at = -float(LOG_SECONDS)

    def take(self, caller: str, amount: int, multiple: int) -> None:
        """Raise a 429 if the caller would hold more than `multiple` times what is left."""
        held = self._held[caller]
        if held + amount > multiple * (self.free - amount):
            state = f"{held} of the gateway's {self._size} {self._unit}, and {self.free} are free"
            if time.monotonic() - self._logged_at >= LOG_SECONDS:
                log.warning("Requests from %s are refused. It holds %s.", caller, state)
                self._logged_at = time.monotonic()
            problem = f"This caller holds {state}. Try again when some of its requests have ended."
            raise ApiError(problem, status=429, code="over_budget")
        self._held[caller] += amount
        self.free -= amount

    def give_back(self, caller: str, amount: int) -> None:
        self.free += amount
        self._held[caller] -= amount
        if not self._held[caller]:
            del self._held[caller]


class Claim:
    """One request's part of the budgets, until its response has been sent."""

    def __init__(
        self, memory: SharedBudget, requests: SharedBudget, caller: str, max_body_bytes: int
    ) -> None:
        self.bytes = 0
        self.max_body_bytes = max_body_bytes
        self._memory = memory
        self._requests = requests
        self._caller = caller
        self._is_counted = False

    def count_request(self) -> None:
        self._requests.take(self._caller, 1, NEW_REQUESTS)
        self._is_counted = True

    def raise_to(self, size: int, multiple: int = NEW_MEMORY) -> None:
        if size > self.bytes:
            self._memory.take(self._caller, size - self.bytes, multiple)
            self.bytes = size

    def release(self) -> None:
        self._memory.give_back(self._caller, self.bytes)
        self._requests.give_back(self._caller, self._is_counted)


class Budgets:
    """A gateway's budgets of memory and of open requests, for live requests and batch lines."""

    def __init__(self, takes_images: bool = False) -> None:
        self._body = limits.MAX_BODY_BYTES_WITH_IMAGES if takes_images else limits.MAX_BODY_BYTES
        self._memory = SharedBudget(memory_budget(), "bytes")
        # The other connections are for probes, admin calls and requests that are still arriving.
        self._requests = SharedBudget(connection_limit() * 7 // 8, "open requests")

    def claim(self, caller: str) -> Claim:
        """Open an empty claim, which the caller must release."""
        return Claim(self._memory, self._requests, caller, self._body)


class BudgetMiddleware:
    """Gives a Claim to each POST from an API caller. Admin calls need none."""

    def __init__(self, app: ASGIApp, budgets: Budgets) -> None:
        self._app = app
        self._budgets = budgets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or KEY_ID not in scope:
            return await self._app(scope, receive, send)
        claim = scope[CLAIM] = self._budgets.claim(caller_of(scope))
        try:
            await self._app(scope, receive, send)
        finally:
            claim.release()
