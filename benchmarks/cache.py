"""The cache tiers, clears, weight updates and sleep, measured on a running server.

    sluice serve MODEL_FOLDER --max-model-len 8192 &
    python benchmarks/cache.py MODEL_FOLDER [SECTION...]

It must run on the server's machine, and have the server to itself: it clears the cache and changes
the weights. It prints a JSON line a figure, and goes on past a section that fails.
"""

import argparse
import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import msgspec
import numpy as np
from cache_load import Json, Session, write_variant

from sluice.services.cli.clients.client import Server
from sluice.shared.bus import redis_keys
from sluice.shared.bus.celery import TRANSFER_TASK, celery_app
from sluice.shared.bus.connection import connect
from sluice.shared.bus.gate import Gate
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Transfer, TransferKind, TransferStatus
from sluice.shared.settings import Settings

Options = argparse.Namespace
SWAP_BLOCKS = 256  # in each task of the `swap` section


def report(figure: str, **values: object) -> None:
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in values.items()}
    print(json.dumps({"figure": figure} | rounded), flush=True)


async def prefix(session: Session, options: Options) -> None:
    """The first token of a long prompt, recomputed and from the host tier."""
    await session.complete(session.prompt(options.prefix), 1)
    await session.call("/admin/cache/clear")
    before = [await session.moved(kind) for kind in ("save", "load")]
    prompts, cold = [session.prompt(options.prefix + 1) for _ in range(5)], []
    for prompt in prompts:
        cold.append(await session.complete(prompt, 1))
        await asyncio.sleep(0.3)
    from_device = [await session.complete(prompt, 1) for prompt in prompts]
    await session.call("/admin/cache/clear", tiers=["device"])
    warm = [await session.complete(prompt, 1) for prompt in prompts]
    slow, fast = (median(seconds for _, seconds in replies) for replies in (cold, warm))
    report(
        "prefix",
        recomputed_ms=1000 * slow,
        from_host_ms=1000 * fast,
        times_sooner=slow / fast,
        cached=[reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply, _ in warm],
        # Not against the recomputed reply, whose last token went through other kernels.
        equals_device_hit=[_output(r) for r, _ in warm] == [_output(r) for r, _ in from_device],
    )
    await asyncio.sleep(0.6)  # for the replica's next heartbeat
    for kind, start in zip(("save", "load"), before, strict=True):
        nbytes, seconds = await session.moved(kind) - start
        report(f"{kind}_of_prefixes", gb=nbytes / 1e9, gb_s=nbytes / 1e9 / max(seconds, 1e-9))


async def swap(session: Session, options: Options) -> None:
    """Decoding beside swaps that never stop, against the quiet time before and after."""
    epoch = (await session.call("/admin/cache/clear"))[0]["epoch"]
    try:
        async with session.load(options.streams, options.prompt, 6 * options.output) as load:
            await asyncio.sleep(options.window)
            quiet = await load.rate(options.window)
            for kind in ("save", "load"):
                with _swapping(options.redis_url, kind, epoch) as moved:
                    await asyncio.sleep(0.3)
                    began, first = time.perf_counter(), sum(moved)
                    busy = await load.rate(options.window)
                    gb_s = (sum(moved) - first) / 1e9 / (time.perf_counter() - began)
                await asyncio.sleep(0.3)
                before, quiet = quiet, await load.rate(options.window)
                slowdown = 1 - busy / ((before + quiet) / 2)
                report(f"{kind}_beside_decoding", gb_s=gb_s, slowdown=slowdown, tokens_s=busy)
    finally:
        await session.call("/admin/cache/clear")  # the swaps overwrote what the tiers held


