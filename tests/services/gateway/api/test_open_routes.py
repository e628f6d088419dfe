"""The routes that need no key cost little, however many callers ask at once."""

import asyncio

import httpx
import redis.asyncio

from sluice.services.gateway.http.openapi import Api
from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.telemetry import metrics
from sluice.services.gateway.telemetry.counters import Counters
from sluice.services.gateway.telemetry.series import PROMPT_TOKENS


def test_the_openapi_schema_is_encoded_once(monkeypatch):
    app, calls = Api(), []
    monkeypatch.setattr(app, "openapi", lambda: calls.append(1) or {"openapi": "3.1.0"})

    async def get_thrice():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return [(await http.get("/openapi.json")).json() for _ in range(3)]

    assert asyncio.run(get_thrice()) == [{"openapi": "3.1.0"}] * 3
    assert len(calls) == 1


def test_scrapes_share_a_rendering_that_began_after_they_came(redis_url, monkeypatch):
    renderings, render = [], metrics.generate_latest
    monkeypatch.setattr(metrics, "generate_latest", lambda s: renderings.append(1) or render(s))

    async def scrape():
        async with redis.asyncio.Redis.from_url(redis_url) as client:
            counters = Counters()
            source = metrics.Metrics("m", Fleet(), GatewayDrain(), counters, client)
            first = asyncio.create_task(source.text())
            await asyncio.sleep(0)
            counters.count(PROMPT_TOKENS, amount=7)
            texts = await asyncio.gather(*(source.text() for _ in range(50)))
            await first
            return texts

    for text in asyncio.run(scrape()):
        assert b'vllm:prompt_tokens_total{model_name="m"} 7.0' in text
    assert len(renderings) <= 2
