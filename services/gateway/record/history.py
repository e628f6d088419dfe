"""The last hour of the console's plots.

Every gateway makes each point, from the counters that all share, and the first to write it wins.
"""

import math
import time
from collections.abc import Iterable
from itertools import accumulate

import msgspec
import sqlalchemy as sql
from msgspec import Struct

from sluice.services.gateway.db.engine import read_transaction
from sluice.services.gateway.db.schema import HISTORY
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.telemetry import series
from sluice.services.gateway.telemetry.counters import Counters, Series, Totals

POINT_SECONDS = 2
KEPT_SECONDS = 3600
KEPT_POINTS = KEPT_SECONDS // POINT_SECONDS
ADD_POINT = sql.text("INSERT INTO history (at, point) VALUES (:at, :point) ON CONFLICT DO NOTHING")
DROP_POINTS = sql.text("DELETE FROM history WHERE at <= :at")


class Point(Struct):
    """The server's state at one time, and its rates and latencies since the point before."""

    at: int
    state: str
    output_tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    first_token_p50: float | None = None
    first_token_p99: float | None = None
    between_tokens_p50: float | None = None
    between_tokens_p99: float | None = None
    device_filled: float | None = None
    host_filled: float | None = None
    running: int | None = None
    waiting: int | None = None


class PointMaker:
    """Makes each point from the replicas' statuses and the growth of the shared counters."""

    def __init__(self, fleet: Fleet, counters: Counters) -> None:
        self._fleet = fleet
        self._counters = counters
        self._last: tuple[float, Totals] | None = None

    async def make(self, at: int, state: str) -> Point:
        point, last, self._last = Point(at, state), self._last, None
        if self._fleet.redis_problem is None:
            self._add_replicas(point)
            totals, now = await self._counters.flushed_totals(), time.monotonic()
            self._last = now, totals
            if last:
                _add_growth(point, totals, last[1], now - last[0])
        return point

    def _add_replicas(self, point: Point) -> None:
        statuses = self._fleet.statuses.values()
        point.running = sum(status.load.running for status in statuses)
        point.waiting = sum(status.load.waiting for status in statuses)
        point.host_filled = _filled(status.stats.host_blocks for status in statuses)
        point.device_filled = _filled(
            (status.capacity.num_blocks, status.stats.used_blocks, status.stats.cached_blocks)
            for status in statuses
            if status.capacity and not status.control.sleeping
        )


def _filled(pools: Iterable[tuple[int, int, int]]) -> float | None:
    total, used, cached = map(sum, zip((0, 0, 0), *pools, strict=True))
    return round((used + cached) / total, 4) if total else None


def _add_growth(point: Point, now: Totals, then: Totals, seconds: float) -> None:
    growth = {key: now.get(key, 0) - then.get(key, 0) for key in now.keys() | then.keys()}
    if min(growth.values(), default=0) < 0:
        return  # Redis has started again, and the counters with it
    point.output_tokens_per_second, point.prompt_tokens_per_second = (
        round(growth.get((one.name,), 0) / seconds, 1)
        for one in (series.GENERATION_TOKENS, series.PROMPT_TOKENS)
    )
    point.first_token_p50, point.first_token_p99 = _quantiles(series.FIRST_TOKEN, growth)
    point.between_tokens_p50, point.between_tokens_p99 = _quantiles(series.BETWEEN_TOKENS, growth)


def _quantiles(histogram: Series, growth: Totals) -> list[float | None]:
    """The median and the 99th percentile, as Prometheus has them: linear within a bucket."""
    bounds = (0.0, *histogram.buckets)
    counts = [*accumulate(growth.get((histogram.name, str(bound)), 0) for bound in bounds)]
    if not counts[-1]:
        return [None, None]
    quantiles: list[float | None] = []
    for rank in (0.5 * counts[-1], 0.99 * counts[-1]):
        at = next(at for at, count in enumerate(counts) if count >= rank)
        low, high = bounds[at - 1 : at + 1]
        share = (rank - counts[at - 1]) / (counts[at] - counts[at - 1])
        quantiles.append(low if math.isinf(high) else round(low + (high - low) * share, 6))
    return quantiles


def write_points(connection: sql.Connection, points: list[Point]) -> None:
    """Add the points that no gateway has written. The caller holds the record's lock."""
    rows = [{"at": point.at, "point": msgspec.json.encode(point).decode()} for point in points]
    connection.execute(ADD_POINT, rows)
    connection.execute(DROP_POINTS, {"at": points[-1].at - KEPT_SECONDS})


def read_points(engine: sql.Engine, since: float) -> list[Point]:
    """The points of the last hour that are later than `since`, newest first."""
    is_wanted = HISTORY.c.at > int(max(since, time.time() - KEPT_SECONDS))
    query = sql.select(HISTORY.c.point).where(is_wanted).order_by(HISTORY.c.at.desc())
    with read_transaction(engine) as connection:
        return [msgspec.json.decode(text, type=Point) for text in connection.scalars(query)]
