"""Sluice beside vLLM on one card: the cold start and eleven workloads, as a table and a plot.

    python -m benchmarks.versus measure FILE sluice|vllm MODEL_FOLDER [FLAG...]   for each in turn
    python -m benchmarks.versus report FILE PLOT.svg                               needs matplotlib

A server starts with no compiled kernels. Each workload is warmed up, and then timed at full size
and at half size. Every run has prompts of its own. `overflow` gets a second server, with a small
pool and a host tier. WORKLOADS may name some, apart by spaces.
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

from benchmarks.floor import ALL_WORKLOADS, floor_seconds
from sluice.services.cli.clients.bench import BenchServer, measure_workload
from sluice.services.cli.clients.client import Server as Address
from sluice.services.cli.clients.workloads import Workload, choose_workloads
from sluice.services.cli.process_setup import allow_many_sockets
from sluice.shared.model.config import read_model_config
from tests.server import SLUICE, Server
from tests.support import free_port, wait_for

COMMANDS = {"sluice": SLUICE, "vllm": (sys.executable, "-m", "vllm.entrypoints.cli.main")}
FLAGS = ["--host", "127.0.0.1", "--api-server-count", "4"]
CACHES = ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "XDG_DATA_HOME"]
RUNS = [(1, 0), (0.5, 1)]  # (scale, seed)
SMALL_POOL = {  # of 64,000 tokens, and 40 GiB of host memory
    "sluice": ("--num-device-blocks", "4000", "--swap-space", "40"),
    "vllm": ("--num-gpu-blocks-override", "4000", "--kv-offloading-size", "40"),
}
LATENCIES = {"mean request": "request_mean_ms", "p99 gap": "gap_p99_ms"}  # shown for `arrivals`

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


async def run_workload(url: str, workload: Workload, seed: int, warm_up: bool) -> Row:
    address = Address.at(url, None)
    async with address.session() as http:
        target = BenchServer(http, address.url, await address.first_model(http))
        if warm_up:
            await target.send_all(workload.warm_up_sessions(seed), workload.concurrency)
        return await measure_workload(target, workload, seed)


def measure(file: str, name: str, model: str, *flags: str) -> None:
    def write(row: Row) -> None:
        print(line := json.dumps({"server": name, "model": Path(model).name} | row), flush=True)
        with Path(file).open("a") as lines:
            print(line, file=lines)

    def run(server: Server, names: list[str]) -> None:
        for scale, seed in RUNS:
            for workload in choose_workloads(names, scale):
                row = asyncio.run(run_workload(server.url, workload, seed, warm_up=scale == 1))
                floor = floor_seconds(config, workload, seed)
                write({"scale": scale} | row | {"floor": floor and round(floor, 3)})

    allow_many_sockets()
    names = os.environ.get("WORKLOADS", "").split() or ALL_WORKLOADS
    config, began = read_model_config(Path(model)), time.monotonic()
    if roomy := [each for each in names if each != "overflow"]:
        with cold_server(name, model, flags) as server:
            seconds = round(time.monotonic() - began, 1)
            write({"scale": 1, "workload": "cold start", "seconds": seconds})
            run(server, roomy)
    if "overflow" in names:
        with cold_server(name, model, (*flags, *SMALL_POOL[name])) as server:
            run(server, ["overflow"])


def report(file: str, plot_file: str) -> None:
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    for row in [row for row in rows if row["workload"] == "arrivals"]:  # whose length is fixed
        rows.remove(row)
        for name, key in LATENCIES.items():
            rows.append(row | {"workload": f"arrivals: {name}", "seconds": row[key] / 1e3})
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
    figure, panels = pyplot.subplots(
        1, len(shares), figsize=(7 * len(shares), 3), sharey=True, squeeze=False
    )
    for panel, (model, workloads) in zip(panels[0], shares.items(), strict=True):
        for index, (name, colour) in enumerate([("vLLM", "#a6adb4"), ("Sluice", "#1769aa")]):
            places = [place + 0.4 * index - 0.2 for place in range(len(workloads))]
            heights = [pair[index] for pair in workloads.values()]
            panel.bar_label(panel.bar(places, heights, 0.4, label=name, color=colour), fmt="%.0f")
        panel.set(title=model, ylim=(0, 105))
        panel.set_xticks(range(len(workloads)), list(workloads), rotation=30)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("Floor over time taken, %")
    panels[0, -1].legend(frameon=False, loc="upper left")
    figure.savefig(file, bbox_inches="tight", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    {"measure": measure, "report": report}[sys.argv[1]](*sys.argv[2:])
