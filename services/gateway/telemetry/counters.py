"""Counters and histograms that all gateways add to, so a scrape of any one gives the whole.

Each gateway gathers its increments in memory, and adds them to one Redis hash twice a second.
The totals outlive a gateway. They start again with Redis, which Prometheus takes as a reset.
"""

import asyncio
import contextlib
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import redis.asyncio

from sluice.services.gateway.routing.scheduler_link import LINK_ERRORS
from sluice.shared.bus import redis_keys

FLUSH_INTERVAL = 0.5
PATIENCE_SECONDS = 1
SUM = "sum"  # a histogram's keys end in this, or in the upper bound of a bucket
ADD = "for i = 1, #ARGV, 2 do redis.call('HINCRBYFLOAT', KEYS[1], ARGV[i], ARGV[i + 1]) end"

Totals = dict[tuple[str, ...], float]  # by a series' name and the values of its labels


@dataclass(frozen=True)
class Series:
    """The name, help text and labels of a counter or a histogram."""

    name: str
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()  # a histogram's upper bounds, the last infinite
    known: tuple[str, ...] = ()  # values of its one label that are shown from the start, as 0


class Counters:
    """This gateway's increments, which it adds to the totals in Redis."""

    def __init__(self, gather: Callable[[], None] = lambda: None) -> None:
        """`gather` is called before each flush, to count what is too frequent to count singly."""
        self._gather = gather
        self._unsent: Totals = defaultdict(float)
        self._totals: Totals = {}  # as last read
        self._redis: Any = None
        self._closing = False

    def count(self, series: Series, *labels: str, amount: float = 1) -> None:
        """Add to a counter.

        No label may come from a client, or the hash would grow without bound.
        """
        self._unsent[series.name, *labels] += amount

    def observe(self, series: Series, value: float, *labels: str, times: int = 1) -> None:
        bound = series.buckets[bisect_left(series.buckets, value)]
        self._unsent[series.name, *labels, str(bound)] += times
        self._unsent[series.name, *labels, SUM] += value * times

    def observe_all(self, series: Series, values: Sequence[float]) -> None:
        """Observe many values, each for a fraction of what `observe` costs."""
        for index, count in Counter(map(partial(bisect_left, series.buckets), values)).items():
            self._unsent[series.name, str(series.buckets[index])] += count
        if values:
            self._unsent[series.name, SUM] += sum(values)

    async def totals(self) -> Totals:
        """Read all gateways' totals. While Redis is away, return those that were last read."""
        if self._redis is None:
            self._gather()
            return dict(self._unsent)
        await self._flush()
        return await self.flushed_totals()

    async def flushed_totals(self) -> Totals:
        """As `totals`, without what this gateway has counted since its last flush."""
        with contextlib.suppress(*LINK_ERRORS):
            async with asyncio.timeout(PATIENCE_SECONDS):
                found = await self._redis.hgetall(redis_keys.TALLY)
            self._totals = {tuple(k.decode().split("\t")): float(v) for k, v in found.items()}
        return self._totals

    @contextlib.asynccontextmanager
    async def shared(self, client: redis.asyncio.Redis) -> AsyncIterator[None]:
        self._redis = client
        flusher = asyncio.create_task(self._flush_forever())
        try:
            yield
        finally:
            self._closing = True  # redis-py can swallow a cancellation
            await self._flush()
            flusher.cancel()

    async def _flush_forever(self) -> None:
        while not self._closing:
            await sleep_until_next(FLUSH_INTERVAL)
            await self._flush()

    async def _flush(self) -> None:
        self._gather()
        sending, self._unsent = self._unsent, defaultdict(float)
        pairs = [part for key, amount in sending.items() for part in ("\t".join(key), amount)]
        try:
            if pairs:
                await asyncio.wait_for(
                    self._redis.eval(ADD, 1, redis_keys.TALLY, *pairs), PATIENCE_SECONDS
                )
        except TimeoutError:
            pass  # a Redis that is only slow will still add them
        except LINK_ERRORS:
            for key, amount in sending.items():
                self._unsent[key] += amount


async def sleep_until_next(period: float, offset: float = 0.0) -> None:
    """Sleep until `offset` past a multiple of `period`, so that all gateways keep in step."""
    early = period / 10  # a timer that fires a little early must not fire twice
    await asyncio.sleep(period - (time.time() - offset + early) % period + early)
