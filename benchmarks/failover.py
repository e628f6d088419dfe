"""How long a stream pauses when a part of its replica is killed, and what a handoff changes.

    python -m benchmarks.failover MODEL [kills] [stall] [handoff] [--tokens N] [--port PORT]

Servers take their settings from SLUICE_ variables. `kills` and `stall` run on two replicas, and
`handoff` on one with a prefill replica, whose loss gives the unsplit run.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from tests.rig.client import Output
from tests.rig.cluster import PARTS, Cluster
from tests.server import serving
from tests.support import wait_for

KINDS = {"greedy": {}, "seeded": {"temperature": 1, "seed": 7, "frequency_penalty": 0.5}}


@contextlib.contextmanager
def running(model: str, port: int | None, flag: str, count: int) -> Iterator[Cluster]:
    own = {name: value for name, value in os.environ.items() if name.startswith("SLUICE_")}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
        serving(model, flag, count, "--data-dir", folder, env=own, port=port) as server,
    ):
        yield Cluster(server, Path(folder), 2)


def report(**figures: Any) -> None:
    print(json.dumps(figures), file=sys.__stdout__, flush=True)


def prompt_of(length: int) -> list[int]:
    return random.Random(length).choices(range(10, 2000), k=length)


def agreement(one: Output, other: Output) -> int:
    """The tokens before the first that differs."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=True))
    return next((index for index, (a, b) in pairs if a != b), len(one.tokens))


def busiest(server: Cluster) -> str:
    """The id of the replica that runs the most requests, once one runs any."""
    running = wait_for(lambda: [r for r in server.replicas().values() if r["running"]], "a row")
    return max(running, key=lambda replica: replica["running"])["id"]


def failovers(server: Cluster, faults: list[tuple[str, signal.Signals]], tokens: int) -> None:
    def streams() -> list[Output]:
        return [server.start(prompt_of(64), tokens, **fields) for fields in KINDS.values()]

    undisturbed = [output.result() for output in streams()]
    for part, number in faults:
        server.wait_until_whole()
        server.wait_until_idle()
        outputs = [output.wait_for_tokens(10) for output in streams()]
        replica = busiest(server)
        victim = server.part(replica, part) if part in PARTS else server.children(part)[0]
        victim.send_signal(number)
        at = [len(output.tokens) for output in outputs]
        for kind, output, right, before in zip(KINDS, outputs, undisturbed, at, strict=True):
            pause = max(end - start for start, end in pairwise(output.result().arrivals))
            same = f"{agreement(output, right)} of {len(output.tokens)}"
            report(
                part=part,
                signal=number.name,
                kind=kind,
                at_token=before,
                pause=round(pause, 2),
                same=same,
            )
        if number == signal.SIGSTOP:
            victim.resume()


def handoff(server: Cluster) -> None:
    """Compare handed-off requests with whole ones.

    With the prefill replica's worker stopped, the same decode replica runs requests whole.
    """
    prompts = [prompt_of(length) for length in (7, 16, 100, 515, 1500)]
    split = [server.generate(prompt, 32, cache_salt="split") for prompt in prompts]
    wait_for(lambda: sum(server.replicas()["0"]["handoffs"].values()) == len(prompts), "the count")
    report(handoffs=server.replicas()["0"]["handoffs"])
    server.part("prefill-0", "worker").suspend()
    wait_for(lambda: not server.replicas()["prefill-0"]["ready"], "its heartbeat to lapse")
    for one in split:
        whole = server.generate(one.prompt, 32, cache_salt="whole")
        same = agreement(one, whole)
        errors = [abs(a - b) for a, b in zip(one.logprobs, whole.logprobs, strict=True)]
        error = round(max(errors[: same + 1]), 5)  # up to the first fork, the contexts are equal
        report(prompt=len(one.prompt), same=f"{same} of 32", logprob_error=error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", default=["kills", "stall", "handoff"])
    parser.add_argument("--tokens", type=int, default=150, help="enough to last a second or two")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    faults = []
    if "stall" in arguments.parts:
        faults.append(("worker", signal.SIGSTOP))
    if "kills" in arguments.parts:  # the slowest to come back is last
        victims = "cache_transfer", "scheduler", "redis-server", "worker"
        faults += [(part, signal.SIGKILL) for part in victims]
    if faults:
        with running(arguments.model, arguments.port, "--replicas", 2) as server:
            failovers(server, faults, arguments.tokens)
    if "handoff" in arguments.parts:
        with running(arguments.model, arguments.port, "--prefill-replicas", 1) as server:
            handoff(server)


if __name__ == "__main__":
    main()
