"""Whether any process grows with the requests that it has served: two replicas of a tiny model.

    python -m benchmarks.growth [REQUESTS]

It prints each process's resident memory after a tenth of the requests and after all, and fails if
one has grown by more than 5%.
"""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from tests.rig.cluster import PARTS, Cluster, cluster
from tests.rig.mesh import host_gib
from tests.rig.reference import write_checkpoint
from tests.services.worker.byte_tokenizer import write_byte_tokenizer

CLIENTS, LIMIT = 64, 0.05


def body_of(number: int) -> dict[str, Any]:
    """Make the body of the numbered request.

    Groups of four share a prefix that is never seen again, so every tier keeps evicting.
    """
    stem, dice = random.Random(number // 4).choices(range(3, 2500), k=16), random.Random(number)
    body = {"prompt": [*stem, dice.randrange(3, 2500)], "max_tokens": dice.randint(1, 2)}
    body |= {"stream": number % 2 == 0, "logprobs": dice.choice([None, None, 0, 3])}
    if number % 100 == 0:  # its client hangs up
        body |= {"max_tokens": 200, "ignore_eos": True}
    elif number % 100 == 1:
        body |= {"guided_regex": f"[a-z]{{{dice.randint(1, 200)}}}"}
    return body


async def send(url: str, numbers: range) -> None:
    async def client() -> None:
        for number in queue:
            async with session.post(f"{url}/v1/completions", json=body_of(number)) as reply:
                assert reply.status == 200, await reply.text()
                if number % 100:
                    assert b'"error"' not in await reply.read()

    queue = iter(numbers)
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def resident(server: Cluster) -> dict[str, tuple[int, float]]:
    """Each process's id and MiB."""
    server.wait_until_idle()
    processes = {
        f"{name} {id}": server.part(id, name) for id in server.replicas() for name in PARTS
    }
    processes |= {name: server.children(name)[0] for name in ("gateway", "redis-server")}
    processes["grammar checker"] = processes["gateway"].children()[0]
    processes["supervisor"] = psutil.Process(server.server.process.pid)
    return {name: (p.pid, p.memory_info().rss / 2**20) for name, p in processes.items()}


def main() -> None:
    total = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = {
            "kv_store": folder / "store",
            "kv_store_size": host_gib(512),
            "kv_fetch": "auto",
        }
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        settings |= {"replicas": 2, "max_num_seqs": 32, "load_format": "dummy"}
        model = write_byte_tokenizer(write_checkpoint(folder / "model", 0, num_hidden_layers=1))
        server = stack.enter_context(cluster(folder, model, **settings))
        readings = []
        for tenth in range(10):
            asyncio.run(send(server.url, range(total * tenth // 10, total * (tenth + 1) // 10)))
            readings.append(resident(server))
            print(tenth + 1, {name: round(mib, 1) for name, (_, mib) in readings[-1].items()})
    grown = []
    for name, (pid, first) in readings[0].items():
        last_pid, last = readings[-1][name]
        assert pid == last_pid, f"the {name} was restarted"
        grown.append(growth := last / first - 1)
        figures = {"first_mib": round(first, 1), "last_mib": round(last, 1)}
        print(json.dumps({"process": name} | figures | {"growth": round(growth, 4)}))
    sys.exit(max(grown) > LIMIT)


if __name__ == "__main__":
    main()
