"""Embeddings from running servers of one model, Sluice's or vLLM's: their speed and their bits.

    python -m benchmarks.embeddings URL [URL...] [--scale 1]

The servers take turns, on the same random token ids, none of which is cached. Each workload is
warmed up, and then timed three times. `ratio` is a server's median seconds over the first one's.
"""

import argparse
import asyncio
import base64
import json
import statistics
import time
from typing import NamedTuple

import aiohttp
import numpy as np

RUNS = 3
IDS = 100, 2000  # that any vocabulary has


class EmbeddingLoad(NamedTuple):
    """So many requests, each of so many inputs of about so many tokens, so many at once."""

    requests: int
    inputs: int
    tokens: int
    at_once: int


LOADS = {
    "query": EmbeddingLoad(100, 1, 32, 1),
    "queries": EmbeddingLoad(2000, 1, 32, 64),
    "passages": EmbeddingLoad(32, 32, 256, 8),
    "documents": EmbeddingLoad(16, 2, 4096, 4),
}


def draw_inputs(load: EmbeddingLoad, dice: np.random.Generator) -> list[list[list[int]]]:
    lengths = dice.integers(load.tokens // 2, load.tokens * 3 // 2 + 1, load[:2])
    return [[dice.integers(*IDS, length).tolist() for length in row] for row in lengths]


async def embed(url: str, requests: list, at_once: int) -> tuple[float, np.ndarray]:
    """Return the seconds that the requests took, without any JSON's making, and their vectors."""
    headers, replies = {"Content-Type": "application/json"}, {}
    async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as http:
        async with http.get("/v1/models") as listed:
            model = (await listed.json())["data"][0]["id"]
        fields = {"model": model, "encoding_format": "base64"}
        waiting = enumerate([json.dumps(fields | {"input": each}).encode() for each in requests])

        async def send() -> None:
            for index, body in waiting:
                async with http.post("/v1/embeddings", data=body) as reply:
                    replies[index] = await reply.read()

        began = time.perf_counter()
        await asyncio.gather(*(send() for _ in range(at_once)))
        seconds = time.perf_counter() - began
    items = (item for index in sorted(replies) for item in json.loads(replies[index])["data"])
    return seconds, np.array(
        [np.frombuffer(base64.b64decode(i["embedding"]), "<f4") for i in items]
    )


async def measure(
    name: str, load: EmbeddingLoad, urls: list[str], dice: np.random.Generator
) -> None:
    seconds, vectors, tokens = {url: [] for url in urls}, {}, []
    for _ in range(1 + RUNS):
        requests = draw_inputs(load, dice)
        tokens.append(sum(len(ids) for request in requests for ids in request))
        for url in urls:
            took, vectors[url] = await embed(url, requests, load.at_once)
            seconds[url].append(took)
    alone = [[request[0]] for request in requests[:16]]
    for url in urls:
        median, first = (statistics.median(seconds[one][1:]) for one in (url, urls[0]))
        again = (await embed(url, alone, 1))[1]
        same = (again == vectors[url][:: load.inputs][: len(alone)]).all(axis=1)
        row = {
            "workload": name,
            "url": url,
            "seconds": round(median, 3),
            "ratio": round(median / first, 2),
            "tokens_a_second": round(sum(tokens[1:]) / sum(seconds[url][1:])),
            "ms_a_request": round(
                1e3 * median * min(load.at_once, load.requests) / load.requests, 2
            ),
            "same_bits_alone": f"{same.sum()} of {len(same)}",
            "least_cosine": round(float(cosines(vectors[url], vectors[urls[0]]).min()), 5),
        }
        print(json.dumps(row), flush=True)


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the requests")
    parser.add_argument("--workloads", nargs="+", choices=LOADS, default=[*LOADS])
    args, dice = parser.parse_args(), np.random.default_rng()  # or a second run would be cached
    for name in args.workloads:
        load = LOADS[name]._replace(requests=max(round(LOADS[name].requests * args.scale), 1))
        asyncio.run(measure(name, load, args.urls, dice))


if __name__ == "__main__":
    main()
