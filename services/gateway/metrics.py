"""Prometheus metrics, made from the replicas' statuses, so every gateway gives the same answer."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sluice.services.gateway.router import Router
from sluice.shared.messages import ReplicaStatus

Reading = tuple[str, str, Callable[[ReplicaStatus], float]]

# The `vllm:` names are those that existing dashboards and autoscalers read.
GAUGES: list[Reading] = [
    ("vllm:num_requests_running", "Requests that hold a row.", lambda s: s.running),
    ("vllm:num_requests_waiting", "Requests that wait for a row.", lambda s: s.waiting),
    (
        "vllm:kv_cache_usage_perc",
        "The share of KV blocks in use, from 0 to 1.",
        lambda s: s.used_blocks / s.capacity.num_blocks if s.capacity else 0,
    ),
    (
        "sluice:host_cache_blocks",
        "Blocks that the host tier holds, in use or cached.",
        lambda s: sum(s.host_blocks[1:]),
    ),
]
COUNTERS: list[Reading] = [
    ("vllm:num_preemptions_total", "Preemptions for lack of blocks.", lambda s: s.preemptions),
    ("sluice:gpu_busy_seconds_total", "Time that the device ran steps.", lambda s: s.gpu_time),
    (
        "sluice:gpu_starved_seconds_total",
        "Time that the device waited for a plan while there was work.",
        lambda s: s.starved_time,
    ),
]
# Counters with one more label, whose name comes third.
Breakdown = tuple[str, str, str, Callable[[ReplicaStatus], Mapping[str, float]]]
BREAKDOWNS: list[Breakdown] = [
    ("sluice:transfers_total", "Transfers, by how they ended.", "outcome", lambda s: s.outcomes),
    (
        "sluice:transfer_bytes_total",
        "Bytes moved between tiers.",
        "kind",
        lambda s: {kind: nbytes for kind, (nbytes, _) in s.moved.items()},
    ),
    (
        "sluice:transfer_seconds_total",
        "Time that those copies took.",
        "kind",
        lambda s: {kind: seconds for kind, (_, seconds) in s.moved.items()},
    ),
]


class ReplicaMetrics(Collector):
    def __init__(self, model_name: str, router: Router) -> None:
        self._model_name = model_name
        self._router = router

    def collect(self) -> Iterator[Metric]:
        for kind, readings in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, description, read in readings:
                family = kind(name, description, labels=["model_name", "replica"])
                for status in self._router.replicas.values():
                    family.add_metric([self._model_name, status.replica], read(status))
                yield family
        for name, description, label, split in BREAKDOWNS:
            family = CounterMetricFamily(name, description, labels=["model_name", "replica", label])
            for status in self._router.replicas.values():
                for value, amount in split(status).items():
                    family.add_metric([self._model_name, status.replica, value], amount)
            yield family
