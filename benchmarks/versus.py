"""Sluice beside vLLM on one card: the cold start and the five workloads, as a table and a plot.

    python -m benchmarks.versus measure FILE sluice|vllm MODEL_FOLDER [FLAG...]   for each in turn
    python -m benchmarks.versus report FILE PLOT.svg                               needs matplotlib

A server starts with no compiled kernels. It is warmed up on a whole run of each workload, and then
timed on each at full size and at half size. Every run has prompts of its own.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.floor import floor_seconds
from sluice.services.cli.clients.bench import BenchServer, measure_workload
from sluice.services.cli.clients.client import Server as Address
from sluice.services.cli.clients.workloads import choose_workloads
from sluice.shared.model.config import read_model_config
from tests.server import SLUICE, Server
from tests.support import free_port, wait_for

COMMANDS = {"sluice": SLUICE, "vllm": (sys.executable, "-m", "vllm.entrypoints.cli.main")}
FLAGS = ["--host", "127.0.0.1", "--max-model-len", "8192", "--api-server-count", "4"]
CACHES = ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "XDG_DATA_HOME"]
RUNS = [(1, 2), (1, 0), (0.5, 1)]  # (scale, seed); the first is the warm-up

Row = dict[str, Any]


@contextlib.contextmanager
def cold_server(name: str, model: str, flags: tuple[str, ...]) -> Iterator[Server]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(
            [*COMMANDS[name], "serve", model, "--port", str(port), *FLAGS, *flags],
            env=os.environ | {cache: f"{folder}/{cache}" for cache in CACHES},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = Server(process, port, Path(log.name))
        try:
            wait_for(lambda: process.poll() is not None or server.is_healthy(), "/health", 900)
            assert process.poll() is None, server.log()[-4000:]
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


async def run_workloads(url: str, scale: float, seed: int) -> list[Row]:
    address = Address.at(url, None)
    async with address.session() as http:
        target = BenchServer(http, address.url, await address.first_model(http))
        return [await measure_workload(target, each, seed) for each in choose_workloads([], scale)]


def measure(file: str, name: str, model: str, *flags: str) -> None:
    def write(row: Row) -> None:
        print(line := json.dumps({"server": name, "model": Path(model).name} | row), flush=True)
        with Path(file).open("a") as lines:
            print(line, file=lines)

    config, began = read_model_config(Path(model)), time.monotonic()
    with cold_server(name, model, flags) as server:
        write({"scale": 1, "workload": "cold start", "seconds": round(time.monotonic() - began, 1)})
        for scale, seed in RUNS:
            rows = asyncio.run(run_workloads(server.url, scale, seed))
            for row, workload in zip(rows, choose_workloads([], scale), strict=True):
                # With experts, reads follow the routing. The floor knows one kind of layer.
                is_dense = len(set(config.layers)) == 1 and not (config.experts or config.latent)
                floor = round(floor_seconds(config, workload, seed), 3) if is_dense else None
                if (scale, seed) != RUNS[0]:
                    write({"scale": scale} | row | {"floor": floor})


def report(file: str, plot_file: str) -> None:
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    found = {(row["model"], row["workload"], row["scale"], row["server"]): row for row in rows}
    shares: dict[str, dict[str, list[float]]] = {}
    print("| Model | Workload | vLLM | Sluice | Speed-up | Half size | Floor | TTFT | TPOT |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for model, workload in dict.fromkeys(key[:2] for key in found):
        full, half = (
            [found.get((model, workload, scale, name), {}) for name in ("vllm", "sluice")]
            for scale in (1, 0.5)
        )
        cells = [model, workload, *(f"{row['seconds']:.2f}" for row in full), f"**{_gain(full)}**"]
        if floor := full[0].get("floor"):
            shares.setdefault(model, {})[workload] = [100 * floor / row["seconds"] for row in full]
        if workload != "cold start":
            cells += [
                _gain(half),
                f"{floor:.2f} ({shares[model][workload][1]:.0f}%)" if floor else "",
            ]
            cells += [", ".join(f"{row['ttft_p50_ms']:.0f}" for row in full)]
            cells += [", ".join(f"{row['tpot_p50_ms']:.1f}" for row in full if row["tpot_p50_ms"])]
        print("|", " | ".join([*cells, "", "", "", ""][:9]), "|")
    if shares:
        plot(shares, plot_file)


def _gain(pair: list[Row]) -> str:
    return f"{pair[0]['seconds'] / pair[1]['seconds']:.2f}"


def plot(shares: dict[str, dict[str, list[float]]], file: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, len(shares), figsize=(9, 3), sharey=True, squeeze=False)
    for panel, (model, workloads) in zip(panels[0], shares.items(), strict=True):
        for index, (name, colour) in enumerate([("vLLM", "#a6adb4"), ("Sluice", "#1769aa")]):
            places = [place + 0.4 * index - 0.2 for place in range(len(workloads))]
            heights = [pair[index] for pair in workloads.values()]
            panel.bar_label(panel.bar(places, heights, 0.4, label=name, color=colour), fmt="%.0f")
        panel.set(title=model, ylim=(0, 105))
        panel.set_xticks(range(len(workloads)), list(workloads))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("Floor over time taken, %")
    panels[0, -1].legend(frameon=False, loc="upper left")
    figure.savefig(file, bbox_inches="tight", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    {"measure": measure, "report": report}[sys.argv[1]](*sys.argv[2:])
