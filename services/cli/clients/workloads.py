"""The benchmark's workloads.

Prompts are seeded random token ids, and `ignore_eos` forces each output's length, so every server
does the same work whatever its weights.
"""

import math
import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from sluice.shared.errors import SluiceError

TOKEN_IDS = range(10, 10000)  # ordinary tokens in any real vocabulary
GROUP_SIZE = 16  # consecutive sessions that share a prefix
STREAMED = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


class BenchSession(NamedTuple):
    """One client's requests, each sent when the last has ended."""

    arrival: float  # seconds into the run
    bodies: list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    """One benchmark's sessions, concurrency, lengths and sampling options."""

    name: str
    session_count: int
    concurrency: int
    prompt: tuple[int, int]  # the least and the most tokens that a turn adds
    output: tuple[int, int]
    sampling: dict[str, float]
    prefix: int = 0
    turns: int = 1
    span: float = 0  # the seconds over which sessions arrive, at random
    long_tail: bool = False  # whether lengths are log-normal, and not uniform

    def scaled(self, factor: float) -> Self:
        def scale(count: int) -> int:
            return math.ceil(count * factor)

        return replace(
            self,
            session_count=scale(self.session_count),
            concurrency=scale(self.concurrency),
            prompt=(scale(self.prompt[0]), scale(self.prompt[1])),
            output=(scale(self.output[0]), scale(self.output[1])),
            prefix=scale(self.prefix),
        )

    def sessions(self, seed: int) -> list[BenchSession]:
        return self._draw(self._label(seed))

    def warm_up_sessions(self, seed: int) -> list[BenchSession]:
        """Sessions with other prompts and the same sizes of step, but no long tail to wait for."""
        low, high = self.output
        short = replace(self, output=(low, min(high, 2 * low)), span=self.span / 3)
        return (short if self.long_tail else self)._draw(f"warm-up {self._label(seed)}")

    def bodies(self, seed: int) -> list[dict[str, Any]]:
        return [body for session in self.sessions(seed) for body in session.bodies]

    def _label(self, seed: int) -> str:
        return f"{self.name} {seed}" if seed else self.name

    def _draw(self, label: str) -> list[BenchSession]:
        # The published figures depend on these seeds, and on the order of the draws.
        draw, clock, sessions = random.Random(label), random.Random(label), []
        for first in range(0, self.session_count, GROUP_SIZE):
            prefix = draw.choices(TOKEN_IDS, k=self.prefix)
            for _ in range(min(GROUP_SIZE, self.session_count - first)):
                arrival = clock.uniform(0, self.span)
                sessions.append(BenchSession(arrival, self._turns(draw, prefix)))
        return sorted(sessions, key=lambda session: session.arrival)

    def _turns(self, draw: random.Random, prompt: list[int]) -> list[dict[str, Any]]:
        bodies = []
        for _ in range(self.turns):
            prompt = prompt + draw.choices(TOKEN_IDS, k=self._length(draw, *self.prompt))
            lengths = {"prompt": prompt, "max_tokens": self._length(draw, *self.output)}
            bodies.append({**lengths, **STREAMED, **self.sampling})
        return bodies

    def _length(self, draw: random.Random, low: int, high: int) -> int:
        if not self.long_tail:
            return draw.randint(low, high)
        # On a log scale, each bound is two standard deviations from the middle.
        middle, deviation = math.log(low * high) / 2, math.log(high / low) / 4
        return max(low, min(high, round(draw.lognormvariate(middle, deviation))))


PLAIN = {"temperature": 0.6}
FOR_TRAINING = {"top_p": 1.0, "logprobs": 0}
EVERY_OPTION = {"top_p": 0.95, "min_p": 0.02, "presence_penalty": 1.5, "logprobs": 5}
DEFAULT_WORKLOADS = [
    Workload("single", 4, 1, (128, 128), (256, 256), PLAIN),
    Workload("chat", 96, 32, (512, 1024), (128, 256), {"top_k": 50, "top_p": 0.9}),
    Workload("batch", 256, 256, (100, 1024), (100, 1024), PLAIN),
    Workload("prefill", 32, 8, (4096, 4096), (1, 1), PLAIN),
    Workload("rollout", 256, 256, (8, 8), (256, 256), FOR_TRAINING, prefix=2048),
]
FURTHER_WORKLOADS = [
    Workload("reasoning", 128, 128, (8, 8), (150, 4000), FOR_TRAINING, prefix=256, long_tail=True),
    Workload("long", 4, 4, (30000, 32000), (128, 128), PLAIN),
    Workload("agents", 16, 16, (500, 1500), (40, 120), PLAIN, prefix=4000, turns=8),
    Workload("arrivals", 150, 150, (100, 8000), (30, 500), PLAIN, span=10, long_tail=True),
    Workload("extras", 128, 128, (256, 256), (256, 256), EVERY_OPTION),
    Workload("overflow", 32, 32, (1000, 2000), (20, 60), PLAIN, turns=5),
]


def choose_workloads(names: list[str], scale: float) -> list[Workload]:
    if not 0 < scale <= 8:
        raise SluiceError(f"--scale cannot be {scale:g}. It should be above 0, and at most 8.")
    known = {workload.name: workload for workload in DEFAULT_WORKLOADS + FURTHER_WORKLOADS}
    for name in names:
        if name not in known:
            raise SluiceError(f"There is no workload {name!r}. Choose from {', '.join(known)}.")
    chosen = [known[name] for name in names] or DEFAULT_WORKLOADS
    return [workload.scaled(scale) for workload in chosen]
