"""The least time that a workload can take on a card, in bf16, with no cost but these three:

arithmetic, reading the weights once a step, and reading KV, a shared prefix once for its group.
Prompts are computed first, and a decoding step takes the longer of its arithmetic and its reads.
"""

from typing import Any

from sluice.services.cli.clients.workloads import GROUP_SIZE, Workload
from sluice.shared.model.config import ModelConfig

BYTES_A_SECOND, FLOPS = 4.25e12, 736e12  # an H200's, as measured: a large read, and a large matmul


def floor_seconds(config: ModelConfig, workload: Workload, seed: int = 0) -> float:
    layers, attention, mlp = config.num_hidden_layers, config.layers[0].mixer, config.layers[0].mlp
    head = attention.head_dim
    queries, kv = attention.num_attention_heads * head, attention.num_key_value_heads * head
    body = layers * config.hidden_size * (2 * queries + 2 * kv + 3 * mlp.intermediate_size)
    weights = body + config.hidden_size * config.vocab_size
    pair = 4 * layers * queries  # the arithmetic of one token attending to another

    def prefill(first: int, end: int) -> float:
        return (2 * body * (end - first) + pair * (end**2 - first**2) / 2) / FLOPS

    def decode(contexts: list[int]) -> float:
        prefixes = -(-len(contexts) // GROUP_SIZE) - len(contexts)
        reads = 2 * weights + 4 * layers * kv * (sum(contexts) + prefixes * workload.prefix)
        arithmetic = 2 * weights * len(contexts) + pair * sum(contexts)
        return max(reads / BYTES_A_SECOND, arithmetic / FLOPS)

    waiting: list[dict[str, Any]] = workload.bodies(seed)[::-1]
    seconds = -(-len(waiting) // GROUP_SIZE) * prefill(0, workload.prefix)
    running: list[tuple[int, int]] = []  # (context, tokens left)
    while waiting or running:
        while waiting and len(running) < workload.concurrency:
            request = waiting.pop()
            seconds += prefill(workload.prefix, len(request["prompt"]))
            running.append((len(request["prompt"]), request["max_tokens"]))
        if running := [(context + 1, left - 1) for context, left in running if left > 1]:
            seconds += decode([context for context, _ in running])
    return seconds
