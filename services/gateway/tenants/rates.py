"""Rate limits, which all gateways share through Redis.

A limit is a bucket that holds a minute's worth and refills evenly. It is kept as one number, the
time at which it will be full again. That only ever rises, so each gateway sends the last that it
saw with every call, the larger one wins, and a Redis that has restarted empty learns them again.
"""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any

import redis.asyncio
from starlette.responses import Response

from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.keyring import wait_for
from sluice.shared import keys

MINUTE = 60.0
REMIND_SECONDS = 1
MAX_CONNECTIONS = 8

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
    def __init__(self, limit: int | None, what: str, seconds: float) -> None:
        self.seconds = seconds
        problem = f"This key may use {limit} {what} a minute. Try again in {math.ceil(seconds)} s."
        super().__init__(problem, status=429, code="rate_limit_exceeded")

    def response(self) -> Response:
        response = super().response()
        response.headers["Retry-After"] = str(math.ceil(self.seconds))
        return response


@dataclass
class Buckets:
    """A key's two, as this gateway last saw them."""

    caller: Caller
    requests_full_at: float = 0  # by Redis's clock
    tokens_full_at: float = 0
    both_full_at: float = 0  # by this process's
    owed_tokens: int = 0  # of output, which Redis has not been told of


class RateLimits:
    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._script: Any = client.register_script(TAKE)
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._buckets: dict[str, Buckets] = {}
        self._owing = asyncio.Event()
        self._closing = False

    async def take(
        self, caller: Caller, *, requests: int = 0, tokens: int = 0, share: float = 1
    ) -> None:
        """Raise RateLimited, and take nothing, if `share` of either bucket is used up.

        Any tokens left are enough: an output's length is not known yet, so that bucket can go
        into debt, which later requests wait out.
        """
        if caller.requests_per_minute or caller.tokens_per_minute:
            await self._take(self._buckets_of(caller), requests, tokens, MINUTE * share)

    def owe(self, caller: Caller, tokens: int) -> None:
        if caller.tokens_per_minute and tokens:
            self._buckets_of(caller).owed_tokens += tokens
            self._owing.set()

    async def keep_redis_told(self) -> None:
        """Until `close`, which it outlasts by one round."""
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
                        await self._take(buckets, 0, 0, None)

    def close(self) -> None:
        self._closing = True
        self._owing.set()

    def _buckets_of(self, caller: Caller) -> Buckets:
        return self._buckets.setdefault(caller.id, Buckets(caller))

    async def _take(self, state: Buckets, requests: int, tokens: int, depth: float | None) -> None:
        """With no `depth`, nothing is refused."""
        rpm, tpm = state.caller.requests_per_minute, state.caller.tokens_per_minute
        a_request, a_token = MINUTE / rpm if rpm else 0, MINUTE / tpm if tpm else 0
        never = 1e300
        # There must be room for this request, to within a margin for rounding.
        request_depth = max(depth - 0.999 * a_request, 0) if depth and requests else never
        async with self._connections:
            owed, state.owed_tokens = state.owed_tokens, 0
            arguments = [state.requests_full_at, 0, requests * a_request, request_depth]
            arguments += [state.tokens_full_at, owed * a_token, tokens * a_token, depth or never]
            try:
                reply = await self._script([keys.rate_limits(state.caller.id)], arguments)
            except (redis.RedisError, OSError) as error:
                state.owed_tokens += owed
                problem = "The server lost its Redis."
                raise ApiError(problem, status=503, code="redis_lost") from error
        short, wait, left, requests_full_at, tokens_full_at = map(float, reply)
        state.requests_full_at = max(state.requests_full_at, requests_full_at)
        state.tokens_full_at = max(state.tokens_full_at, tokens_full_at)
        state.both_full_at = time.monotonic() + left
        if short:
            raise RateLimited(*((rpm, "requests") if short == 1 else (tpm, "tokens")), wait)
