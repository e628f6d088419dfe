"""What replay data costs on the workload `rollout`, with top_k 50, in each peer's form.

    python -m benchmarks.replay [URL [FORM...]]

With a URL it times a real server. The form `vLLM` has whatever the server's flags give it, so run
that alone on a server without them too. The other forms are the keys of SGLANG_FORMS. A form that
is named twice runs twice. Every server gets the same prompts in the same order, so use a fresh one.

Without one, the gateway, the scheduler, Redis and the worker's host code for extras are real, at
Qwen3-30B-A3B's sizes, and the steps are paced as an H200's. It then reports each one's CPU time.
"""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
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
def paced_server(**settings: Any) -> Iterator[tuple[str, dict[str, psutil.Process]]]:
    """Yield the gateway's URL, and each service's process."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(None))  # the services' logs
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = json.loads((DATA / "published_configs.json").read_text())["Qwen3-30B-A3B-FP8"]
        (model / "config.json").write_text(json.dumps(config))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(find_folder(SMOLLM2) / name, model)
        url = stack.enter_context(running_redis())
        env = {f"SLUICE_{name.upper()}": value for name, value in settings.items()}
        env |= {"SLUICE_REDIS_URL": url, "SLUICE_DATA_DIR": model / "data"}
        env["PYTHONPATH"] = ":".join([str(Path(__file__).parents[1]), *sys.path[1:]])
        servers = {
            name: stack.enter_context(launched(name, model, env=env))
            for name in ("gateway", "scheduler")
        }
        command = sys.executable, "-m", "benchmarks.replay"
        servers["worker"] = stack.enter_context(launched("--worker", env=env, command=command))
        servers["gateway"].wait_until_healthy()
        pids = {name: server.process.pid for name, server in servers.items()}
        pids["redis"] = connect(url).info()["process_id"]
        with contextlib.redirect_stdout(sys.__stdout__):
            yield servers["gateway"].url, {name: psutil.Process(pid) for name, pid in pids.items()}


async def rollout(url: str, seed: int, sglang: Json | None) -> Json:
    """Run the workload. Replies are read, and not parsed."""

    async def size_of(body: Json) -> int:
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
            return sum([len(data) async for data in reply.content.iter_any()])

    [workload], start = choose_workloads(["rollout"], 1), time.monotonic()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        size = sum(await asyncio.gather(*map(size_of, workload.bodies(seed))))
    return {"seconds": round(time.monotonic() - start, 2), "reply_mb": round(size / 1e6)}


def measure(url: str, forms: Iterable[str], services: dict[str, psutil.Process]) -> None:
    def cpu_seconds() -> np.ndarray:
        return np.array([sum(process.cpu_times()[:2]) for process in services.values()])

    first, *rest = forms
    for seed, name in enumerate([first, first, *rest]):  # the first run warms up
        before = cpu_seconds()
        figures = asyncio.run(rollout(url, seed, None if "vLLM" in name else SGLANG_FORMS[name]))
        used = zip(services, (cpu_seconds() - before).round(2).tolist(), strict=True)
        print(json.dumps({"form": name} | figures | dict(used)), flush=True)


if __name__ == "__main__":
    if "--worker" in sys.argv:
        worker: Any = PacedExtras()
        WorkerService(connect(os.environ["SLUICE_REDIS_URL"]), "0", worker).run()
    elif sys.argv[1:]:
        measure(sys.argv[1], sys.argv[2:] or ["vLLM", *SGLANG_FORMS], {})
    else:
        with paced_server() as (url, services):
            measure(url, ["vLLM, neither"], services)
        flags = {"enable_return_routed_experts": True, "return_sampling_mask": True}
        with paced_server(**flags) as (url, services):
            measure(url, ["vLLM, both", *SGLANG_FORMS], services)
