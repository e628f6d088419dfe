"""`sluice bench`: time the workloads against a server, and print the figures."""

import asyncio
import contextlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from sluice.services.cli.clients.client import Server, raise_if_refused, read_event
from sluice.services.cli.clients.workloads import BenchSession, Workload
from sluice.services.cli.process_setup import allow_many_sockets
from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL
from sluice.shared.errors import SluiceError

GPU_COUNTERS = ("sluice:gpu_busy_seconds_total", "sluice:gpu_starved_seconds_total")
COLUMNS = {
    "workload": "workload",
    "seconds": "seconds",
    "output_tok_s": "output\ntok/s",
    "input_tok_s": "input\ntok/s",
    "ttft_p50_ms": "TTFT\np50 ms",
    "tpot_p50_ms": "TPOT\np50 ms",
    "gap_p99_ms": "gap\np99 ms",
    "request_mean_ms": "mean\nms",
    "cached_share": "cached\nshare",
    "client_cpu": "client\nCPU",
    "starved_share": "starved\nshare",
}
TABLE_WIDTH = 100


@dataclass(frozen=True)
class RequestTimes:
    """When one request's chunks came, in seconds from its start, and what its usage says."""

    chunks: list[float]
    end: float
    tokens: int
    cached_tokens: int | None

    @property
    def per_token(self) -> float:
        return (self.end - self.chunks[0]) / max(self.tokens - 1, 1)


def run_bench(
    server: Server,
    model: str | None,
    workloads: list[Workload],
    *,
    seed: int,
    warm_up: bool,
    wait: float,
    as_json: bool,
) -> None:
    rows: list[dict[str, Any]] = []

    async def measure_all() -> None:
        async with server.session() as http:
            if wait:
                await _wait_until_ready(http, server, wait)
            target = BenchServer(http, server.url, model or await server.first_model(http))
            for workload in workloads:
                if not as_json:
                    print(f"Running {workload.name}", file=sys.stderr)
                if warm_up:  # so that no compilation is timed
                    await target.send_all(workload.warm_up_sessions(seed), workload.concurrency)
                rows.append(await measure_workload(target, workload, seed))
                if as_json:
                    print(json.dumps(rows[-1]), flush=True)

    allow_many_sockets()
    try:
        asyncio.run(measure_all())
    finally:
        if rows and not as_json:  # a late failure does not lose the earlier figures
            _print_table(rows)


@dataclass(frozen=True)
class BenchServer:
    """The server under test, with the HTTP session that sends it a workload."""

    http: aiohttp.ClientSession
    url: str
    model: str

    async def send_all(self, sessions: list[BenchSession], concurrency: int) -> list[RequestTimes]:
        async def stream(queue: Iterator[BenchSession]) -> list[RequestTimes]:
            done = []
            for arrival, bodies in queue:
                await asyncio.sleep(start + arrival - time.perf_counter())
                done += [await self.send(body) for body in bodies]
            return done

        queue, start = iter(sessions), time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                streams = [group.create_task(stream(queue)) for _ in range(concurrency)]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [times for stream in streams for times in stream.result()]

    async def send(self, body: dict[str, Any]) -> RequestTimes:
        start = time.perf_counter()
        async with self.http.post(
            f"{self.url}/v1/completions",
            data=msgspec.json.encode(body | {"model": self.model}),
            headers={"Content-Type": "application/json"},
        ) as reply:
            await raise_if_refused(reply)
            # Parsing each event would fill this process's core before the server was busy.
            stream, chunks = bytearray(), []
            async for chunk in reply.content.iter_any():
                stream += chunk
                if b'"choices"' in chunk:
                    chunks.append(time.perf_counter() - start)
            end = time.perf_counter() - start
        usage = _usage(bytes(stream))
        if (tokens := usage.get("completion_tokens", 0)) != body["max_tokens"]:
            raise SluiceError(
                f"Asked for {body['max_tokens']} tokens and got {tokens}. The server must honour "
                "ignore_eos, and have room for each request: see --scale."
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return RequestTimes(chunks or [end], end, tokens, cached)

    async def gpu_seconds(self) -> list[float] | None:
        """Sluice's counters of busy and of starved time, or None from another server."""
        if await self._read_gpu_counters() is None:
            return None
        await asyncio.sleep(3 * HEARTBEAT_INTERVAL)  # they trail the worker by a heartbeat or two
        return await self._read_gpu_counters()

    async def _read_gpu_counters(self) -> list[float] | None:
        from prometheus_client.parser import text_string_to_metric_families

        async with self.http.get(f"{self.url}/metrics") as reply:
            lines = (await reply.text(errors="replace")).splitlines()
        ours = "\n".join(line for line in lines if line.startswith(GPU_COUNTERS))
        samples = [s for family in text_string_to_metric_families(ours) for s in family.samples]
        values = [[s.value for s in samples if s.name == name] for name in GPU_COUNTERS]
        return [sum(replicas) for replicas in values] if all(values) else None


async def measure_workload(target: BenchServer, workload: Workload, seed: int) -> dict[str, Any]:
    sessions = workload.sessions(seed)
    prompt_tokens = sum(len(body["prompt"]) for session in sessions for body in session.bodies)
    before = await target.gpu_seconds()
    start, cpu_start = time.perf_counter(), time.process_time()
    requests = await target.send_all(sessions, workload.concurrency)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    gaps = sorted(b - a for each in requests for a, b in itertools.pairwise(each.chunks)) or [0]
    row = {
        "workload": workload.name,
        "seconds": round(seconds, 3),
        "output_tok_s": round(sum(each.tokens for each in requests) / seconds, 1),
        "input_tok_s": round(prompt_tokens / seconds, 1),
        "ttft_p50_ms": round(1e3 * statistics.median(each.chunks[0] for each in requests), 1),
        "tpot_p50_ms": round(1e3 * statistics.median(each.per_token for each in requests), 2),
        "gap_p99_ms": round(1e3 * gaps[int(0.99 * (len(gaps) - 1))], 1),
        "request_mean_ms": round(1e3 * statistics.mean(each.end for each in requests)),
        "client_cpu": round(cpu_seconds / seconds, 2),
    }
    if cached := [each.cached_tokens for each in requests if each.cached_tokens is not None]:
        row["cached_share"] = round(sum(cached) / prompt_tokens, 3)
    if before and (after := await target.gpu_seconds()):
        busy, starved = after[0] - before[0], after[1] - before[1]
        if busy > 0:
            row["starved_share"] = round(starved / (busy + starved), 4)
    return row


def _usage(stream: bytes) -> dict[str, Any]:
    """Read the usage, or the error, from the last few events of a whole stream."""
    for line in reversed(stream.rsplit(b"\n", 8)[-8:]):
        if (event := read_event(line)) and (usage := event.get("usage")):
            return usage
    raise SluiceError("A stream ended with no usage. The server must honour stream_options.")


async def _wait_until_ready(http: aiohttp.ClientSession, server: Server, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with http.get(f"{server.url}/health") as reply:
                        if reply.status < 500:  # a server with no such route is up too
                            return
                await asyncio.sleep(0.1)
    except TimeoutError as error:
        raise SluiceError(f"{server.url} was not healthy after {seconds:g} s.") from error


def _print_table(rows: list[dict[str, Any]]) -> None:
    keys = [key for key in COLUMNS if any(key in row for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key in keys:
        table.add_column(COLUMNS[key], justify="left" if key == "workload" else "right")
    for row in rows:
        table.add_row(*(str(row.get(key, "")) for key in keys))
    console = Console()
    console.width = max(console.width, TABLE_WIDTH)  # a narrower table would cut its figures short
    console.print(table)
