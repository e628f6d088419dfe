"""One replica of single services: a stall is no death, and only the right services may serve."""

import contextlib
import shutil
import time

import msgspec
import pytest

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import SOCKET_TIMEOUT, connect
from sluice.shared.bus.heartbeats import live_scheduler
from tests.rig.client import Client
from tests.rig.cluster import stopped
from tests.rig.mesh import Mesh, P, variables
from tests.rig.reference import write_checkpoint
from tests.server import launched
from tests.support import wait_for

TOKENS = 400
HEARTBEATS = {
    "worker": redis_keys.worker_heartbeat("0"),
    "scheduler": redis_keys.replica_status("0"),
}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("stalls")) as mesh:
        yield mesh


@pytest.fixture
def client(mesh):
    with connect(mesh.redis_url) as client:
        yield client


def wait_for_more(stream):
    count = len(stream.tokens)
    wait_for(lambda: len(stream.tokens) > count + 4 or stream.ended.done(), "more tokens")


@pytest.mark.parametrize("part", HEARTBEATS)
def test_a_request_outlasts_three_stalls(mesh, client, part):
    stream = mesh.start_slowly(P[:20], TOKENS)
    for _ in range(3):
        with stopped(mesh.process(part)):
            # As its expiry would. The process may have had one more on its way.
            wait_for(lambda: not (client.delete(HEARTBEATS[part]) or is_ready(mesh)), "the lapse")
        wait_for(lambda: is_ready(mesh), "the replica to be back")
        wait_for_more(stream)
    mesh.set_faults()
    assert len(mesh.checked(stream).tokens) == TOKENS


def is_ready(mesh):
    return any(replica["ready"] for replica in mesh.status()["replicas"])


def test_a_gateway_that_stalls_sends_nothing_again(mesh):
    def failovers():
        return mesh.servers["gateway"].metric("sluice:failovers_total")

    mesh.take_logs()
    before, stream = failovers(), mesh.start_slowly(P[:20], TOKENS)
    with stopped(mesh.process("gateway")):
        time.sleep(SOCKET_TIMEOUT + 1)
    mesh.set_faults()
    assert len(mesh.checked(stream).tokens) == TOKENS
    assert failovers() == before and "Lost Redis" not in mesh.take_logs()


def test_a_gateway_that_was_taken_for_dead_resumes_its_requests_and_says_why(mesh, client):
    mesh.take_logs()
    stream = mesh.start_slowly(P[:20], TOKENS)
    with stopped(mesh.process("gateway")):
        time.sleep(redis_keys.HEARTBEAT_TTL)
        client.delete(redis_keys.GATEWAYS)  # as a longer stall would
        wait_for(lambda: not live_scheduler(client, "0").load.running, "the request to be dropped")
    mesh.set_faults()
    assert len(mesh.checked(stream).tokens) == TOKENS
    assert "This gateway was silent" in (log := mesh.take_logs()) and "Lost Redis" not in log


@pytest.mark.parametrize("part", ["worker", "cache-transfer"])
def test_a_replica_with_a_part_of_another_version_is_kept_out(mesh, client, part):
    key = HEARTBEATS.get(part, redis_keys.transfer_status("0"))
    unversioned = msgspec.msgpack.decode(client.get(key))
    unversioned.pop("protocol", None)

    def excluded():
        client.set(key, msgspec.msgpack.encode(unversioned), redis_keys.HEARTBEAT_TTL)
        return mesh.replica()["excluded"]

    mesh.take_logs()
    with stopped(mesh.process(part)):
        problem = wait_for(excluded, "it to be kept out", 10)
        assert f"{part.replace('-', '_')} speaks protocol version 0" in problem
        assert mesh.http.get("/ready").status_code == 503
        assert f"Replica 0 is kept out of the routing. {problem}" in mesh.take_logs()
        client.delete(key)
    mesh.wait_until_up()
    mesh.checked(mesh.generate(P))


def test_a_gateway_never_answers_with_another_models_weights(mesh, tmp_path):
    """It ends the mesh's own replica. B's gateway and B's worker have it at different paths."""
    model = write_checkpoint(tmp_path / "b", 7)
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    common = {"redis_url": mesh.redis_url, "data_dir": mesh.folder}
    mesh.kill("gateway")
    with contextlib.ExitStack() as stack:

        def start_gateway(stack, folder):
            server = stack.enter_context(launched("gateway", folder, env=variables(**common)))
            client = Client(server.url)

            def replicas():
                with contextlib.suppress(Exception):
                    return client.status()["replicas"]

            return server, client, wait_for(replicas, "the gateway", 180)[0]["excluded"]

        with contextlib.ExitStack() as first:
            server, gateway, problem = start_gateway(first, model)
            assert gateway.http.get("/ready").status_code == 503
            assert str(mesh.model) in problem and problem in server.log()
            for part in ("worker", "scheduler"):
                stack.enter_context(launched(part, copy, env=variables(replica_id="b", **common)))
            server.wait_until_healthy()
            outputs = [gateway.generate(P) for _ in range(2)]
            for part in ("worker", "scheduler", "cache-transfer"):
                mesh.kill(part)
            outputs.append(gateway.generate(P))
            mesh.seeds = {outputs[0].version: 7, "step": 3}
            for output in outputs:
                mesh.checked(output)
            gateway.do("weights", model=mesh.checkpoint(3), version="step")
            assert mesh.checked(gateway.generate(P)).version == "step"

        _, gateway, problem = start_gateway(stack, mesh.model)
        assert f"an update of {model}" in problem
        gateway.do("weights", model=str(mesh.model), version="a")
        mesh.seeds["a"] = 0
        assert mesh.checked(gateway.generate(P)).version == "a"
