"""Rate limits, which all gateways share through Redis.

A limit is a bucket that holds a minute's worth and refills evenly. It is kept as one number, the
time at which it will be full again. That only ever rises, so each gateway sends the last that it
saw with every call, the larger one wins, and a Redis that has restarted empty learns them again.

Beside the bucket, each gateway counts the tokens that a key's running requests have reserved: those
that they may yet make. They are kept from the key's new requests, and charged only once made.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import redis.asyncio
from starlette.responses import Response

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.keyring import wait_for
from sluice.shared.bus import redis_keys

MINUTE = 60.0
REMIND_SECONDS = 1
MAX_CONNECTIONS = 8
NEVER = 1e300  # a depth at which nothing is refused

# For requests, then for tokens, in seconds of refilling: when it is full as last seen; what is
# owed whatever the answer; what this call takes; and how empty it may be found.
TAKE = """
local clock = redis.call('TIME')
local now, full, wait, short = clock[1] + clock[2] / 1e6, {}, 0, 0
for i = 1, 2 do
  local at = 4 * (i - 1)
  full[i] = math.max(tonumber(redis.call('HGET', KEYS[1], i) or 0), tonumber(ARGV[at + 1]), now)
  full[i] = full[i] + ARGV[at + 2]
  local over = full[i] - now - ARGV[at + 4]
  if over > wait then wait, short = over, i end
end
for i = 1, 2 do
  if short == 0 then full[i] = full[i] + ARGV[4 * (i - 1) + 3] end
end
local left = math.max(full[1], full[2]) - now
local requests, tokens = string.format('%.17g', full[1]), string.format('%.17g', full[2])
redis.call('HSET', KEYS[1], 1, requests, 2, tokens)
redis.call('EXPIRE', KEYS[1], math.ceil(left) + 1)
return {short, tostring(wait), tostring(left), requests, tokens}
"""


class RateLimited(ApiError):
    """The 429 for a key that is over its limit, with Retry-After."""

    def __init__(self, limit: int | None, what: str, seconds: float, reserved: int = 0) -> None:
        self.seconds = seconds
        held = f", and its running requests have reserved {reserved}" if reserved else ""
        problem = (
            f"This key may use {limit} {what} a minute{held}. Try again in {math.ceil(seconds)} s."
        )
        super().__init__(problem, status=429, code="rate_limit_exceeded")

    def response(self) -> Response:
        response = super().response()
        response.headers["Retry-After"] = str(math.ceil(self.seconds))
        return response


class TooLargeForKey(ApiError):
    """The error for a request that exceeds its key's whole token limit.

    No wait would help. A batch tries a 429 again, so its line gets 400.
    """

    def __init__(self, limit: int, tokens: int, choices: int, in_batch: bool) -> None:
        problem = (
            f"This key may use {limit} tokens a minute, and the request's {choices} choices may "
            f"take {tokens}. Lower n or max_tokens, or split the request."
        )
        super().__init__(problem, status=400 if in_batch else 429, code="rate_limit_exceeded")

    def response(self) -> Response:
        response = super().response()
        response.headers["X-Should-Retry"] = "false"  # which OpenAI's clients follow
        return response


@dataclass
class Buckets:
    """A key's request bucket and token bucket, as this gateway last saw them."""

    caller: Caller
    requests_full_at: float = 0  # by Redis's clock
    tokens_full_at: float = 0
    both_full_at: float = 0  # by this process's
    owed_tokens: int = 0  # of output, which Redis has not been told of


class RateLimits:
    """Each key's token buckets for requests and tokens a minute, kept in Redis."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._script: Any = client.register_script(TAKE)
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._buckets: dict[str, Buckets] = {}
        self.reserved: Counter[tuple[str, bool]] = Counter()  # by key, and whether in a batch
        self._owing = asyncio.Event()
        self._closing = False

    async def take(
        self,
        caller: Caller,
        *,
        requests: int = 0,
        tokens: int = 0,
        share: float = 1,
        needed: int = 0,
        reserved: int = 0,
    ) -> None:
        """Raise RateLimited, and take nothing, if `share` of either bucket is used up.

        Of that share, `needed` tokens must be left beside those that running requests have
        `reserved`. More may be taken, as a debt that later requests wait out.
        """
        if not (caller.requests_per_minute or caller.tokens_per_minute):
            return
        state, tpm = self._buckets_of(caller), caller.tokens_per_minute
        a_token, depth = MINUTE / tpm if tpm else 0, MINUTE * share
        token_depth = max(depth - needed * a_token, 0) - reserved * a_token
        short, wait = await self._take(state, requests, tokens, depth, token_depth)
        if short == 1:
            raise RateLimited(caller.requests_per_minute, "requests", wait)
        if short:  # a running request may end at any moment, and well short of its reservation
            wait = max(wait - reserved * a_token, 1) if reserved else wait
            raise RateLimited(tpm, "tokens", wait, reserved)

    def owe(self, caller: Caller, tokens: int) -> None:
        if caller.tokens_per_minute and tokens:
            self._buckets_of(caller).owed_tokens += tokens
            self._owing.set()

    async def keep_redis_told(self) -> None:
        """Send Redis the tokens owed and the buckets' state, until one round after `close`."""
        reminded_at, last = 0.0, False
        while not last:
            await wait_for(self._owing, REMIND_SECONDS)
            self._owing.clear()
            now, last = time.monotonic(), self._closing
            if remind := now >= reminded_at + REMIND_SECONDS:
                reminded_at = now
            with contextlib.suppress(ApiError):
                for buckets in list(self._buckets.values()):
                    if buckets.owed_tokens or (remind and buckets.both_full_at > now):
                        await self._take(buckets, 0, 0, NEVER, NEVER)

    def close(self) -> None:
        self._closing = True
        self._owing.set()

    def _buckets_of(self, caller: Caller) -> Buckets:
        return self._buckets.setdefault(caller.id, Buckets(caller))

    async def _take(
        self, state: Buckets, requests: int, tokens: int, depth: float, token_depth: float
    ) -> tuple[int, float]:
        """Return which bucket is too empty (1 or 2, and 0 for neither), and for how long."""
        rpm, tpm = state.caller.requests_per_minute, state.caller.tokens_per_minute
        a_request, a_token = MINUTE / rpm if rpm else 0, MINUTE / tpm if tpm else 0
        # There must be room for this request, to within a margin for rounding.
        request_depth = max(depth - 0.999 * a_request, 0) if requests else NEVER
        async with self._connections:
            owed, state.owed_tokens = state.owed_tokens, 0
            arguments = [state.requests_full_at, 0, requests * a_request, request_depth]
            arguments += [state.tokens_full_at, owed * a_token, tokens * a_token, token_depth]
            try:
                reply = await self._script([redis_keys.rate_limits(state.caller.id)], arguments)
            except (redis.RedisError, OSError) as error:
                state.owed_tokens += owed
                problem = "The server lost its Redis."
                raise ApiError(problem, status=503, code="redis_lost") from error
        short, wait, left, requests_full_at, tokens_full_at = map(float, reply)
        state.requests_full_at = max(state.requests_full_at, requests_full_at)
        state.tokens_full_at = max(state.tokens_full_at, tokens_full_at)
        state.both_full_at = time.monotonic() + left
        return int(short), wait
