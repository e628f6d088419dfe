"""The mesh around paced workers: how it scales, what it costs Redis, and how well it routes.

    python -m benchmarks.scaling [throughput] [redis] [affinity]

The gateways, the schedulers and Redis are real. It needs redis-server and the tests' libraries.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import redis

from sluice.services.cli.clients.workloads import choose_workloads
from sluice.shared.model.folder import find_folder
from tests.rig.cluster import Replicas
from tests.server import Server, launched
from tests.services.cli.support import write_tiny_model
from tests.support import SMOLLM2, running_redis, wait_for

Json = dict[str, Any]
PACED = sys.executable, "-m", "benchmarks.paced_worker"
WINDOW_SECONDS = 6
BUSY_SECONDS = "sluice:gpu_busy_seconds_total"


@dataclass
class Mesh:
    gateway: Server
    redis: Any
    step_seconds: float

    def redis_seconds(self) -> float:
        used = self.redis.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    def reading(self) -> list[float]:
        """The time, the steps so far, Redis's CPU seconds, and those of the mesh and its client."""
        own = psutil.Process()
        cpu = sum(sum(process.cpu_times()[:2]) for process in [own, *own.children(recursive=True)])
        steps = self.gateway.metric(BUSY_SECONDS) / self.step_seconds
        return [time.monotonic(), steps, self.redis_seconds(), cpu]


@contextlib.contextmanager
def paced_mesh(replicas: int, rows: int, step_seconds: float, gateways: int = 1) -> Iterator[Mesh]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(None))  # the services' logs
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, url = (
            write_tiny_model(folder, find_folder(SMOLLM2)),
            stack.enter_context(running_redis()),
        )
        env = {"SLUICE_REDIS_URL": url, "SLUICE_API_SERVER_COUNT": gateways}
        env["PYTHONPATH"] = ":".join([str(Path(__file__).parents[1]), *sys.path[1:]])
        gateway = stack.enter_context(launched("gateway", model, env=env))
        for replica in range(replicas):
            own = env | {"SLUICE_REPLICA_ID": replica}
            stack.enter_context(launched("scheduler", model, env=own))
            stack.enter_context(launched(rows, step_seconds, env=own, command=PACED))
        view = Replicas(gateway.url, replicas)
        wait_for(lambda: sum(r["ready"] for r in view.replicas().values()) == replicas, "all", 300)
        time.sleep(2)  # for the other gateways
        yield Mesh(gateway, redis.Redis.from_url(url), step_seconds)


async def under_load(mesh: Mesh, streams: int) -> Json:
    """Measure rates while every row is busy. Tokens are counted at the client."""
    tokens = started = 0

    async def stream(number: int) -> None:
        nonlocal tokens, started
        body = {"prompt": [10 + number], "max_tokens": 8000, "stream": True}
        async with session.post(f"{mesh.gateway.url}/v1/completions", json=body) as reply:
            started += 1
            async for data in reply.content.iter_any():
                tokens += data.count(b" cat")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        tasks = [asyncio.create_task(stream(number)) for number in range(streams)]
        while started < streams:
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        first = [*await asyncio.to_thread(mesh.reading), tokens]
        await asyncio.sleep(WINDOW_SECONDS)
        last = [*await asyncio.to_thread(mesh.reading), tokens]
        for task in tasks:
            task.cancel()
    seconds, *amounts = (end - start for start, end in zip(first, last, strict=True))
    names = "steps_per_s", "redis_cores", "cores", "tokens_per_s"
    return {name: round(amount / seconds, 4) for name, amount in zip(names, amounts, strict=True)}


def throughput() -> None:
    for replicas in (1, 2, 4, 8, 16):
        with paced_mesh(replicas, rows=16, step_seconds=0.02) as mesh:
            rates = asyncio.run(under_load(mesh, 16 * replicas))
        ideal = {"replicas": replicas, "ideal_tokens_per_s": replicas * 16 / 0.02}
        print(json.dumps(ideal | rates), flush=True)


def redis_cost() -> None:
    """Measure Redis's CPU time for a step.

    It is fitted as a constant, and so much a token, above that of the heartbeats.
    """
    costs = {}
    for rows in (1, 256):
        with paced_mesh(1, rows, step_seconds=0.005) as mesh:
            before = mesh.redis_seconds()
            time.sleep(WINDOW_SECONDS)
            idle = (mesh.redis_seconds() - before) / WINDOW_SECONDS
            rates = asyncio.run(under_load(mesh, rows))
        costs[rows] = (rates["redis_cores"] - idle) / rates["steps_per_s"]
        figures = {"rows": rows, "idle_redis_cores": round(idle, 4)}
        figures["redis_us_per_step"] = round(1e6 * costs[rows], 1)
        print(json.dumps(figures | rates), flush=True)
    print(json.dumps({"redis_us_per_further_token": round(1e6 * (costs[256] - costs[1]) / 255, 3)}))


async def hit_rate(url: str) -> float:
    async def usage(body: Json) -> Json:
        async with session.post(f"{url}/v1/completions", json=body) as reply:
            return json.loads((await reply.read()).split(b"data: ")[-2])["usage"]

    (rollout,) = choose_workloads(["rollout"], 1)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        usages = await asyncio.gather(*map(usage, rollout.bodies(0)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def affinity() -> None:
    for replicas, gateways in ((1, 1), (4, 1), (4, 4)):
        with paced_mesh(replicas, 256, 0.02, gateways) as mesh:
            view, most = Replicas(mesh.gateway.url, replicas), [0] * replicas

            async def watched(view: Replicas = view, most: list[int] = most) -> float:
                rate = asyncio.create_task(hit_rate(view.url))
                while not rate.done():
                    for id, replica in (await asyncio.to_thread(view.replicas)).items():
                        most[int(id)] = max(most[int(id)], replica["running"])
                    await asyncio.sleep(0.5)
                return rate.result()

            rate = round(asyncio.run(watched()), 4)
        figures = {"replicas": replicas, "gateways": gateways, "hit_rate": rate, "rows": most}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    parts = {"throughput": throughput, "redis": redis_cost, "affinity": affinity}
    for name in sys.argv[1:] or parts:
        parts[name]()
