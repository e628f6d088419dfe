"""What LoRA adapters cost running servers: `chat` with none and over several, and a replacement.

    python -m benchmarks.lora ADAPTERS --write MODEL_FOLDER     prints the servers' flags
    python -m benchmarks.lora ADAPTERS URL [URL...]

The adapters are random, on all seven projections of a dense model. `over_none` is a server's
seconds over its own with no adapter, and `ratio` over the first server's. The first, which is
Sluice, then replaces an adapter five times beside running streams. Give a second run another
--seed, or its prompts are cached.
"""

import argparse
import asyncio
import json
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from sluice.services.cli.clients.bench import BenchServer, RequestTimes, measure_workload
from sluice.services.cli.clients.client import Server, raise_if_refused
from sluice.services.cli.clients.workloads import Workload, choose_workloads

ADAPTERS, RANK, REPLACEMENTS = 8, 16, 5

Row = dict[str, Any]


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
    folder.mkdir(parents=True, exist_ok=True)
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

    async def replace(self, number: int, folder: Path) -> float:
        body = {"lora_name": f"adapter-{number}", "lora_path": str(folder), "load_inplace": True}
        began = time.perf_counter()
        async with self.http.post(f"{self.url}/v1/load_lora_adapter", json=body) as reply:
            await raise_if_refused(reply)
        return time.perf_counter() - began


async def time_chat(url: str, chat: Workload, seed: int, warm_up: bool) -> list[Row]:
    """Run `chat` on the base model, and then over the adapters."""
    rows = []
    async with (address := Server.at(url, None)).session() as http:
        base = BenchServer(http, address.url, await address.first_model(http))
        for server in (base, AdaptedServer(http, address.url, "")):
            if warm_up:
                await server.send_all(
                    chat.warm_up_sessions(seed)[: chat.concurrency], chat.concurrency
                )
            rows.append(await measure_workload(server, chat, seed))
    return rows


async def time_replacements(url: str, chat: Workload, folders: list[Path]) -> Row:
    """The streams only decode, so that any long gap is a replacement's."""
    async with (address := Server.at(url, None)).session() as http:
        adapted, loads, answers = AdaptedServer(http, address.url, ""), [], []
        bodies = [body | {"prompt": body["prompt"][:8]} for body in chat.bodies(1)]
        longest = {"max_tokens": 3 * chat.output[1]}
        running = asyncio.gather(*(adapted.send(b | longest) for b in bodies[: chat.concurrency]))
        await asyncio.sleep(0.2)
        for folder in folders:
            loads.append(await adapted.replace(0, folder))
            first = BenchServer(http, address.url, "adapter-0").send(bodies[0] | {"max_tokens": 1})
            answers.append(loads[-1] + (await first).end)
        is_under_load = not running.done()
        gaps = [b - a for times in await running for a, b in pairwise(times.chunks)]
    row: Row = {"under_load": is_under_load}
    for name, seconds in {"replace": loads, "with_first_token": answers, "gap": gaps}.items():
        row[f"{name}_median_ms"] = round(1e3 * statistics.median(seconds), 1)
        row[f"{name}_most_ms"] = round(1e3 * max(seconds), 1)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", type=Path)
    parser.add_argument("urls", nargs="*")
    parser.add_argument("--write", type=Path, metavar="MODEL_FOLDER")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replace", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--warm-up", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    folders = [args.adapters.absolute() / str(n) for n in range(ADAPTERS + REPLACEMENTS)]
    if args.write:
        for seed, folder in enumerate(folders):
            write_adapter(args.write, folder, seed)
        modules = " ".join(f"adapter-{n}={folders[n]}" for n in range(ADAPTERS))
        print(
            f"--enable-lora --max-loras {ADAPTERS} --max-lora-rank {RANK} --lora-modules {modules}"
        )
    [chat], firsts = choose_workloads(["chat"], args.scale), []
    for url in args.urls:
        rows = asyncio.run(time_chat(url, chat, args.seed, args.warm_up))
        firsts = firsts or rows
        for count, row, first in zip((0, ADAPTERS), rows, firsts, strict=True):
            shares = {"over_none": rows[0]["seconds"], "ratio": first["seconds"]}
            shares = {name: round(row["seconds"] / other, 3) for name, other in shares.items()}
            print(json.dumps({"url": url, "adapters": count} | shares | row), flush=True)
    for url in args.urls[: args.replace]:
        row = asyncio.run(time_replacements(url, chat, folders[ADAPTERS:]))
        print(json.dumps({"url": url} | row), flush=True)


if __name__ == "__main__":
    main()
