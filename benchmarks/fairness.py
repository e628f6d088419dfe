"""How long one key's short request takes while another key floods the server.

python -m benchmarks.fairness MODEL [FLAG...]

It is timed beside a batch that leaves one row free, and beside 4,096 choices, in turn.
"""

import asyncio
import random
import statistics
import sys
import time

import aiohttp

from tests.server import Server, serving

ROWS, FLOOD, ROUNDS, TRIES = 256, 4096, 3, 3
FLOODER, OTHER = "flooding-key", "other-key"
SHORT = {"max_tokens": 16, "ignore_eos": True}
dice = random.Random(0)


def prompt(length: int) -> list[int]:
    return dice.choices(range(10, 2000), k=length)


def post(
    http: aiohttp.ClientSession, key: str, body: dict
) -> aiohttp.client._RequestContextManager:
    return http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})


async def load(http: aiohttp.ClientSession, choices: int) -> None:
    prompts = [prompt(32) for _ in range(-(-choices // 1024))]
    body = {"prompt": prompts, "n": choices // len(prompts), "max_tokens": 448, "priority": -1}
    async with post(http, FLOODER, body | {"ignore_eos": True, "stream": True}) as reply:
        reply.raise_for_status()
        async for _ in reply.content.iter_any():
            pass


async def until_running(server: Server, count: int) -> None:
    while await asyncio.to_thread(server.metric, "vllm:num_requests_running") != count:
        await asyncio.sleep(0.1)


async def seconds_beside(server: Server, http: aiohttp.ClientSession, choices: int) -> list[float]:
    times = []
    async with asyncio.TaskGroup() as group:  # so that a refusal of the load ends the run
        task = group.create_task(load(http, choices))
        await until_running(server, min(choices, ROWS))
        for _ in range(TRIES):
            began = time.perf_counter()
            async with post(http, OTHER, SHORT | {"prompt": prompt(32)}) as reply:
                reply.raise_for_status()
                await reply.read()
            times.append(time.perf_counter() - began)
        assert not task.done(), "the load ended before the last try: take a slower model"
        task.cancel()
    await until_running(server, 0)
    return times


async def measure(server: Server) -> None:
    times: dict[int, list[float]] = {ROWS - 1: [], FLOOD: []}
    async with aiohttp.ClientSession(server.url) as http:
        for _ in range(ROUNDS):
            for choices, seen in times.items():
                seen += await seconds_beside(server, http, choices)
    for choices, seen in times.items():
        median = statistics.median(seen)
        print(f"beside {choices} choices: median {median:.3f} s, longest {max(seen):.3f} s")
    print(f"ratio: {statistics.median(times[FLOOD]) / statistics.median(times[ROWS - 1]):.2f}")


def main() -> None:
    keys = "--api-key", FLOODER, "--admin-key", OTHER
    with serving(*sys.argv[1:], *keys, "--max-num-seqs", ROWS) as server:
        asyncio.run(measure(server))


if __name__ == "__main__":
    main()
