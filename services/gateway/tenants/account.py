"""One request's dealings with its key: its cache salt, its rate limits, and what it used."""

from dataclasses import dataclass, field

from starlette.requests import Request

from sluice.services.gateway.job import Job
from sluice.services.gateway.replies import Reply
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.rates import RateLimits
from sluice.services.gateway.tenants.usage import Tally
from sluice.shared.messages import BACKGROUND

ACCOUNT = "sluice.account"  # its place in the ASGI scope
BATCH_SHARE = 0.5  # of a key's rate limits. The rest of each bucket is kept for live requests


@dataclass(slots=True)
class Account:
    caller: Caller
    limits: RateLimits
    in_batch: bool = False
    choices: int = 0
    replies: list[Reply] = field(default_factory=list)

    async def take(self, *, requests: int = 0, tokens: int = 0) -> None:
        share = BATCH_SHARE if self.in_batch else 1
        await self.limits.take(self.caller, requests=requests, tokens=tokens, share=share)

    def close(self) -> Tally | None:
        """Charge for the output. Return the usage that the reply stated, or would have so far."""
        tally = None
        for usage in filter(None, (reply.usage() for reply in self.replies)):
            cached = usage.prompt_tokens_details.cached_tokens
            more = Tally(0, usage.prompt_tokens, cached, usage.completion_tokens)
            tally = (tally or Tally(requests=1)) + more
        self.replies.clear()
        if tally:
            self.limits.owe(self.caller, tally.completion_tokens)
        return tally


async def admit(request: Request, job: Job, reply: Reply) -> None:
    """Every job passes here on its way to a scheduler. An app with no guard has no accounts."""
    account: Account | None = request.scope.get(ACCOUNT)
    if account is None:
        return
    if account.caller.tokens_per_minute:
        await account.take(tokens=sum(map(len, job.prompts)))
    job.cache_salt = account.caller.salt + job.cache_salt
    job.tenant = account.caller.id
    if account.in_batch:
        job.priority = BACKGROUND
    account.choices = job.choices
    account.replies.append(reply)


def owner_of(request: Request) -> str:
    return request.scope[ACCOUNT].caller.id
