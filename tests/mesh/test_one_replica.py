"""With no other replica to move to, requests wait for theirs. And what bounds an overload."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from sluice.shared.bus import redis_keys
from sluice.shared.bus.heartbeats import live_scheduler
from tests.rig.cluster import stopped
from tests.rig.mesh import Mesh, P
from tests.support import wait_for

STEP_TIMEOUT, ROWS, WAITING = 4, 4, 4


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    sizes = {"max_num_batched_tokens": 16, "max_num_seqs": ROWS, "max_waiting": WAITING}
    folder = tmp_path_factory.mktemp("one")
    with Mesh(folder, step_timeout=STEP_TIMEOUT, num_device_blocks=1024, **sizes) as mesh:
        yield mesh


@pytest.fixture
def mesh(shared):
    try:
        yield shared.start_afresh()
    finally:
        print(shared.take_logs())


@pytest.mark.parametrize("name", ["worker", "scheduler", "redis"])
def test_running_and_new_requests_wait_for_a_restart(mesh, name):
    mesh.set_faults(step=0.05, impatient=True)
    stream = mesh.start(P[:10], 300).wait_for_tokens(3)
    mesh.kill(name)
    wait_for(lambda: mesh.http.get("/ready").status_code == 503, "the gateway to notice")
    assert not stream.ended.done()
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(mesh.generate, P[:20])
        mesh.set_faults(impatient=True)
        mesh.launch(name)
        assert len(mesh.checked(late.result()).tokens) == 4
    assert len(mesh.checked(stream).tokens) == 300
    mesh.wait_until_up()
    mesh.wait_until_idle()


def test_a_long_prefill_is_no_hang(mesh):
    pids = mesh.replica()["pids"]
    mesh.set_faults(step=0.5)  # 13 steps: longer than the heartbeat lasts, or a step may
    mesh.checked(mesh.generate(P, 1))
    assert mesh.replica()["pids"] == pids and "Resetting" not in mesh.take_logs()


def test_a_hung_worker_counts_as_dead_and_holds_no_operation_open(mesh):
    mesh.set_faults(step=3600)
    stream = mesh.start(P[:10], 20)
    assert mesh.do("cache/clear")["state"] == "done"
    worker = mesh.servers["worker"]
    assert worker.process.wait(60) == 1 and "--step-timeout" in worker.log()
    mesh.set_faults()
    mesh.restart("worker")
    assert len(mesh.checked(stream).tokens) == 20
    mesh.wait_until_up()


def test_a_flood_of_clients_that_never_read_is_refused_and_leaves_little_in_redis(mesh):
    body = json.dumps({"prompt": P[:5], "max_tokens": 2000, "stream": True, "logprobs": 20})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    mesh.do("pause")
    with contextlib.ExitStack() as stack, redis.Redis.from_url(mesh.redis_url) as client:
        address = "127.0.0.1", mesh.port
        sockets = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(200)]
        for one in sockets:
            one.sendall((head + body).encode())
        heads = [one.recv(4096).lower() for one in sockets]
        refused = [head for head in heads if head.startswith(b"http/1.1 429")]
        assert len(refused) == 200 - ROWS - WAITING
        assert all(b"retry-after: 1\r\n" in head for head in refused)

        # Not even a gateway that reads nothing has its outputs pile up for long.
        mesh.set_faults(step=0.02)
        mesh.do("resume")
        with stopped(mesh.process("gateway")):
            wait_for(lambda: live_scheduler(client, "0").load.running, "the requests to run")
            wait_for(
                lambda: not live_scheduler(client, "0").stats.used_blocks, "them to be dropped"
            )
            (inbox,) = client.keys(redis_keys.gateway_inbox("*"))
            assert client.llen(inbox) < 1000
            assert client.zscore(redis_keys.INBOXES, inbox) is not None  # so a sweep drops it
    mesh.wait_until_idle()
