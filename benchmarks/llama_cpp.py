"""Sluice beside llama.cpp's server on this machine's cores, through HTTP, in tokens a second.

    python -m benchmarks.llama_cpp MODEL LLAMA_SERVER GGUF [GGUF...] [--runs 5] [--only WORKLOAD...]

Each GGUF holds the same model and gets a server of its own. All servers stay up, and take turns at
each workload. Requests are greedy and streamed, and their prompts are random, so none is cached.
A rate is over whole requests, from the first byte sent to the last received.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from sluice.shared.cgroups import usable_cores
from sluice.shared.model.folder import find_folder
from tests.server import SLUICE, Server, environment
from tests.support import free_port

ROWS, CONTEXT = 16, 1024
PROMPT_IDS = range(100, 30000)


class Workload(NamedTuple):
    rows: int
    prompt: int
    output: int


WORKLOADS = {
    "decode-1": Workload(1, 4, 128),
    "decode-16": Workload(ROWS, 4, 64),
    "prefill-512": Workload(1, 512, 1),
}


@contextlib.contextmanager
def running(command: Sequence[object], **env: str) -> Iterator[Server]:
    """A healthy server. Without setsid, the system schedules all of them alike."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=environment({"XDG_DATA_HOME": folder} | env),
            stdout=log,
            stderr=log,
            process_group=0,
        )
        server = Server(process, port, Path(log.name))
        try:
            server.wait_until_healthy()
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def rate(server: Server, workload: Workload, seed: str) -> float:
    rng = random.Random(seed)

    async def request(session: aiohttp.ClientSession) -> None:
        body = {
            "prompt": rng.choices(PROMPT_IDS, k=workload.prompt),
            "max_tokens": workload.output,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with session.post(f"{server.url}/v1/completions", json=body) as reply:
            events = [line async for line in reply.content if line.startswith(b"data: {")]
        usage = json.loads(events[-1].removeprefix(b"data: "))["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == workload[1:], usage

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        began = time.perf_counter()
        await asyncio.gather(*(request(session) for _ in range(workload.rows)))
        seconds = time.perf_counter() - began
    return workload.rows * (workload.output if workload.output > 1 else workload.prompt) / seconds


def compare(servers: dict[str, Server], titles: list[str], runs: int) -> None:
    for title in titles:
        workload = WORKLOADS[title]
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for run in range(runs + 1):  # the first is a warm-up
            for name, server in servers.items():
                rates[name].append(asyncio.run(rate(server, workload, f"{title} {run}")))
        ours = statistics.median(rates["Sluice"][1:])
        for name, (_, *timed) in rates.items():
            median, spread = statistics.median(timed), f"{min(timed):.0f} to {max(timed):.0f}"
            print(f"{title:16} {name:24} {median:7.1f} ({spread})  {ours / median:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("ggufs", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    flags = "--threads", usable_cores(), "--parallel", ROWS, "--ctx-size", ROWS * CONTEXT
    commands = {"Sluice": (*SLUICE, "serve", find_folder(args.model, weights=True))}
    for gguf in args.ggufs:  # its prompt cache would only copy contexts that never come again
        commands[gguf.name] = args.llama_server, "--model", gguf, "--cache-ram", 0, *flags
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(running(each)) for name, each in commands.items()}
        compare(servers, args.only, args.runs)


if __name__ == "__main__":
    main()
