"""The benchmark's five workloads.

Prompts are seeded random token ids, and `ignore_eos` forces each output's length, so every server
does the same work whatever its weights.
"""

import math
import random
from dataclasses import dataclass, replace
from typing import Any, Self

from sluice.shared.errors import SluiceError

TOKEN_IDS = range(10, 10000)  # ordinary tokens in any real vocabulary
GROUP_SIZE = 16  # consecutive requests that share a prefix


@dataclass(frozen=True)
class Workload:
    """One benchmark's request count, concurrency, lengths and sampling options."""

    name: str
    requests: int
    concurrency: int
    prompt: tuple[int, int]  # the least and the most tokens, after any prefix
    output: tuple[int, int]
    sampling: dict[str, float]
    prefix: int = 0

    def scaled(self, factor: float) -> Self:
        def scale(count: int) -> int:
            return math.ceil(count * factor)

        return replace(
            self,
            requests=scale(self.requests),
            concurrency=scale(self.concurrency),
            prompt=(scale(self.prompt[0]), scale(self.prompt[1])),
            output=(scale(self.output[0]), scale(self.output[1])),
            prefix=scale(self.prefix),
        )

    def bodies(self, seed: int, *, warm_up: bool = False) -> list[dict[str, Any]]:
        # The published figures depend on these seeds, and on the order of the draws.
        label = f"{self.name} {seed}" if seed else self.name
        draw = random.Random(f"warm-up {label}" if warm_up else label)
        common = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        bodies = []
        for first in range(0, self.requests, GROUP_SIZE):
            prefix = draw.choices(TOKEN_IDS, k=self.prefix)
            for _ in range(min(GROUP_SIZE, self.requests - first)):
                prompt = prefix + draw.choices(TOKEN_IDS, k=draw.randint(*self.prompt))
                lengths = {"prompt": prompt, "max_tokens": draw.randint(*self.output)}
                bodies.append({**lengths, **common, **self.sampling})
        return bodies


WORKLOADS = [
    Workload("single", 4, 1, (128, 128), (256, 256), {"temperature": 0.6}),
    Workload("chat", 96, 32, (512, 1024), (128, 256), {"top_k": 50, "top_p": 0.9}),
    Workload("batch", 256, 256, (100, 1024), (100, 1024), {"temperature": 0.6}),
    Workload("prefill", 32, 8, (4096, 4096), (1, 1), {"temperature": 0.6}),
    Workload("rollout", 256, 256, (8, 8), (256, 256), {"top_p": 1.0, "logprobs": 0}, prefix=2048),
]


def choose_workloads(names: list[str], scale: float) -> list[Workload]:
    if not 0 < scale <= 8:
        raise SluiceError(f"--scale cannot be {scale:g}. It should be above 0, and at most 8.")
    known = {workload.name: workload for workload in WORKLOADS}
    for name in names:
        if name not in known:
            raise SluiceError(f"There is no workload {name!r}. Choose from {', '.join(known)}.")
    return [known[name].scaled(scale) for name in names or known]
