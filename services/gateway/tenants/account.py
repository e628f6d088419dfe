"""One request's account with its key: its rate limits, its reservations, and what it used."""

from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.requests import Request

from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.rates import RateLimits
from sluice.services.gateway.tenants.usage import UsageBook, UsageCounts

ACCOUNT = "sluice.account"  # its place in the ASGI scope
BATCH_SHARE = 0.5  # of a key's rate limits. The rest of each bucket is kept for live requests


@dataclass(slots=True)
class Account:
    """Takes one request's share of its key's rate limits, and records its usage."""

    caller: Caller
    limits: RateLimits
    in_batch: bool = False
    book: UsageBook | None = None  # a batch's line has none: its usage is saved with its answer
    choices: int = 0
    used: UsageCounts = field(default_factory=UsageCounts)
    on_close: list[Callable[[], None]] = field(default_factory=list)  # each settles a bill

    async def take(self, *, requests: int = 0, tokens: int = 0) -> None:
        """Take from the key's limits, or raise a 429. A batch's line counts reservations too."""
        reserved = self.reserved_by_key if self.in_batch else 0
        await self.limits.take(
            self.caller, requests=requests, tokens=tokens, share=self.share, reserved=reserved
        )

    @property
    def share(self) -> float:
        return BATCH_SHARE if self.in_batch else 1

    @property
    def reserved_by_key(self) -> int:
        """The tokens that the key's requests have reserved. A batch's keep no live request out."""
        reserved, key = self.limits.reserved, self.caller.id
        return reserved[key, False] + (reserved[key, True] if self.in_batch else 0)

    def reserve(self, tokens: int) -> None:
        self.limits.reserved[self.caller.id, self.in_batch] += tokens

    def charge(self, used: UsageCounts) -> None:
        """Add to the key's usage, and charge the output to its limit.

        The prompt was taken before.
        """
        self.used += used
        self.limits.owe(self.caller, used.completion_tokens)
        if self.book:
            self.book.add(self.caller.id, used)

    def close(self) -> UsageCounts | None:
        """Free what is still reserved. Return all that was charged."""
        while self.on_close:
            self.on_close.pop()()
        return self.used if self.used.requests else None


def account_of(request: Request) -> Account:
    """The account that KeyGuard opened. Every route has one, but for probes and admin routes."""
    return request.scope[ACCOUNT]


def owner_of(request: Request) -> str:
    """The id of the key that a request came with."""
    return account_of(request).caller.id
