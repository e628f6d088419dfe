"""What replay data costs on the workload `rollout`, with top_k 50, in each peer's form.

    python -m benchmarks.replay [URL [FORM...]] [--clients N] [--gateways N]

With a URL it times a real server. The form `vLLM` has whatever the server's flags give it, so run
that alone on a server without them too. The other forms are the keys of SGLANG_FORMS. A form that
is named twice runs twice. Every server gets the same prompts in the same order, so use a fresh one.
`--clients` shares the requests among processes, as one takes a while to read so many bytes.

Without one, the gateway, the scheduler, Redis and the worker's host code for extras are real, at
Qwen3-30B-A3B's sizes, and the steps are paced as an H200's. It then reports each one's CPU time.
"""

import argparse
import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from benchmarks.paced_worker import PacedWorker
from sluice.kernels.runtime.device import CpuDevice
from sluice.kernels.state.rows import Bounds, Mask, Rows
from sluice.kernels.state.tables import Tables
from sluice.services.cli.clients.workloads import choose_workloads
from sluice.services.worker.service import WorkerService
from sluice.services.worker.step.extras import PinnedArrays, RowExtras
from sluice.shared.bus.connection import connect
from sluice.shared.model.folder import find_folder
from sluice.shared.protocol.messages import Plan, Result
from sluice.shared.replay import RouteShape
from tests.server import launched
from tests.support import DATA, SMOLLM2, running_redis

Json = dict[str, Any]
Services = dict[str, list[psutil.Process]]
ROWS, TOP_K, VOCAB, ROUTES = 256, 50, 151936, RouteShape(48, 8, 128)
STEP_SECONDS, TOKEN_SECONDS = 0.014, 14e-6
BOTH = {"return_sampling_mask": True, "return_routed_experts": True}
SGLANG_FORMS = {
    "SGLang, neither": {},
    "SGLang, masks": {"return_sampling_mask": True},
    "SGLang, both, the output's experts": BOTH | {"routed_experts_start_len": -1},
    "SGLang, both": BOTH,
}


class PacedExtras(PacedWorker):
    """A paced worker that lays out and reads back its extras as a real one does."""

    def __init__(self) -> None:
        super().__init__(ROWS, STEP_SECONDS)
        bounds, device = Bounds(ROWS, 8192, 16, 8192, routes=ROUTES), CpuDevice()
        self._state = Rows(Tables(device, bounds.table_shapes(VOCAB)), bounds)
        self._extras, self._arrays = RowExtras(self._state, VOCAB), PinnedArrays(device)
        self._ids = np.random.default_rng(0).integers(VOCAB, size=(ROWS + 1) * (Mask.IDS + TOP_K))

    def _step(self, plan: Plan) -> Result:
        for row in plan.release:
            self._state.release(row)
            self._extras.release(row)
        for admit in plan.admit:
            self._state.admit(admit)
            self._extras.admit(admit)
        for row, block in plan.grow:
            self._state.grow(row, [block])
        step = self._state.advance(plan.rows, plan.counts)
        self._state.tables.discard_writes()
        extras = self._extras.assign(step, np.zeros_like(step.rows), self._arrays)
        if masks := extras and extras.masks:
            masks.out[:] = self._ids[: len(masks.out)]
            masks.out[masks.places[:, 0] + Mask.COUNT] = masks.places[:, 1]
            masks.out.view(np.float32)[masks.places[:, 0] + Mask.LOGPROB] = -1.2345678
        self._step_seconds = STEP_SECONDS + TOKEN_SECONDS * step.num_tokens
        result = super()._step(plan)
        if extras:
            extras.add_to(result, np.flatnonzero(self._state.draws(step)))
        return result


