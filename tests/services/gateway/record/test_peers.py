"""A search of another gateway's memory, on a Redis that evicts."""

import asyncio
from unittest.mock import AsyncMock

from sluice.services.gateway.record.entries import RequestEntry, RequestFilter
from sluice.services.gateway.record.peers import Peers
from sluice.shared.bus import inboxes, redis_keys
from sluice.shared.bus.connection import connect, connect_async
from tests.support import running_redis

ENTRY = RequestEntry(1.0, 1.0, 1.0, "/generate", False, "no-key", "id", [], "", 200)


def test_a_question_and_its_answer_outlast_an_eviction_but_not_the_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr("sluice.services.gateway.record.peers.PATIENCE_SECONDS", 1)

    def lists_after_an_eviction():
        server.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
        server.ping()
        server.config_set("maxmemory", 0)
        return server.keys(redis_keys.record_inbox("*"))

    async def ask_a_stalled_gateway():
        client = connect_async(url)
        asking, stalled = (Peers(client, name, lambda _: [ENTRY]) for name in ("asking", "stalled"))
        monkeypatch.setattr(asking, "_others", AsyncMock(return_value=["stalled"]))
        assert await asking.ask(RequestFilter()) == []
        assert lists_after_an_eviction() == [redis_keys.record_inbox("stalled").encode()]
        await stalled.answer_one()
        await client.aclose()

    with running_redis(tmp_path / "redis.sock") as url, connect(url) as server:
        asyncio.run(ask_a_stalled_gateway())
        [answer] = lists_after_an_eviction()
        for _ in range(2):  # the first gives it its time
            inboxes.sweep(server, seconds=0)
        assert not server.exists(answer)
