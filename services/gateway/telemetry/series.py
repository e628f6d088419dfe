"""Every series that the gateways count. Those read from the replicas are in `metrics.py`."""

import math

from sluice.services.gateway.telemetry.counters import Series

# fmt: off
SHORT = (
    0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15,
    0.2, 0.25, 0.35, 0.5, 0.75, 1.0, 1.5, 2.5, 3.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0,
    math.inf,
)
LONG = (
    0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0,
    60.0, 120.0, 240.0, 480.0, 960.0, 1920.0, math.inf,
)
# fmt: on
TOKENS = (*(step * 10.0**power for power in range(6) for step in (1, 2, 5)), math.inf)

PROMPT_TOKENS = Series("vllm:prompt_tokens_total", "Prompt tokens of choices that began.")
GENERATION_TOKENS = Series("vllm:generation_tokens_total", "Tokens generated and delivered.")
CACHE_QUERIES = Series("vllm:prefix_cache_queries_total", "Prompt tokens looked for in the cache.")
CACHE_HITS = Series("vllm:prefix_cache_hits_total", "Prompt tokens found there, in any tier.")
SUCCESSES = Series(
    "vllm:request_success_total",
    "Choices that ended without an error.",
    ("finished_reason",),
    known=("stop", "length", "abort"),
)
FIRST_TOKEN = Series(
    "vllm:time_to_first_token_seconds", "From a request's arrival to a first token.", buckets=SHORT
)
BETWEEN_TOKENS = Series(
    "vllm:inter_token_latency_seconds", "From one token of a choice to its next.", buckets=SHORT
)
END_TO_END = Series(
    "vllm:e2e_request_latency_seconds", "From a request's arrival to a last token.", buckets=LONG
)
OF_CHOICES = (
    Series("vllm:request_prompt_tokens", "The length of a choice's prompt.", buckets=TOKENS),
    Series("vllm:request_queue_time_seconds", "A choice's wait for its first row.", buckets=LONG),
    Series("vllm:request_prefill_time_seconds", "From there to its first token.", buckets=LONG),
    Series("vllm:request_decode_time_seconds", "From there to its last token.", buckets=LONG),
    Series("vllm:request_generation_tokens", "The length of a choice's output.", buckets=TOKENS),
)
TIME_PER_TOKEN = Series(
    "vllm:request_time_per_output_token_seconds",
    "A choice's time in decode, for each token after its first.",
    buckets=SHORT,
)
LONGEST_OUTPUT = Series(
    "vllm:request_max_num_generation_tokens", "A request's longest output.", buckets=TOKENS
)
FAILURES = Series(
    "sluice:request_failures_total",
    "Choices that ended in an error, by its code.",
    ("code",),
    known=("queue_full", "replica_lost", "timeout"),
)
FAILOVERS = Series(
    "sluice:failovers_total",
    "Choices that were submitted again, by why.",
    ("reason",),
    known=("replica_died", "replica_stalled", "replica_left", "redis_lost", "gateway_stalled"),
)
RESPONSES = Series(
    "sluice:http_responses_total",
    "Responses to every method but GET, by status.",
    ("status",),
    known=("200", "429", "500", "503"),
)
OPERATIONS = Series(
    "sluice:admin_operation_seconds", "Admin operations.", ("kind", "outcome"), LONG
)

ALL = [value for value in [*globals().values(), *OF_CHOICES] if isinstance(value, Series)]