@contextlib.contextmanager
def paced_server(gateways: int, **settings: Any) -> Iterator[tuple[list[str], Services]]:
    """Yield the gateways' URLs, and each service's processes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(None))  # the services' logs
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = json.loads((DATA / "published_configs.json").read_text())["Qwen3-30B-A3B-FP8"]
        (model / "config.json").write_text(json.dumps(config))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(find_folder(os.environ.get("TRAINED_MODEL", SMOLLM2)) / name, model)
        url = stack.enter_context(running_redis())
        env = {f"SLUICE_{name.upper()}": value for name, value in settings.items()}
        env |= {"SLUICE_REDIS_URL": url, "SLUICE_DATA_DIR": model / "data"}
        env["PYTHONPATH"] = ":".join([str(Path(__file__).parents[1]), *sys.path[1:]])
        start, command = partial(launched, env=env), (sys.executable, "-m", "benchmarks.replay")
        starts = {
            "gateway": [start("gateway", model) for _ in range(gateways)],
            "scheduler": [start("scheduler", model)],
            "worker": [start("--worker", command=command)],
        }
        servers = {name: list(map(stack.enter_context, own)) for name, own in starts.items()}
        for gateway in servers["gateway"]:
            gateway.wait_until_healthy()
        pids = {name: [one.process.pid for one in own] for name, own in servers.items()}
        pids["redis"] = [connect(url).info()["process_id"]]
        services = {name: list(map(psutil.Process, own)) for name, own in pids.items()}
        with contextlib.redirect_stdout(sys.__stdout__):
            yield [gateway.url for gateway in servers["gateway"]], services


async def send_all(calls: list[tuple[str, Json]], sglang: Json | None) -> list[tuple[float, int]]:
    """Send each body to its URL. Return when each reply began, and its size. None is parsed."""

    async def send(url: str, body: Json) -> tuple[float, int]:
        prompt, tokens = body["prompt"], body["max_tokens"]
        sampling = {"top_k": TOP_K, "ignore_eos": True}
        if sglang is None:
            path, sampling = "/inference/v1/generate", sampling | {"max_tokens": tokens}
            body = {"token_ids": prompt, "sampling_params": sampling | {"logprobs": 0}}
        else:
            path, sampling = "/generate", sampling | {"max_new_tokens": tokens}
            body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        async with session.post(url + path, json=body | (sglang or {})) as reply:
            assert reply.status == 200, await reply.text()
            return time.monotonic(), sum([len(data) async for data in reply.content.iter_any()])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(send(*call) for call in calls))


def run_client(sglang: Json | None, calls: list[tuple[str, Json]]) -> list[tuple[float, int]]:
    return asyncio.run(send_all(calls, sglang))


def measure(urls: list[str], forms: Iterable[str], services: Services, clients: int) -> None:
    """Run the workload in each form. `tail` is from the first reply's start to the last's end."""

    def cpu_seconds() -> np.ndarray:
        return np.array([sum(sum(one.cpu_times()[:2]) for one in own) for own in services.values()])

    [workload], (first, *rest), ours = choose_workloads(["rollout"], 1), forms, psutil.Process()
    others = set(ours.children())
    with ProcessPoolExecutor(clients) as pool:
        pool.submit(int).result()
        services = services | {"clients": list(set(ours.children()) - others)}
        for seed, name in enumerate([first, first, *rest]):  # the first run warms up
            calls = [(urls[n % len(urls)], body) for n, body in enumerate(workload.bodies(seed))]
            client = partial(run_client, None if "vLLM" in name else SGLANG_FORMS[name])
            before, start = cpu_seconds(), time.monotonic()
            shares = pool.map(client, [calls[n::clients] for n in range(clients)])
            began, sizes = zip(*(reply for share in shares for reply in share), strict=True)
            seconds, tail = (round(time.monotonic() - since, 2) for since in (start, min(began)))
            figures = {"seconds": seconds, "tail": tail, "reply_mb": round(sum(sizes) / 1e6)}
            used = zip(services, (cpu_seconds() - before).round(2).tolist(), strict=True)
            print(json.dumps({"form": name} | figures | dict(used)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?")
    parser.add_argument("forms", nargs="*", default=["vLLM", *SGLANG_FORMS])
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--gateways", type=int, default=1, help="with no URL")
    given = parser.parse_args()
    if given.url:
        return measure([given.url], given.forms, {}, given.clients)
    with paced_server(given.gateways) as (urls, services):
        measure(urls, ["vLLM, neither"], services, given.clients)
    flags = {"enable_return_routed_experts": True, "return_sampling_mask": True}
    with paced_server(given.gateways, **flags) as (urls, services):
        measure(urls, ["vLLM, both", *SGLANG_FORMS], services, given.clients)


if __name__ == "__main__":
    if "--worker" in sys.argv:
        worker: Any = PacedExtras()
        WorkerService(connect(os.environ["SLUICE_REDIS_URL"]), "0", worker).run()
    else:
        main()