@contextlib.contextmanager
def _swapping(redis_url: str, kind: TransferKind, epoch: int) -> Iterator[list[int]]:
    """Send the transfer service tasks of our own, on the last blocks, which no request reaches."""
    client, app = connect(redis_url), celery_app(redis_url, "0")
    replica, service = client.mget(redis_keys.replica_status("0"), redis_keys.transfer_status("0"))
    pool = msgspec.msgpack.decode(replica, type=ReplicaStatus).transfers.assignment.pool
    holder = msgspec.msgpack.decode(service, type=TransferStatus)
    slots = list(range(1, min(SWAP_BLOCKS, holder.slots, pool.num_blocks // 4) + 1))
    blocks = [pool.num_blocks + 1 - slot for slot in slots]
    gate, moved, stop = Gate(client, "0"), [], threading.Event()

    def one_after_another() -> None:
        while not stop.is_set():
            gate.issue(ticket := uuid.uuid4().hex)
            task = Transfer(ticket, kind, epoch, pool.id, holder.process, [], blocks, slots)
            app.send_task(TRANSFER_TASK, [msgspec.json.encode(task).decode()])
            while client.hexists(redis_keys.tickets("0"), ticket):
                time.sleep(0.003)
            moved.append(len(slots) * pool.block_bytes)

    threads = [threading.Thread(target=one_after_another, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        yield moved
    finally:
        stop.set()
        for thread in threads:
            thread.join(10)


async def clear(session: Session, options: Options) -> None:
    """A clear while the streams decode, and one while they are being prefilled again."""
    decoding, prefilling = [], []
    async with session.load(options.streams, options.prompt, 4 * options.output) as load:
        for round in range(7):
            await asyncio.sleep(0.2)
            decoding.append((await session.call("/admin/cache/clear"))[1] * 1000)
            if round >= 5:
                prefilling.append((await session.call("/admin/cache/clear"))[1] * 1000)
            await load.until_all_move()
    report("clear", median_ms=median(decoding), max_ms=max(decoding))
    report("clear_in_prefill", max_ms=max(prefilling))


async def update(session: Session, options: Options) -> None:
    """Two updates under load. The first also pins the host memory that stages them."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, scale in (("first", 1.01), ("second", 1.02)):
            folder, version = Path(scratch) / name, uuid.uuid4().hex
            write_variant(options.model, folder, scale)
            async with session.load(options.streams, options.prompt, 6 * options.output) as load:
                usual, first = await load.rate(options.window / 2), len(load.arrivals)
                _, seconds = await session.call(
                    "/admin/weights", model=str(folder), version=version
                )
                await asyncio.sleep(0.1)
                await load.until_all_move()
            old = [a for a in load.arrivals[first:] if a.version != version]
            new = [a for a in load.arrivals[first:] if a.version == version]
            resumed = {arrival.stream: arrival.time for arrival in reversed(new)}
            report(
                f"{name}_update",
                call_s=seconds,
                stall_s=new[0].time - old[-1].time,  # the first step of prefill included
                prefill_again_s=max(resumed.values()) - new[0].time,
                longest_gap_while_staging_s=float(np.diff([a.time for a in old]).max()),
                speed_while_staging=sum(a.tokens for a in old)
                / (old[-1].time - old[0].time)
                / usual,
                context_tokens=options.prompt + sum(a.tokens for a in old) // options.streams,
            )


async def sleep(session: Session, options: Options) -> None:
    """Time sleep and wake at levels 1, 2 and 1.

    After an update the host has the weights already, and after level 2 it does not.
    """
    prompt = session.prompt(12)  # less than a block, so that no tier is involved
    for level in (1, 2, 1):
        before, awake = (await session.complete(prompt, 32))[0], _card_mib()
        _, sleep_s = await session.call("/admin/sleep", level=level, timeout=300)
        asleep = _card_mib()
        _, wake_s = await session.call("/admin/wake", timeout=300)
        after = (await session.complete(prompt, 32))[0]
        report(
            f"sleep_level_{level}",
            given_back=1 - asleep / awake if awake else None,
            mib=[awake, asleep, _card_mib()],
            sleep_s=sleep_s,
            wake_s=wake_s,
            same_output=_output(before) == _output(after),
        )
    await prefix(session, options)  # on the new pool


async def workloads(session: Session, options: Options) -> None:
    """`sluice bench` with transfers paused, then running. It runs only if it is named."""
    seconds = []
    for resume in (False, True):
        await session.call("/admin/cache/clear", resume=resume)
        command = [sys.executable, "-m", "sluice.services.cli", "bench", "--json", "--no-warm-up"]
        command += ["--url", session.url, "--scale", str(options.scale), *options.workloads]
        lines = await asyncio.to_thread(subprocess.check_output, command)
        seconds.append({r["workload"]: r["seconds"] for r in map(json.loads, lines.splitlines())})
    for name, off in seconds[0].items():
        report(
            f"{name}_with_host_tier", off_s=off, on_s=(on := seconds[1][name]), loss=1 - off / on
        )


def _output(reply: Json) -> tuple[list[int], list[float]]:
    return reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["token_logprobs"]


def _card_mib() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


SECTIONS = {f.__name__: f for f in (prefix, swap, clear, update, sleep, workloads)}


async def main(options: Options) -> None:
    server = Server.at(f"127.0.0.1:{options.port}", None)
    async with server.session() as http:
        session = Session(http, server.url)
        for _ in range(300):  # the host pool is pinned after the server is up
            if (await session.status())["replicas"][0]["blocks"]["host"]["total"]:
                break
            await asyncio.sleep(0.1)
        report("server", **(await session.status())["replicas"][0]["blocks"])
        for name in options.sections or list(SECTIONS)[:-1]:
            try:
                async with asyncio.timeout(None if name == "workloads" else options.limit):
                    await SECTIONS[name](session, options)
            except Exception:
                report(name, error=traceback.format_exc(-3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder that the server was started on")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--redis-url", help="default: the private Redis of the server on --port")
    parser.add_argument("--prefix", type=int, default=4096, help="tokens")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=512, help="tokens of each stream")
    parser.add_argument(
        "--output", type=int, default=1024, help="a stream makes up to 6 times this"
    )
    parser.add_argument(
        "--window", type=float, default=1.5, help="seconds that a rate is taken over"
    )
    parser.add_argument("--workloads", nargs="+", default=[], help="default: all five")
    parser.add_argument("--scale", type=float, default=1, help="of the workloads")
    parser.add_argument("--limit", type=float, default=120, help="seconds for a section")
    arguments = parser.parse_args()
    folder = Settings(model="unused", port=arguments.port).data_folder
    arguments.redis_url = arguments.redis_url or f"unix://{folder}/redis.sock"
    asyncio.run(main(arguments))
