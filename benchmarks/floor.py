"""The least time that a workload can take on a card, in bf16, with no cost but these three:

arithmetic, reading the weights once a step, and reading KV, a shared prefix once for its group.

    python -m benchmarks.floor MODEL_FOLDER [WORKLOAD...]

A step has the decoding rows and every new prompt, less what an earlier turn or the group has
computed. Its matmuls take the longer of their arithmetic and their reads, and so does the decoding
rows' attention. Recurrent state is read once a step. Tokens choose their experts evenly, which a
real router may beat.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sluice.services.cli.clients.workloads import (
    DEFAULT_WORKLOADS,
    FURTHER_WORKLOADS,
    GROUP_SIZE,
    Workload,
    choose_workloads,
)
from sluice.shared.model.config import ModelConfig, read_model_config
from sluice.shared.model.delta import DeltaConfig
from sluice.shared.model.layers import AttentionConfig, ExpertConfig, LatentConfig

BYTES_A_SECOND, FLOPS = 4.25e12, 736e12  # an H200's, as measured: a large read, and a large matmul
ALL_WORKLOADS = [workload.name for workload in DEFAULT_WORKLOADS + FURTHER_WORKLOADS]


@dataclass
class Stream:
    """A session that is under way."""

    group: int
    turns: list[tuple[int, int]]  # the tokens of each prompt and of its reply, the next one last
    cached: int  # of the next prompt
    context: int = 0
    left: int = 0


class Costs:
    """What a model's steps must read and compute."""

    def __init__(self, config: ModelConfig) -> None:
        self.hidden, self.head = config.hidden_size, config.hidden_size * config.vocab_size
        self.dense = self.state = 0  # weights that every token meets, and bytes of a row's state
        self.experts: Counter[ExpertConfig] = Counter()
        self.kv: Counter[int] = Counter()  # by window: the bytes of a token...
        self.pairs: Counter[int] = Counter()  # ...and the arithmetic of one attending to another
        for layer in config.layers:
            self._add_mixer(layer.mixer)
            mlps = [layer.mlp, layer.experts and layer.experts.shared]
            self.dense += sum(3 * self.hidden * mlp.intermediate_size for mlp in mlps if mlp)
            self.experts.update([layer.experts] if layer.experts else [])

    def _add_mixer(self, mixer: object) -> None:
        if isinstance(mixer, DeltaConfig):
            values = mixer.num_value_heads * mixer.value_head_dim
            self.dense += self.hidden * (sum(mixer.sizes.values()) + values)
            self.state += 4 * values * mixer.key_head_dim
            return
        assert isinstance(mixer, AttentionConfig)
        queries = mixer.num_attention_heads * mixer.head_dim
        kv = mixer.num_key_value_heads * mixer.head_dim
        projected = (2 - mixer.keys_as_values) * kv if mixer.kv_from is None else 0
        self.dense += self.hidden * ((2 + mixer.gated) * queries + projected)
        self.kv[mixer.sliding_window or sys.maxsize] += 4 * kv
        self.pairs[mixer.sliding_window or sys.maxsize] += 4 * queries

    def weights(self, tokens: int) -> float:
        """The layers' weights that any of so many tokens meets."""
        total = float(self.dense)
        for own, layers in self.experts.items():
            met = own.count * (1 - (1 - own.chosen / own.count) ** tokens)
            total += layers * self.hidden * (own.count + 3 * met * own.expert.intermediate_size)
        return total

    def matmuls(self, tokens: int, rows: int) -> float:
        reading = 2 * (self.weights(tokens) + self.head) / BYTES_A_SECOND
        return max(reading, 2 * (self.weights(1) * tokens + self.head * rows) / FLOPS)

    def prefill(self, first: int, end: int) -> float:
        return self._attending(np.arange(first, end)) / FLOPS

    def decode(self, streams: list[Stream], prefix: int) -> float:
        rows, contexts = len(streams), np.array([stream.context for stream in streams])
        spared = (rows - len({stream.group for stream in streams})) * prefix
        kv = rows * self.state + sum(
            size * (np.minimum(contexts, window).sum() - spared * (window == sys.maxsize))
            for window, size in self.kv.items()
        )
        attending = self._attending(contexts) / FLOPS
        return max(float(kv) / BYTES_A_SECOND, attending)

    def _attending(self, contexts: np.ndarray) -> float:
        pairs = self.pairs.items()
        return sum(size * float(np.minimum(contexts, window).sum()) for window, size in pairs)


def floor_seconds(config: ModelConfig, workload: Workload, seed: int = 0) -> float | None:
    """The floor, or None where arrivals set the time, or attention is latent."""
    if workload.span or any(isinstance(layer.mixer, LatentConfig) for layer in config.layers):
        return None
    costs, waiting = Costs(config), []
    for index, session in enumerate(workload.sessions(seed)):
        turns = [(len(body["prompt"]), body["max_tokens"]) for body in reversed(session.bodies)]
        waiting.append(Stream(index // GROUP_SIZE, turns, workload.prefix))
    groups = waiting[-1].group + 1
    tokens = groups * workload.prefix
    seconds = groups * costs.prefill(0, workload.prefix)
    running: list[Stream] = []
    while waiting or running:
        while waiting and len(running) < workload.concurrency:
            running.append(waiting.pop(0))
        decoding = [stream for stream in running if stream.left]
        seconds += costs.decode(decoding, workload.prefix) if decoding else 0
        for stream in running:
            if not stream.left:
                stream.context, stream.left = stream.turns.pop()
                seconds += costs.prefill(stream.cached, stream.context)
                tokens, stream.cached = tokens + stream.context - stream.cached, stream.context
            stream.context, stream.left = stream.context + 1, stream.left - 1
        seconds, tokens = seconds + costs.matmuls(tokens + len(decoding), len(running)), 0
        running = [stream for stream in running if stream.left or stream.turns]
    return seconds


def main(model: str, *names: str) -> None:
    config = read_model_config(Path(model))
    for workload in choose_workloads([*names] or ALL_WORKLOADS, 1):
        if (seconds := floor_seconds(config, workload)) is not None:
            print(f"{workload.name:10} {seconds:6.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
