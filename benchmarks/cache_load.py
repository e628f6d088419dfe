"""What `cache.py` measures with: a server's routes, a steady load of streams, and other weights."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from sluice.services.cli.clients.client import raise_if_refused, read_event
from sluice.services.worker.weights.checkpoint import read_checkpoint
from sluice.shared.model.folder import INDEX, read_weight_map, weights_entry

Json = dict[str, Any]
NORM = "model.norm.weight"


@dataclass
class Arrival:
    time: float
    stream: int
    tokens: int
    version: str


@dataclass
class Session:
    http: aiohttp.ClientSession
    url: str
    dice: random.Random = field(default_factory=random.Random)

    def prompt(self, tokens: int) -> list[int]:
        return self.dice.choices(range(10, 2000), k=tokens)

    async def call(self, path: str, **body: object) -> tuple[Json, float]:
        """Return the reply and the seconds that it took."""
        began = time.perf_counter()
        async with self.http.post(self.url + path, json=body) as reply:
            await raise_if_refused(reply)
            return await reply.json(), time.perf_counter() - began

    async def complete(self, prompt: list[int], tokens: int) -> tuple[Json, float]:
        options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return await self.call("/v1/completions", prompt=prompt, max_tokens=tokens, **options)

    async def status(self) -> Json:
        async with self.http.get(f"{self.url}/admin/status") as reply:
            await raise_if_refused(reply)
            return await reply.json()

    async def moved(self, kind: str) -> np.ndarray:
        """The bytes and the seconds of all transfers of a kind so far."""
        async with self.http.get(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        samples = [s for family in families for s in family.samples if s.labels.get("kind") == kind]
        names = ["sluice:transfer_bytes_total", "sluice:transfer_seconds_total"]
        return np.array([sum(s.value for s in samples if s.name == name) for name in names])

    @contextlib.asynccontextmanager
    async def load(self, streams: int, prompt: int, output: int) -> AsyncIterator["Load"]:
        """Streams that start again as they end. It yields once all of them are decoding."""
        load = Load(streams)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._stream_forever(load, stream, prompt, output))
                for stream in range(streams)
            ]
            await load.until_all_move()
            yield load
            for task in tasks:
                task.cancel()

    async def _stream_forever(self, load: "Load", stream: int, prompt: int, output: int) -> None:
        while True:
            body = {"prompt": self.prompt(prompt), "max_tokens": output, "stream": True}
            body |= {"temperature": 0.6, "ignore_eos": True, "return_token_ids": True}
            async with self.http.post(f"{self.url}/v1/completions", json=body) as reply:
                await raise_if_refused(reply)
                async for line in reply.content:
                    if (event := read_event(line)) and (
                        ids := event["choices"][0].get("token_ids")
                    ):
                        now, version = time.perf_counter(), event["weight_version"]
                        load.arrivals.append(Arrival(now, stream, len(ids), version))


class Load:
    def __init__(self, streams: int) -> None:
        self.streams = streams
        self.arrivals: list[Arrival] = []

    async def until_all_move(self) -> None:
        first = len(self.arrivals)
        while len({arrival.stream for arrival in self.arrivals[first:]}) < self.streams:
            await asyncio.sleep(0.05)

    async def rate(self, seconds: float) -> float:
        """Tokens a second, from now on."""
        first = len(self.arrivals)
        await asyncio.sleep(seconds)
        window = self.arrivals[first:]
        return sum(arrival.tokens for arrival in window[1:]) / (window[-1].time - window[0].time)


def write_variant(model: Path, folder: Path, scale: float) -> Path:
    """A checkpoint with another digest: links to the model's files, and a new final norm."""
    folder.mkdir()
    for path in model.iterdir():
        if path.name != INDEX:  # model.safetensors would win over the new index
            name = f"base-{path.name}" if path.suffix == ".safetensors" else path.name
            (folder / name).symlink_to(path.resolve())
    tensors = read_checkpoint(model)
    if weights_entry(model) == INDEX:
        files = {name: f"base-{file}" for name, file in read_weight_map(model / INDEX).items()}
    else:
        files = dict.fromkeys(tensors, "base-model.safetensors")
    save_file({NORM: tensors[NORM].astype(np.float32) * scale}, folder / "norm.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": files | {NORM: "norm.safetensors"}}))
    return folder
