"""Charges a generation request to its key: its prompts first, and its tokens as they are made."""

from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver
from sluice.services.gateway.tenants.account import Account
from sluice.services.gateway.tenants.rates import TooLargeForKey
from sluice.services.gateway.tenants.usage import UsageCounts
from sluice.shared.protocol.messages import ChoiceParams

OPEN_ENDED_TOKENS = 256  # reserved by a choice that sets no max_tokens, for as long as it runs


class Bill:
    """Charges one job's tokens as they are made, and keeps those that it may yet make reserved."""

    def __init__(
        self, account: Account, job: Job, reply: Reply, params: list[ChoiceParams]
    ) -> None:
        account.on_close.append(self.close)
        self._account = account
        self._reply = reply
        self._n = job.options.n
        self._prompts = [len(prompt) for prompt in job.prompts]
        self._output: JobOutput | None = None
        self._charged = UsageCounts()
        self._reserved: list[int] = []  # by choice. Empty for a key with no token limit
        self._is_open_ended = job.options.max_tokens is None and not job.options.ignore_eos
        if account.caller.tokens_per_minute:
            self._reserved = [self._reservation(one) for one in params]
            account.reserve(sum(self._reserved))

    async def take_prompts(self) -> None:
        """Charge the prompts, or raise if the job passes what its key has left.

        The largest choice is not counted. So one choice may run a key into debt, and never has to
        stop short; many cannot.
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

    def follow(self, output: JobOutput, observers: list[ChoiceObserver]) -> None:
        """Charge the tokens that each choice's observer counts."""
        self._output = output
        for observer in observers:
            observer.on_count = self._count

    def close(self) -> None:
        """Free what is still reserved, and charge what the reply states beyond the count."""
        self._account.reserve(-sum(self._reserved))
        self._reserved = []
        # A client that leaves pays for its prompt, once a scheduler has taken it.
        if (output := self._output) and output.unaccepted < self._n * len(self._prompts):
            status = output.error.status if output.error else 200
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

    def _reservation(self, params: ChoiceParams) -> int:
        if self._is_open_ended:
            return min(params.max_tokens, max(params.min_tokens, OPEN_ENDED_TOKENS))
        return params.max_tokens

    def _count(self, observer: ChoiceObserver, new: int, last: bool) -> None:
        if self._reserved and (last or not self._is_open_ended):
            freed = (
                self._reserved[observer.index] if last else min(new, self._reserved[observer.index])
            )
            self._reserved[observer.index] -= freed
            self._account.reserve(-freed)
        assert self._output is not None
        if not new or (self._output.error and self._output.error.code == "queue_full"):
            return  # a request that is refused costs nothing, though some choices had begun
        self._charge_prompts()
        is_first = new == observer.tokens and observer.index % self._n == 0  # a prompt counts once
        self._charge(UsageCounts(cached_tokens=observer.cached * is_first, completion_tokens=new))

    def _charge_prompts(self) -> None:
        if not self._charged.requests:
            self._charge(UsageCounts(1, sum(self._prompts)))

    def _charge(self, used: UsageCounts) -> None:
        self._charged += used
        self._account.charge(used)
