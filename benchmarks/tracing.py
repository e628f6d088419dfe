"""What tracing every request costs: two servers side by side, one traced, timed by turns.

    python -m benchmarks.tracing MODEL [--runs 5] [--scale 1] [--dead] [-- FLAGS OF BOTH SERVERS]

Each pair of runs has new prompts, the same for both servers, and the two take turns to go first.
With --dead, the collector takes connections and never answers. It needs the tests' libraries.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection

import psutil

from sluice.services.cli.clients.bench import BenchServer
from sluice.services.cli.clients.client import Server as Address
from sluice.services.cli.clients.workloads import Workload, choose_workloads
from tests.otlp import running_collector
from tests.server import Server, launched

SETTLE_SECONDS = 1  # in which a run's last spans leave, so that they do not slow the other server


def collect(pipe: Connection, dead: bool) -> None:
    """Run the span collector, in a process of its own so as not to slow the client."""
    with running_collector() as collector:
        if dead:
            collector.answering.clear()
        pipe.send(collector.url)
        pipe.recv()
        pipe.send(Counter(span.name.split()[0] for span in collector.spans))


def cpu_seconds(server: Server) -> float:
    children = psutil.Process(server.process.pid).children(recursive=True)
    return sum(sum(child.cpu_times()[:2]) for child in children)


async def run(server: Server, workload: Workload, seed: int) -> tuple[float, float]:
    """Seconds, and the server's CPU seconds."""
    address, sessions = Address.at(server.url, None), workload.sessions(seed)
    async with address.session() as http:
        target = BenchServer(http, address.url, await address.first_model(http))
        cpu, start = cpu_seconds(server), time.perf_counter()
        await target.send_all(sessions, workload.concurrency)
        seconds = time.perf_counter() - start
    await asyncio.sleep(SETTLE_SECONDS)
    return seconds, cpu_seconds(server) - cpu


def compare(servers: dict[str, Server], workload: Workload, runs: int) -> list[str]:
    for server in servers.values():
        asyncio.run(run(server, workload.scaled(0.5), seed=-1))  # to warm up
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
    for seed in range(1, runs + 1):
        for name in sorted(servers, reverse=seed % 2 == 0):
            found[name].append(asyncio.run(run(servers[name], workload, seed)))
    lines, medians = [], {}
    for name, results in found.items():
        medians[name], cpu = map(statistics.median, zip(*results, strict=True))
        each = " ".join(f"{seconds:.3f}" for seconds, _ in results)
        lines.append(f"{name:>6}: {each}; median {medians[name]:.3f} s and {cpu:.2f} CPU s")
    pairs = [on[0] / off[0] - 1 for on, off in zip(found["traced"], found["plain"], strict=True)]
    cost, by_pair = medians["traced"] / medians["plain"] - 1, statistics.median(pairs)
    return [*lines, f"  cost: {cost:+.2%} of the median; the median pair {by_pair:+.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--dead", action="store_true")
    parser.add_argument("--port", type=int, default=8100, help="and the one after it")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    (workload,) = choose_workloads(["chat"], options.scale)

    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.Process(target=collect, args=(far_end, options.dead), daemon=True).start()
    extra = {"plain": [], "traced": ["--otlp-traces-endpoint", pipe.recv()]}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(launched("serve", options.model, *flags, *own, port=port))
            for port, (name, own) in enumerate(extra.items(), options.port)
        }
        for server in servers.values():
            server.wait_until_healthy()
        lines = compare(servers, workload, options.runs)
    pipe.send(None)
    sent = options.runs * workload.session_count + workload.scaled(0.5).session_count
    print(*lines, f" spans: {dict(pipe.recv())}, for {sent} requests", sep="\n")


if __name__ == "__main__":
    main()
