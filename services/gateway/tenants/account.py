"""One request's dealings with its key: its cache salt, its rate limits, and what it used."""

from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.types import Scope

from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.rates import RateLimits, TooLargeForKey
from sluice.services.gateway.tenants.usage import UsageBook, UsageCounts
from sluice.shared.protocol.messages import BACKGROUND, SamplingParams

ACCOUNT = "sluice.account"  # its place in the ASGI scope
BATCH_SHARE = 0.5  # of a key's rate limits. The rest of each bucket is kept for live requests
OPEN_ENDED_TOKENS = 256  # reserved by a choice that sets no max_tokens, for as long as it runs


@dataclass(slots=True)
class Account:
    caller: Caller
    limits: RateLimits
    in_batch: bool = False
    book: UsageBook | None = None  # a batch's line has none: its usage is saved with its answer
    choices: int = 0
    used: UsageCounts = field(default_factory=UsageCounts)
    bills: list["Bill"] = field(default_factory=list)

    async def take(self, *, requests: int = 0, tokens: int = 0) -> None:
        """A batch's line waits here for reservations too, which spares it being read in vain."""
        reserved = self.reserved_by_key if self.in_batch else 0
        await self.limits.take(
            self.caller, requests=requests, tokens=tokens, share=self.share, reserved=reserved
        )

    @property
    def share(self) -> float:
        return BATCH_SHARE if self.in_batch else 1

    @property
    def reserved_by_key(self) -> int:
        """What a batch has reserved keeps no live request out."""
        reserved, key = self.limits.reserved, self.caller.id
        return reserved[key, False] + (reserved[key, True] if self.in_batch else 0)

    def reserve(self, tokens: int) -> None:
        self.limits.reserved[self.caller.id, self.in_batch] += tokens

    def charge(self, tally: UsageCounts) -> None:
        """To the usage, and its output to the rate limit, which took the prompt beforehand."""
        self.used += tally
        self.limits.owe(self.caller, tally.completion_tokens)
        if self.book:
            self.book.add(self.caller.id, tally)

    def close(self) -> UsageCounts | None:
        """Free what is still reserved. Return all that was charged."""
        while self.bills:
            self.bills.pop().close()
        return self.used if self.used.requests else None


class Bill:
    """Charges one job's tokens as they are made, and keeps those that it may yet make reserved."""

    def __init__(
        self, account: Account, job: Job, reply: Reply, params: list[SamplingParams]
    ) -> None:
        self._account = account
        self._reply = reply
        self._n = job.options.n
        self._prompts = [len(prompt) for prompt in job.prompts]
        self._group: RequestOutput | None = None
        self._charged = UsageCounts()
        self._reserved: list[int] = []  # by choice. Empty for a key with no token limit
        self._is_open_ended = job.options.max_tokens is None and not job.options.ignore_eos
        if account.caller.tokens_per_minute:
            self._reserved = [self._reservation(one) for one in params]
            account.reserve(sum(self._reserved))

    async def take_prompts(self) -> None:
        """Raise unless the job fits in what its key has left, but for its largest choice.

        So one choice may run a key into debt, and never has to stop short; many cannot.
        """
        account, reserved = self._account, self._reserved
        if not (limit := account.caller.tokens_per_minute):
            return
        prompts, total = self._prompts, sum(self._prompts) + sum(reserved)
        needed = total - max(prompts[at // self._n] + output for at, output in enumerate(reserved))
        if needed > limit:
            raise TooLargeForKey(limit, total, len(reserved), account.in_batch)
        await account.limits.take(
            account.caller,
            tokens=sum(prompts),
            share=account.share,
            needed=needed,
            reserved=account.reserved_by_key - sum(reserved),
        )

    def follow(self, group: RequestOutput) -> None:
        """Call this once each choice has its Watch."""
        self._group = group
        for generation in group.generations:
            assert generation.watch is not None
            generation.watch.on_count = self._count

    def close(self) -> None:
        self._account.reserve(-sum(self._reserved))
        self._reserved = []
        # A client that leaves pays for its prompt, once a scheduler has taken it.
        if (group := self._group) and group.unaccepted < self._n * len(self._prompts):
            status = group.error.status if group.error else 200
            if status < 500 and status != 429:
                self._charge_prompts()
        # A reply may state more: /generate counts the prompt for each of its choices.
        if usage := self._reply.usage():
            self._charge_prompts()
            cached, charged = usage.prompt_tokens_details.cached_tokens, self._charged
            rest = UsageCounts(
                prompt_tokens=max(usage.prompt_tokens - charged.prompt_tokens, 0),
                cached_tokens=max(cached - charged.cached_tokens, 0),
                completion_tokens=max(usage.completion_tokens - charged.completion_tokens, 0),
            )
            if rest != UsageCounts():
                self._charge(rest)

    def _reservation(self, params: SamplingParams) -> int:
        if self._is_open_ended:
            return min(params.max_tokens, max(params.min_tokens, OPEN_ENDED_TOKENS))
        return params.max_tokens

    def _count(self, watch: ChoiceObserver, new: int, last: bool) -> None:
        if self._reserved and (last or not self._is_open_ended):
            freed = self._reserved[watch.index] if last else min(new, self._reserved[watch.index])
            self._reserved[watch.index] -= freed
            self._account.reserve(-freed)
        assert self._group is not None
        if not new or (self._group.error and self._group.error.code == "queue_full"):
            return  # a request that is refused costs nothing, though some choices had begun
        self._charge_prompts()
        is_first = new == watch.tokens and watch.index % self._n == 0  # a prompt counts once
        self._charge(UsageCounts(cached_tokens=watch.cached * is_first, completion_tokens=new))

    def _charge_prompts(self) -> None:
        if not self._charged.requests:
            self._charge(UsageCounts(1, sum(self._prompts)))

    def _charge(self, tally: UsageCounts) -> None:
        self._charged += tally
        self._account.charge(tally)


async def admit(
    request: Request, job: Job, reply: Reply, params: list[SamplingParams]
) -> Bill | None:
    """Every job passes here on its way to a scheduler. An app with no guard has no accounts."""
    account: Account | None = request.scope.get(ACCOUNT)
    if account is None:
        return None
    account.bills.append(bill := Bill(account, job, reply, params))
    await bill.take_prompts()
    job.cache_salt = account.caller.salt + job.cache_salt
    job.tenant = account.caller.id
    if account.in_batch:
        job.priority = BACKGROUND
    account.choices = job.choices
    return bill


def tenant_of(scope: Scope) -> str:
    return scope[ACCOUNT].caller.id if ACCOUNT in scope else ""


def owner_of(request: Request) -> str:
    return request.scope[ACCOUNT].caller.id
