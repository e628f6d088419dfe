"""Rate limits on a real Redis. Each RateLimits stands for a gateway."""

import asyncio

import pytest

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.callers import Caller
from sluice.services.gateway.tenants.rates import RateLimited, RateLimits
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect, connect_async
from tests.support import running_redis


async def passes(limits, caller, **amounts):
    try:
        await limits.take(caller, **amounts)
    except RateLimited:
        return False
    return True


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_gateways_at_once_admit_the_limit_between_them(redis_url, limit):
    async def burst():
        gateways = [RateLimits(connect_async(redis_url)) for _ in range(3)]
        callers = [Caller(name, requests_per_minute=limit) for name in "ab"]
        calls = (passes(g, c, requests=1) for c in callers for g in gateways for _ in range(100))
        verdicts = await asyncio.gather(*calls)
        return sum(verdicts[:300]), sum(verdicts[300:])

    assert asyncio.run(burst()) == (limit, limit)


def test_output_goes_into_debt_and_a_refusal_takes_nothing_and_says_how_long(redis_url):
    async def spend():
        limits, caller = RateLimits(connect_async(redis_url)), Caller("a", "", 2, 60)
        await limits.take(caller, requests=1, tokens=50)
        limits.owe(caller, 1010)
        for _ in range(3):
            with pytest.raises(RateLimited, match="60 tokens a minute") as refusal:
                await limits.take(caller, requests=1, tokens=500)
        return refusal.value.response()

    assert 940 < int(asyncio.run(spend()).headers["Retry-After"]) <= 1000


def test_a_bucket_refills(redis_url):
    async def spend():
        limits, caller = RateLimits(connect_async(redis_url)), Caller("a", "", None, 6000)
        await limits.take(caller, tokens=6400)
        with pytest.raises(RateLimited) as refusal:
            await limits.take(caller, tokens=1)
        await asyncio.sleep(refusal.value.seconds + 0.01)
        await limits.take(caller, tokens=1)

    asyncio.run(spend())


def test_batches_leave_half_of_a_bucket_to_live_requests(redis_url):
    async def spend():
        limits, caller = RateLimits(connect_async(redis_url)), Caller("a", requests_per_minute=4)
        shares = [0.5] * 3 + [1] * 3
        return [await passes(limits, caller, requests=1, share=share) for share in shares]

    assert asyncio.run(spend()) == [True, True, False, True, True, False]


def test_a_redis_that_restarts_empty_learns_the_buckets_and_the_debts_again(tmp_path):
    path, a, b = tmp_path / "redis.sock", Caller("a", "", 1), Caller("b", "", None, 1)

    async def spend():
        with running_redis(path) as url:
            first, second = RateLimits(connect_async(url)), RateLimits(connect_async(url))
            await first.take(a, requests=1)
        first.owe(b, 100)
        with pytest.raises(ApiError, match="lost its Redis"):
            await first.take(b)
        await first.take(Caller("no limits"), requests=1)
        with running_redis(path):
            telling, client = asyncio.create_task(first.keep_redis_told()), connect(url)
            async with asyncio.timeout(30):
                while client.exists(redis_keys.rate_limits("a"), redis_keys.rate_limits("b")) < 2:
                    await asyncio.sleep(0.02)
            first.close()
            await telling
            return await passes(second, a, requests=1), await passes(second, b)

    assert asyncio.run(spend()) == (False, False)
