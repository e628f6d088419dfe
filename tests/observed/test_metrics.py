"""/metrics over two gateways, and a real Prometheus on the shipped rules and dashboards."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.observed.support import DASHBOARDS, MONITORING, PANELS
from tests.rig.mesh import P_BLOCKS, P_CACHED, P
from tests.support import free_port, need_program, wait_for

VLLM_SERIES = """
    request_prompt_tokens_bucket request_generation_tokens_bucket request_queue_time_seconds_sum
    request_prefill_time_seconds_sum request_decode_time_seconds_sum iteration_tokens_total_count
    request_max_num_generation_tokens_sum request_time_per_output_token_seconds_bucket
"""


def test_every_gateway_reports_the_sums_of_all_replies(observed):
    before = observed.settled_scrape()
    bodies = [{"prompt": P, "max_tokens": 5 + n, "ignore_eos": True} for n in range(20)]
    bodies += [{"prompt": P[:40], "max_tokens": 30, "stop": ["onerror"]}] * 4
    usages = [observed.http.post("/v1/completions", json=body).json()["usage"] for body in bodies]
    assert observed.http.post("/v1/completions", json={"prompt": []}).status_code == 400
    prompt, output = (sum(u[f"{kind}_tokens"] for u in usages) for kind in ("prompt", "completion"))
    hits = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert hits >= 19 * P_CACHED

    observed.settled_scrape()
    for after in (observed.scrape() for _ in range(8)):
        for name, labels, expected in [
            ("vllm:prompt_tokens_total", {}, prompt),
            ("vllm:generation_tokens_total", {}, output),
            ("vllm:prefix_cache_queries_total", {}, prompt),
            ("vllm:prefix_cache_hits_total", {}, hits),
            ("vllm:request_success_total", {"finished_reason": "length"}, 20),
            ("vllm:request_success_total", {"finished_reason": "stop"}, 4),
            ("vllm:time_to_first_token_seconds_count", {}, 24),
            ("vllm:inter_token_latency_seconds_count", {}, output - 24),
            ("vllm:e2e_request_latency_seconds_bucket", {"le": "+Inf"}, 24),
            ("vllm:request_prompt_tokens_sum", {}, prompt),
            ("vllm:request_prompt_tokens_bucket", {"le": "50.0"}, 4),
            ("vllm:request_generation_tokens_sum", {}, output),
            ("vllm:request_max_num_generation_tokens_sum", {}, output),
            ("vllm:request_queue_time_seconds_count", {}, 24),
            ("sluice:http_responses_total", {"status": "400"}, 1),
        ]:
            assert after(name, **labels) - before(name, **labels) == expected, name
    first, between, whole = (
        after(f"vllm:{name}_seconds_sum") - before(f"vllm:{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0 < first < first + between <= whole


def test_the_gate_the_pause_and_the_tiers_are_reported(observed):
    observed.generate(P)
    observed.wait_for_saved(P_BLOCKS)
    observed.do("pause")
    epoch = observed.do("cache/clear", tiers=["device"], resume=False)["epoch"]
    wait_for(
        lambda: not observed.scrape()("sluice:cache_blocks", tier="device", state="cached"), ""
    )
    total = observed.scrape()
    names = ["gate_open", "gate_inflight", "gate_epoch", "paused", "sleeping", "replicas_ready"]
    assert [total(f"sluice:{name}") for name in names] == [0, 0, epoch, 1, 0, 1]
    assert [total("sluice:cache_blocks", tier=tier) for tier in ("device", "host")] == [64, 256]


@pytest.mark.parametrize(
    "command", [("check", "config", "prometheus.yml"), ("test", "rules", "alerts_test.yml")]
)
def test_promtool_passes_the_rules(command):
    done = subprocess.run([need_program("promtool"), *command], cwd=MONITORING, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def running_prometheus(folder, target):
    """On the shipped configuration, but for the gateway's address and a quicker scrape."""
    config = (MONITORING / "prometheus.yml").read_text().replace("gateway:8000", target)
    (folder / "prometheus.yml").write_text(re.sub(r"interval: \d+s", "interval: 1s", config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = [need_program("prometheus"), *flags, f"--web.listen-address={address}"]
    http = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60)

    def get(path, **parameters):
        with contextlib.suppress(httpx.ConnectError):
            if (reply := http.get(path, params=parameters)).status_code != 503:
                return reply.raise_for_status().json()["data"]

    with http, subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: get("query", query="1"), "Prometheus", 120)
            yield get
        finally:
            process.kill()


def vllm_queries():
    """Queries for what vLLM's dashboards read; with VLLM_SOURCE, those of its own panels too."""
    queries = {f"sum(rate(vllm:{name}[1m])) > 0" for name in VLLM_SERIES.split()}
    if source := os.environ.get("VLLM_SOURCE"):
        for board in Path(source, "examples/observability").rglob("*.json"):
            queries |= set(map(json.loads, re.findall(r'"expr": (".+")', board.read_text())))
    return {re.sub(r"\$__\w+", "1m", re.sub(r'=~?"\$\w+"', '=~".*"', query)) for query in queries}


def test_under_load_every_query_of_the_dashboards_and_the_alerts_has_data(observed, tmp_path):
    stopped = threading.Event()

    def load():
        while not stopped.wait(0.2):
            for start in range(3):
                observed.generate(P[start:], 8)
            observed.do("cache/clear", tiers=["device"])

    with (
        running_prometheus(tmp_path, f"127.0.0.1:{observed.server.port}") as get,
        ThreadPoolExecutor(1) as thread,
    ):

        def has_data(query):
            query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
            values = [float(one["value"][1]) for one in get("query", query=query)["result"]]
            return any(map(math.isfinite, values))

        loading = thread.submit(load)
        try:
            queries = {t["expr"] for panel in PANELS for t in panel["targets"] if "expr" in t}
            assert len(queries) > 30
            for query in queries | vllm_queries():
                wait_for(lambda query=query: loading.done() or has_data(query), query, 120)
        finally:
            stopped.set()
        loading.result()

        (group,) = get("rules")["groups"]
        for rule in group["rules"]:
            assert (rule["health"], rule["state"] == "firing") == ("ok", False), rule
            for name in re.findall(r"\b(?:vllm|sluice):\w+", rule["query"]):
                assert has_data(name), name
        for board in DASHBOARDS:
            variable = board["templating"]["list"][0]["query"]
            assert has_data(re.fullmatch(r"label_values\((.+), model_name\)", variable)[1])
