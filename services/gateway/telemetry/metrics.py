"""Prometheus metrics. All come from Redis, so every gateway gives the same answer."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import redis.asyncio
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sluice.services.gateway.routing.drain import GatewayDrain
from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.scheduler_link import LINK_ERRORS
from sluice.services.gateway.telemetry import series
from sluice.services.gateway.telemetry.counters import (
    PATIENCE_SECONDS,
    SUM,
    Counters,
    Series,
    Totals,
)
from sluice.shared.bus import redis_keys
from sluice.shared.bus.gate import GateKeeper
from sluice.shared.protocol.control import Control, decode_control
from sluice.shared.protocol.messages import Capacity
from sluice.shared.protocol.status import ReplicaStatus

REST_SECONDS = 0.1  # between two renderings, each of which takes milliseconds of the event loop

Reading = tuple[str, str, Callable[[ReplicaStatus], float]]

# The `vllm:` names are those that existing dashboards and autoscalers read.
GAUGES: list[Reading] = [
    ("vllm:num_requests_running", "Requests that hold a row.", lambda s: s.load.running),
    ("vllm:num_requests_waiting", "Requests that wait for a row.", lambda s: s.load.waiting),
    (
        "vllm:kv_cache_usage_perc",
        "The share of KV blocks in use, from 0 to 1.",
        lambda s: s.stats.used_blocks / s.capacity.num_blocks if s.capacity else 0,
    ),
    (
        "sluice:host_cache_blocks",
        "Blocks that the host tier holds, in use or cached.",
        lambda s: sum(s.stats.host_blocks[1:]),
    ),
    ("sluice:replica_ready", "1 if the replica has a worker that answers.", lambda s: s.ready),
]
COUNTERS: list[Reading] = [
    (
        "vllm:num_preemptions_total",
        "Preemptions for rows or blocks.",
        lambda s: s.stats.preemptions,
    ),
    (
        "sluice:cache_lost_blocks_total",
        "Blocks that were evicted before the next tier had a copy.",
        lambda s: s.stats.lost_blocks,
    ),
    (
        "sluice:non_finite_logits_total",
        "Requests that failed because their logits were not finite.",
        lambda s: s.stats.non_finite,
    ),
    (
        "vllm:spec_decode_num_draft_tokens_total",
        "Drafts that were run.",
        lambda s: s.stats.drafts_run,
    ),
    (
        "vllm:spec_decode_num_accepted_tokens_total",
        "Drafts that were right.",
        lambda s: s.stats.drafts_kept,
    ),
    (
        "sluice:gpu_busy_seconds_total",
        "Time that the device ran steps.",
        lambda s: s.stats.gpu_time,
    ),
    (
        "sluice:gpu_starved_seconds_total",
        "Time that the device waited for a plan while there was work.",
        lambda s: s.stats.starved_time,
    ),
]
# Counters with one more label, whose name comes third.
Breakdown = tuple[str, str, str, Callable[[ReplicaStatus], Mapping[str, float]]]
BREAKDOWNS: list[Breakdown] = [
    (
        "sluice:transfers_total",
        "Transfers, by how they ended.",
        "outcome",
        lambda s: s.stats.outcomes,
    ),
    (
        "sluice:handoffs_total",
        "Handoffs taken, by how the KV came.",
        "way",
        lambda s: s.stats.handoffs,
    ),
    (
        "sluice:transfer_bytes_total",
        "Bytes moved between tiers.",
        "kind",
        lambda s: {kind: nbytes for kind, (nbytes, _) in s.stats.moved.items()},
    ),
    (
        "sluice:transfer_seconds_total",
        "Time that those copies took.",
        "kind",
        lambda s: {kind: seconds for kind, (_, seconds) in s.stats.moved.items()},
    ),
]
# From the control state and the number of transfers that are past the gate.
CONTROL: list[tuple[str, str, Callable[[Control, int], float]]] = [
    ("sluice:gate_open", "1 if transfers may start.", lambda c, _: c.gate_is_open),
    ("sluice:gate_inflight", "Transfers that are past the gate.", lambda _, count: count),
    ("sluice:gate_epoch", "Rises with each clear, update, sleep and start.", lambda c, _: c.epoch),
    ("sluice:paused", "1 while generation is paused.", lambda c, _: c.paused),
    ("sluice:sleeping", "1 while the model is asleep.", lambda c, _: bool(c.asleep)),
]


class ReplicaMetrics(Collector):
    """Collects each replica's gauges and counters from its status."""

    def __init__(self, model_name: str, fleet: Fleet) -> None:
        self._model_name = model_name
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        for kind, readings in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, description, read in readings:
                family = kind(name, description, labels=["model_name", "replica"])
                for status in self._fleet.statuses.values():
                    family.add_metric([self._model_name, status.replica], read(status))
                yield family
        for name, description, label, split in BREAKDOWNS:
            family = CounterMetricFamily(name, description, labels=["model_name", "replica", label])
            for status in self._fleet.statuses.values():
                for value, amount in split(status).items():
                    family.add_metric([self._model_name, status.replica, value], amount)
            yield family
        yield self._blocks()
        yield self._steps()
        yield self._pools()

    def _pools(self) -> Metric:
        """Each pool's size, in labels, where TRL reads how many rollouts to keep in flight."""
        labels = ["model_name", "replica", "block_size", "num_gpu_blocks", "kv_cache_size_tokens"]
        family = GaugeMetricFamily("vllm:cache_config_info", "The KV pool's size.", labels=labels)
        for status in self._fleet.statuses.values():
            if pool := status.capacity:
                sizes = pool.block_size, pool.num_blocks, _tokens_in(pool)
                family.add_metric([self._model_name, status.replica, *map(str, sizes)], 1)
        return family

    def _steps(self) -> Metric:
        name, description = "vllm:iteration_tokens_total", "Steps, and the tokens that they ran."
        family = HistogramMetricFamily(name, description, labels=["model_name", "replica"])
        for status in self._fleet.statuses.values():
            labels, stats = [self._model_name, status.replica], status.stats
            family.add_metric(labels, [("+Inf", stats.steps)], stats.step_tokens)
        return family

    def _blocks(self) -> Metric:
        labels = ["model_name", "replica", "tier", "state"]
        family = GaugeMetricFamily("sluice:cache_blocks", "Blocks of each tier.", labels=labels)
        for status in self._fleet.statuses.values():
            pool = (
                status.capacity.num_blocks if status.capacity and not status.control.sleeping else 0
            )
            device = pool, status.stats.used_blocks, status.stats.cached_blocks
            for tier, (total, used, cached) in (
                ("device", device),
                ("host", status.stats.host_blocks),
            ):
                counts = {"used": used, "cached": cached, "empty": max(total - used - cached, 0)}
                for state, count in counts.items():
                    family.add_metric([self._model_name, status.replica, tier, state], count)
        return family


