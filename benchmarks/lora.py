"""What LoRA adapters cost a server: `chat` with none and over several, and a replacement.

    python -m benchmarks.lora sluice|vllm MODEL_FOLDER [FLAG...]

The server starts with --enable-lora, and the adapters are random, on all seven projections of a
dense model. Sluice loads them after the first run, and last replaces one five times beside running
streams. vLLM gets them as --lora-modules. ADAPTERS (8), RANK (16) and SCALE (1) may be set. For a
server without the flag, see `benchmarks.versus`.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.versus import cold_server
from sluice.services.cli.clients.bench import BenchServer, RequestTimes, measure_workload
from sluice.services.cli.clients.client import Server, raise_if_refused
from sluice.services.cli.clients.workloads import choose_workloads

ADAPTERS, RANK = int(os.environ.get("ADAPTERS", 8)), int(os.environ.get("RANK", 16))
REPLACEMENTS = 5


def projections(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The outputs and the inputs of a layer's modules."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    width = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (width * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    shapes = {f"self_attn.{k}_proj": v for k, v in (attention | {"o": (hidden, queries)}).items()}
    return shapes | {f"mlp.{name}_proj": shape for name, shape in mlp.items()}


def write_adapter(model: Path, folder: Path, seed: int) -> Path:
    config, tensors = json.loads((model / "config.json").read_text()), {}
    dice, modules = np.random.default_rng(seed), projections(config)
    for module, (outputs, inputs) in modules.items():
        for side, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            values = (0.02 * dice.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)
            for layer in range(config["num_hidden_layers"]):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight"
                tensors[name] = np.roll(values, layer)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.rpartition(".")[2] for module in modules]
    saved = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(saved))
    return folder


@dataclass(frozen=True)
class AdaptedServer(BenchServer):
    """Spreads the requests over the adapters, by their prompts."""

    async def send(self, body: dict[str, Any]) -> RequestTimes:
        name = f"adapter-{sum(body['prompt']) % ADAPTERS}"
        return await BenchServer(self.http, self.url, name).send(body)

    async def load(self, number: int, folder: Path, replaces: bool = False) -> float:
        body = {
            "lora_name": f"adapter-{number}",
            "lora_path": str(folder),
            "load_inplace": replaces,
        }
        began = time.perf_counter()
        async with self.http.post(f"{self.url}/v1/load_lora_adapter", json=body) as reply:
            await raise_if_refused(reply)
        return time.perf_counter() - began


async def measure(url: str, folders: list[Path], loads: bool) -> None:
    def report(what: str, row: dict[str, Any]) -> None:
        print(json.dumps({"adapters": what} | row), flush=True)

    [chat], address = (
        choose_workloads(["chat"], float(os.environ.get("SCALE", 1))),
        Server.at(url, None),
    )
    async with address.session() as http:
        base = BenchServer(http, address.url, await address.first_model(http))
        adapted = AdaptedServer(http, address.url, "")
        await base.send_all(chat.warm_up_sessions(0)[: chat.concurrency], chat.concurrency)
        report("none", await measure_workload(base, chat, 0))
        for number in range(ADAPTERS if loads else 0):
            await adapted.load(number, folders[number])
        await adapted.send_all(chat.warm_up_sessions(0)[: chat.concurrency], chat.concurrency)
        report(f"{ADAPTERS} of rank {RANK}", await measure_workload(adapted, chat, 0))
        if not loads:
            return

        # Streams that only decode, so that any long gap is the replacement's.
        bodies = [body | {"prompt": body["prompt"][:8]} for body in chat.bodies(1)]
        longest = 4 * chat.output[1]
        streams = [
            adapted.send(body | {"max_tokens": longest}) for body in bodies[: chat.concurrency]
        ]
        running, seconds = asyncio.gather(*streams), []
        await asyncio.sleep(0.2)
        for folder in folders[ADAPTERS:]:
            seconds.append(await adapted.load(0, folder, replaces=True))
            await BenchServer(http, address.url, "adapter-0").send(bodies[0] | {"max_tokens": 1})
        is_under_load = not running.done()
        gaps = [b - a for times in await running for a, b in pairwise(times.chunks)]
        row = {"median_s": statistics.median(seconds), "most_s": max(seconds)}
        row |= {"gap_median_s": statistics.median(gaps), "gap_most_s": max(gaps)}
        report("replaced", {k: round(v, 4) for k, v in row.items()} | {"under_load": is_under_load})


def main(name: str, model: str, *flags: str) -> None:
    lora = "--enable-lora", "--max-loras", str(ADAPTERS), "--max-lora-rank", str(RANK)
    with tempfile.TemporaryDirectory() as scratch:
        seeds = range(ADAPTERS + REPLACEMENTS)
        folders = [write_adapter(Path(model), Path(scratch, str(seed)), seed) for seed in seeds]
        if name == "vllm":
            flags += ("--lora-modules", *(f"adapter-{n}={folders[n]}" for n in range(ADAPTERS)))
        with cold_server(name, model, (*lora, *flags)) as server:
            asyncio.run(measure(server.url, folders, loads=name == "sluice"))


if __name__ == "__main__":
    main(*sys.argv[1:])
