"""The manifests, as kustomize builds them, beside the compose file."""

import subprocess
import sys

import pytest
import yaml

from sluice.shared.settings import Settings
from tests.deploy.compose import CPU, ROOT, is_ours, read_services
from tests.support import need_program


@pytest.fixture(scope="module", params=["kubernetes", "kubernetes-gpu"])
def built(request):
    command = [need_program("kustomize"), "build", ROOT / "deploy" / request.param]
    return list(yaml.safe_load_all(subprocess.check_output(command)))


def pods(built):
    workloads = [one for one in built if one["kind"] in ("Deployment", "StatefulSet")]
    return {one["metadata"]["name"]: one["spec"]["template"]["spec"] for one in workloads}


def containers(built):
    groups = (pod.get("initContainers", []) + pod["containers"] for pod in pods(built).values())
    return {container["name"]: container for group in groups for container in group}


def test_they_run_the_compose_files_processes_from_its_images(built):
    found = containers(built)
    services = read_services(CPU)
    del services["secrets"], services["replica"]  # a Secret and a pod do their jobs
    assert {name.replace("_", "-") for name in services} == found.keys()
    for name, service in services.items():
        container = found[name.replace("_", "-")]
        if is_ours(service):
            assert container["command"] == service["command"]
        elif "image" in service:
            assert container["image"] == service["image"]
    assert f"FROM {found['collector']['image']}\n" in (
        ROOT.joinpath("deploy/collector.Dockerfile").read_text()
    )


def test_every_container_is_probed_and_no_pod_runs_as_root(built):
    for name, container in containers(built).items():
        assert "livenessProbe" in container, name
        assert container.keys() & {"readinessProbe", "startupProbe"}, name
    for name, pod in pods(built).items():
        assert pod["securityContext"]["runAsNonRoot"] and pod["securityContext"]["runAsUser"], name
    assert pods(built)["replica"]["shareProcessNamespace"]


def test_the_settings_exist_and_leave_time_for_the_drain(built):
    (given,) = [one["data"] for one in built if one["metadata"]["name"].startswith("settings-")]
    fields = {name.removeprefix("SLUICE_").lower(): value for name, value in given.items()}
    drain = Settings(**fields).drain_timeout
    delay = containers(built)["gateway"]["lifecycle"]["preStop"]["sleep"]["seconds"]
    for name in ("gateway", "replica"):
        assert pods(built)[name]["terminationGracePeriodSeconds"] > delay + drain
    claimants = {
        name for name, c in containers(built).items() if "claims" in c.get("resources", ())
    }
    assert claimants == ({"worker", "cache-transfer"} if "device" in fields else set())


def test_a_rollout_of_pods_that_claim_a_card_needs_no_spare_one(built):
    (replica,) = [
        one["spec"]
        for one in built
        if one["kind"] == "Deployment" and one["metadata"]["name"] == "replica"
    ]
    rolling = replica.get("strategy", {}).get("rollingUpdate")
    claims_a_card = "resourceClaims" in replica["template"]["spec"]
    assert rolling == ({"maxSurge": 0, "maxUnavailable": 1} if claims_a_card else None)


def test_the_generated_secret_has_every_key_that_a_container_reads(built):
    lines = subprocess.check_output([sys.executable, ROOT / "deploy/make_secrets.py"], text=True)
    made = dict(line.split("=", 1) for line in lines.splitlines())
    sources = [v.get("valueFrom", {}) for c in containers(built).values() for v in c.get("env", [])]
    read = {source["secretKeyRef"]["key"] for source in sources if "secretKeyRef" in source}
    assert read == {name for name in made if not name.startswith("SLUICE_")}
    assert made["REDIS_PASSWORD"] in made["SLUICE_REDIS_URL"]
    assert made["POSTGRES_PASSWORD"] in made["SLUICE_DATABASE_URL"]
    assert not [one for one in built if one["kind"] == "Secret"]