def _tokens_in(pool: Capacity) -> int:
    """A pool's size in tokens. With windows, as vLLM counts: in requests that fill the context."""
    if not pool.window_groups:
        return pool.num_blocks * pool.block_size
    return pool.num_blocks * pool.max_model_len // pool.blocks_for(pool.max_model_len)


class Scrape(Collector):
    """The families of one scrape, in the form that prometheus_client writes."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    """Writes the reply to /metrics: the gateways' counters, the control state and the replicas'."""

    def __init__(
        self,
        model_name: str,
        fleet: Fleet,
        drain: GatewayDrain,
        counters: Counters,
        client: redis.asyncio.Redis,
    ) -> None:
        self._drain = drain
        self._model_name = model_name
        self._fleet = fleet
        self._counters = counters
        self._redis: Any = client
        self._gate = GateKeeper(client)
        self._next_rendering: asyncio.Task[bytes] | None = None  # one that has yet to begin
        self._turn = asyncio.Lock()
        self._rested_at = 0.0

    async def text(self) -> bytes:
        """Return a rendering that began after this call. Scrapes that wait together share one.

        A scrape needs no key, so any number of them must leave the event loop to the requests.
        """
        if self._next_rendering is None:
            self._next_rendering = asyncio.create_task(self._render_in_turn())
        return await asyncio.shield(self._next_rendering)

    async def _render_in_turn(self) -> bytes:
        async with self._turn:
            await asyncio.sleep(max(self._rested_at - time.monotonic(), 0))
            self._next_rendering = None
            try:
                return await self._render()
            finally:
                self._rested_at = time.monotonic() + REST_SECONDS

    async def _render(self) -> bytes:
        totals, control = await asyncio.gather(self._counters.totals(), self._control())
        families = [self._counted(one, totals) for one in series.ALL]
        ready, redis_up = len(self._fleet.fit), self._fleet.redis_problem is None
        families += [
            *control,
            self._gauge("sluice:replicas_ready", "Replicas fit to serve.", ready),
            self._gauge("sluice:redis_up", "1 if Redis serves this gateway.", redis_up),
            self._gauge("sluice:shutting_down", "1 if this gateway drains.", self._drain.has_begun),
        ]
        families += ReplicaMetrics(self._model_name, self._fleet).collect()
        return generate_latest(Scrape(families))

    async def _control(self) -> list[Metric]:
        """The gauges of the control state and the gate. There are none while Redis is away."""
        with contextlib.suppress(*LINK_ERRORS):
            async with asyncio.timeout(PATIENCE_SECONDS):
                if control := decode_control(await self._redis.get(redis_keys.CONTROL)):
                    count = await self._gate.in_flight()
                    return [self._gauge(n, text, read(control, count)) for n, text, read in CONTROL]
        return []

    def _gauge(self, name: str, description: str, value: float) -> Metric:
        family = GaugeMetricFamily(name, description, labels=["model_name"])
        family.add_metric([self._model_name], value)
        return family

    def _counted(self, one: Series, totals: Totals) -> Metric:
        names, width = ["model_name", *one.labels], len(one.labels)
        seen = {key[1 : 1 + width] for key in totals if key[0] == one.name}
        always = {(value,) for value in one.known} if width else {()}
        if not one.buckets:
            counter = CounterMetricFamily(one.name, one.description, labels=names)
            for labels in sorted(seen | always):
                counter.add_metric([self._model_name, *labels], totals.get((one.name, *labels), 0))
            return counter
        histogram = HistogramMetricFamily(one.name, one.description, labels=names)
        for labels in sorted(seen | always):
            counts = [totals.get((one.name, *labels, str(bound)), 0) for bound in one.buckets]
            buckets = list(zip(map(floatToGoString, one.buckets), accumulate(counts), strict=True))
            total = totals.get((one.name, *labels, SUM), 0)
            histogram.add_metric([self._model_name, *labels], buckets, total)
        return histogram
