"""Pauses and aborts."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect
from sluice.shared.bus.heartbeats import live_scheduler
from sluice.shared.protocol.control import decode_control
from tests.rig.client import Client
from tests.rig.mesh import P, variables
from tests.rig.reference import write_checkpoint
from tests.server import serving
from tests.support import wait_for


def test_a_pause_freezes_requests_and_queues_new_ones(rig):
    stream = rig.start_slowly(P, 600)
    rig.do("pause")
    rig.set_faults()
    queued = rig.start([5, 6, 7])
    wait_for(lambda: rig.replica()["waiting"] == 1, "the new request to queue")
    made = len(stream.tokens)
    assert [rig.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    time.sleep(0.3)
    assert (len(stream.tokens), queued.tokens, rig.replica()["running"]) == (made, [], 1)
    rig.do("resume")
    assert [len(rig.checked(output).tokens) for output in (stream, queued)] == [600, 4]


def test_a_waiting_pause_lets_accepted_requests_finish_and_holds_later_ones(rig):
    def is_waiting():
        control = decode_control(client.get(redis_keys.CONTROL))
        return control.preparing and live_scheduler(client, "0").control.follows == control.revision

    stream = rig.start_slowly(P, 600)
    with connect(rig.redis_url) as client, ThreadPoolExecutor(1) as thread:
        pausing = thread.submit(rig.do, "pause", mode="wait")
        wait_for(is_waiting, "the scheduler to hear of the pause")
        later = rig.start([5, 6, 7])
        rig.set_faults()
        pausing.result()
    assert len(rig.checked(stream).tokens) == 600
    assert rig.status()["paused"] and later.tokens == []
    rig.do("resume")
    assert len(rig.checked(later).tokens) == 4


def test_a_waiting_pause_that_times_out_leaves_the_server_running(rig):
    stream = rig.start_slowly(P, 800)
    assert rig.post("pause", mode="wait", timeout=0.01).status_code == 504
    rig.set_faults()
    assert not rig.status()["paused"]
    assert len(rig.generate([5, 6, 7]).tokens) == 4
    assert len(rig.checked(stream).tokens) == 800


def test_an_aborting_pause_returns_partial_output_even_to_a_queued_request(rig):
    running = rig.start_slowly(P, 800)
    rig.do("pause")
    queued = rig.start([5, 6, 7])
    rig.do("pause", mode="abort")
    assert [rig.checked(output).finishes for output in (running, queued)] == [["abort"]] * 2
    assert 0 < len(running.tokens) < 800 and queued.tokens == []
    assert queued.version == rig.status()["weight_version"]
    rig.wait_until_idle()


def test_an_abort_takes_a_reply_id_or_a_clients_own_name_and_runs_while_paused(rig):
    by_id = rig.start_slowly([3, 4], 800)
    rig.do("pause")
    rig.set_faults()
    by_name, spared = rig.start([5, 6], request_id="mine"), rig.start([7, 8])
    with Client(rig.url).http as http, ThreadPoolExecutor(1) as thread:
        body = {"prompt": [9], "n": 2}
        headers = {"X-Request-Id": "header"}
        by_header = thread.submit(http.post, "/v1/completions", json=body, headers=headers)
        wait_for(lambda: rig.replica()["waiting"] == 4, "the requests to queue")
        assert rig.do("abort", request_ids=[]) == {"aborted": 0}
        assert rig.do("abort", request_ids=[by_id.id, "mine", "header", "none"]) == {"aborted": 4}
        assert [c["finish_reason"] for c in by_header.result().json()["choices"]] == ["abort"] * 2
    rig.do("resume")
    finishes = [rig.checked(output).finishes for output in (by_id, by_name, spared)]
    assert finishes == [["abort"], ["abort"], ["length"]]


def test_a_deadline_does_not_run_during_a_pause(tmp_path):
    flags = ("--request-timeout", 3, "--api-server-count", 2)
    with serving(write_checkpoint(tmp_path, 0), *flags, env=variables()) as server:
        client = Client(server.url)
        client.generate([5, 6], 1)
        client.do("pause")
        outputs = [client.start([5, 6], 1) for _ in range(4)]  # on either gateway
        time.sleep(3.5)
        client.do("resume")
        assert [output.result().finishes for output in outputs] == [["length"]] * 4
        # Whichever gateway a call reaches, every other follows at once.
        for _ in range(5):
            Client(server.url).do("sleep")
            with pytest.raises(httpx.HTTPStatusError, match="503"):
                Client(server.url).generate([5, 6], 1)
            Client(server.url).do("wake")
            Client(server.url).generate([5, 6], 1)
