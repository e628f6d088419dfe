"""The compose files: what they promise, and their services run as plain processes."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from sluice.kernels.runtime.builds import BUILDS, Card
from tests.deploy.compose import CPU, GPU, ROOT, Stack, is_ours, read_services
from tests.otlp import running_collector
from tests.rig.client import Client
from tests.rig.mesh import P_BLOCKS, P_CACHED, P, variables
from tests.rig.reference import check, write_checkpoint
from tests.support import wait_for

PINNED = re.compile(r"[\w/-]+:v?\d+\.\d+[\w.-]*")
ROOT_BY_DEFAULT = ("redis", "postgres")  # the other images name a user of their own


@pytest.mark.parametrize("files", [CPU, GPU])
def test_every_service_is_pinned_checked_and_published_on_loopback_alone(files):
    services = read_services(files)
    assert len({service["image"] for service in services.values() if is_ours(service)}) == 1
    for name, service in services.items():
        assert is_ours(service) or "build" in service or PINNED.fullmatch(service["image"]), name
        assert name == "secrets" or service["healthcheck"]["test"], name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", [])), name
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or (ROOT / volume["source"]).exists(), name
        for variable in service.get("environment", {}):
            assert not variable.endswith(("PASSWORD", "_KEY", "REDIS_URL", "DATABASE_URL")), name
    assert all(services[name]["user"] == name for name in ROOT_BY_DEFAULT)
    for name in ("scheduler", "worker", "cache_transfer"):
        assert services[name]["pid"] == services[name]["ipc"] == "service:replica"


def test_the_override_gives_the_worker_and_its_transfers_one_card_and_paddles_gpu_build():
    services = read_services(GPU, "GPU=3")
    cards = {
        name: service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"]
        for name, service in services.items()
        if "deploy" in service
    }
    assert cards == {"worker": ["3"], "cache_transfer": ["3"]}
    build = services["secrets"]["build"]
    assert build["target"] == "gpu"
    (default,) = [
        one for one in BUILDS if one.requirements == f"gpu-{build['args']['RUNTIME']}.txt"
    ]
    assert default.framework == "paddle" and default.suits(Card("Blackwell", (12, 0), 570))
    wanted = (ROOT / "requirements" / default.requirements).read_text()
    assert f"/{default.name.removeprefix('paddle-')}/\n" in wanted


def test_no_jaeger_query_takes_its_trace_from_a_variable():
    """Grafana 12.1 leaves it unfilled. The data source's own link on each id opens the trace."""
    board = json.loads((ROOT / "deploy/monitoring/dashboards/traces.json").read_text())
    tables = [panel for panel in board["panels"] if panel["datasource"]["type"] == "jaeger"]
    assert len(tables) == 4
    for panel in tables:
        assert [target["queryType"] for target in panel["targets"]] == ["search"]
        assert "links" not in json.dumps(panel)


@pytest.mark.parametrize("name", ["sluice", "collector"])
def test_an_image_starts_from_pinned_ones_and_never_runs_as_root(name):
    stages = (ROOT / f"deploy/{name}.Dockerfile").read_text().split("\nFROM ")[1:]
    for stage in stages:
        source, *alias = stage.partition("\n")[0].split(" AS ")
        assert source == "base" or PINNED.fullmatch(source)
        assert alias == ["base"] or re.findall(r"^USER (\S+)", stage, re.M) == ["10001:10001"]


def test_secrets_differ_from_stack_to_stack_and_are_kept_over_restarts(tmp_path):
    def make(name):
        script = ROOT / "deploy/make_secrets.py"
        subprocess.run([sys.executable, script, tmp_path / name], check=True)
        files = [path for path in (tmp_path / name).rglob("*") if path.is_file()]
        return {found for path in files for found in re.findall("[0-9a-f]{48}", path.read_text())}

    first = make("one")
    assert len(first) == 5
    assert make("one") == first
    assert make("other").isdisjoint(first)


def test_the_services_serve_clear_resume_and_drain_as_the_file_starts_them(tmp_path):
    model = write_checkpoint(tmp_path / "model", 0)
    dotenv = "".join(f"{name}={value}\n" for name, value in variables(model=model).items())
    with running_collector() as collector, Stack(tmp_path, collector.url, dotenv) as stack:
        stack.up()
        url = f"http://127.0.0.1:{stack.port}"
        user, admin = (
            Client(url, stack.exec("gateway", "cat", f"/secrets/sluice/{name}-key").stdout)
            for name in ("api", "admin")
        )
        assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
        assert user.post("cache/clear").status_code == 403
        admin.wait_for_host_tier()
        check(user.generate(P), lambda version: 0)
        admin.wait_for_saved(P_BLOCKS)  # so the transfer service has mapped the worker's pool
        assert user.generate(P).cached == P_CACHED

        cleared = stack.exec("gateway", "sluice", "admin", "clear", "--no-resume", f"--url={url}")
        assert json.loads(cleared.stdout)["state"] == "done", cleared.stderr
        assert admin.status()["transfers"]["paused"]
        assert user.generate(P).cached == 0
        admin.do("cache/resume")
        assert user.generate(P[::-1]).cached == 0
        admin.wait_for_saved(P_BLOCKS)
        key = stack.exec("gateway", "sluice", "keys", "create", "alice").stdout.strip()
        assert len(Client(url, key).generate(P).tokens) == 4
        assert not list(tmp_path.glob("data/*.db"))  # the operations went to PostgreSQL
        wait_for(lambda: collector.spans, "a span")

        admin.do("pause")
        running = user.start(P, 50)
        stack.processes["gateway"].terminate()
        wait_for(lambda: "shutting_down" in user.http.get("/ready").text, "the drain")
        admin.do("resume")
        assert len(running.result().tokens) == 50
        assert stack.processes["gateway"].wait(60) == 0
        assert not stack.is_healthy("gateway")

        stack.processes["worker"].kill()
        wait_for(lambda: not stack.is_healthy("worker"), "the worker's check to fail")
        assert stack.is_healthy("scheduler")
        stack.processes["redis"].kill()
        wait_for(lambda: not stack.is_healthy("scheduler"), "a check to fail without Redis")
        assert stack.exec("scheduler", "sluice", "probe", "scheduler", "--liveness").returncode == 0
        assert json.loads(stack.log("worker").partition("\n")[0])["service"] == "worker"
