"""Two supervised replicas behind two gateways: whatever is killed, a client sees only a pause."""

import contextlib
import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig.client import Client, StreamError
from tests.rig.cluster import PARTS, cluster, stopped
from tests.rig.mesh import P_BLOCKS, P_CACHED, P, store_files, variables
from tests.rig.reference import write_checkpoint
from tests.server import launched
from tests.services.cli.support import start_error
from tests.support import kill, wait_for

PROMPT, TOKENS = P[:40], 250
SAMPLED = {"temperature": 1, "seed": 7}
PENALTIES = {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2}
PATTERN = "([a-f]{3}[0-9]){250}"
KINDS = [{}, SAMPLED | PENALTIES | {"top_k": 50}, SAMPLED | {"guided_regex": PATTERN}]
SALTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failover")
    settings = {"kv_store": folder / "store", "kv_transfer_timeout": 10}
    with cluster(folder, replicas=2, api_server_count=2, **settings) as server:
        yield server


@pytest.fixture
def server(shared):
    with shared.lent():
        yield shared
    assert "Traceback" not in shared.server.log()


def start_streams(server):
    """They share a prompt, and so a replica. The pause lets them begin together."""
    server.do("pause")
    salt = next(SALTS)
    return [server.start(PROMPT, TOKENS, cache_salt=salt, **fields) for fields in KINDS]


@pytest.fixture(scope="module")
def undisturbed(shared):
    streams = start_streams(shared)
    shared.do("resume")
    outputs = [stream.result() for stream in streams]
    shared.wait_until_idle()
    assert re.fullmatch("([a-f]{3}[0-9])+[a-f]{0,3}", outputs[2].text)
    return outputs


def assert_same(streams, undisturbed):
    for stream, right in zip(streams, undisturbed, strict=True):
        assert (stream.result().tokens, stream.text) == (right.tokens, right.text)
        assert stream.logprobs == pytest.approx(right.logprobs, abs=2e-3)
        assert stream.usage["completion_tokens"] == len(right.tokens)
        assert stream.usage["prompt_tokens"] == len(PROMPT)


def served_by_each(server):
    """One checked output from every replica. Short prompts go by load alone."""

    def waiting():
        return [replica["waiting"] for replica in server.replicas().values()]

    server.do("pause")
    outputs = []
    while not all(waiting()):
        outputs.append(server.start(P[:5]))
        wait_for(lambda: sum(waiting()) == len(outputs), "the request to be counted")
    server.do("resume")
    return [server.checked(output) for output in outputs]


@pytest.mark.parametrize("part", [*PARTS, "redis-server"])
def test_a_kill_in_mid_stream_changes_no_token(server, undisturbed, part):
    streams = start_streams(server)
    with server.in_mid_stream(*streams) as replica:
        victim = server.part(replica, part) if part in PARTS else server.children(part)[0]
        kill(victim)
    assert_same(streams, undisturbed)
    wait_for(lambda: f"(pid {victim.pid}) was killed" in server.server.log(), "the supervisor")


@pytest.mark.parametrize("part", ["worker", "scheduler"])
def test_a_stopped_part_is_failed_over_and_harms_nothing_when_it_continues(
    server, undisturbed, part
):
    streams, workers = start_streams(server), {server.part(id, "worker") for id in "01"}
    with server.in_mid_stream(*streams) as replica, stopped(victim := server.part(replica, part)):
        for worker in workers - {victim}:
            worker.resume()
        assert_same(streams, undisturbed)
        assert not server.replicas().get(replica, {}).get("ready")
    assert server.wait_until_whole()[replica]["pids"][part] == victim.pid
    served_by_each(server)


def test_a_request_that_sees_two_replicas_die_fails(server):
    server.do("pause")
    stream = server.start(PROMPT, TOKENS)
    for _ in range(2):
        holder = wait_for(
            lambda: [r for r in server.replicas().values() if r["waiting"] and r["ready"]], "it"
        )
        kill(server.part(holder[0]["id"], "scheduler"))
        server.wait_until_whole()
    with pytest.raises(StreamError, match="replica_lost"):
        stream.result()
    server.do("resume")


@pytest.mark.parametrize("part", ["scheduler", "worker"])
def test_a_replica_drains_and_its_store_entries_serve_the_other(server, part):
    salt, before = next(SALTS), len(store_files(server.folder / "store"))
    server.generate(P, cache_salt=salt)
    wait_for(lambda: len(store_files(server.folder / "store")) >= before + P_BLOCKS, "the store")
    server.wait_until_idle()
    server.do("pause")
    first, moves = server.start(P, 50, cache_salt=salt), server.server.log().count("move on.")
    (replica,) = wait_for(lambda: [i for i, r in server.replicas().items() if r["waiting"]], "it")
    (leaver := server.part(replica, part)).terminate()
    wait_for(lambda: server.replicas()[replica]["draining"], "the drain")
    second = server.start(P, 50, cache_salt=salt)
    wait_for(lambda: [r["waiting"] for r in server.replicas().values()] == [1, 1], "the other")
    server.do("resume")
    assert server.checked(first).tokens == server.checked(second).tokens
    assert second.cached == P_CACHED
    wait_for(lambda: f"{leaver.pid}) exited with status 0" in server.server.log(), "its exit")
    assert server.server.log().count("requests move on.") <= moves


def test_a_dead_gateways_requests_are_aborted_and_it_comes_back(server):
    server.do("pause")
    stream = server.start(PROMPT, TOKENS)
    wait_for(lambda: any(r["waiting"] for r in server.replicas().values()), "the request")
    kill(*server.children("gateway"))
    assert stream.ended.exception(60) is not None
    server.wait_until_idle()
    assert server.status()["paused"]
    server.do("resume")


def test_pause_sleep_and_clear_reach_every_replica(server):
    served_by_each(server)
    server.generate(P), server.generate(P[::-1])
    server.do("cache/clear")
    assert {r["blocks"]["device"]["cached"] for r in server.replicas().values()} == {0}
    server.do("sleep", level=2)
    assert [r["blocks"]["device"]["total"] for r in server.replicas().values()] == [0, 0]
    server.do("wake")
    served_by_each(server)


def test_a_replica_with_other_weights_or_another_model_is_kept_out(server, tmp_path):
    models = {
        "weights": write_checkpoint(tmp_path / "weights", 5),
        "model": write_checkpoint(tmp_path / "model", 0, rope_theta=500.0),
    }
    common = {"redis_url": server.redis_url, "data_dir": tmp_path / "data", "swap_space": 0}
    assert "--replica-id" in start_error("scheduler", models["model"], env=variables(**common))
    with contextlib.ExitStack() as stack:
        for (name, model), part in itertools.product(models.items(), ("worker", "scheduler")):
            stack.enter_context(launched(part, model, env=variables(replica_id=name, **common)))

        def excluded():
            return {id: r["excluded"] for id, r in server.replicas().items() if r["excluded"]}

        def spread():
            server.do("pause")
            outputs = [server.start(P[:5]) for _ in range(12)]
            wait_for(lambda: sum(r["waiting"] for r in server.replicas().values()) == 12, "all")
            used = {id for id, replica in server.replicas().items() if replica["waiting"]}
            server.do("resume")
            return used, {server.checked(output).version for output in outputs}

        wait_for(lambda: len(excluded()) == 2, "both to be up", 180)
        assert "committed" in excluded()["weights"] and "config.json" in excluded()["model"]
        assert spread()[0] == {"0", "1"}
        server.update(0)
        assert spread() == ({"0", "1", "weights"}, {"v0"})


@pytest.mark.parametrize("committed", [False, True])
def test_an_update_whose_gateway_dies_holds_on_both_replicas_or_on_neither(server, committed):
    """Staging needs every worker. Applying needs every transfer service too."""
    server.update(1)
    slow = server.part("1", "cache_transfer" if committed else "worker")
    wanted, body = "committed" if committed else "preparing", {"model": server.checkpoint(2)}

    def operation():
        return server.http.get("/admin/operations?limit=1").json()["operations"][0]

    gateways = server.children("gateway")
    with ThreadPoolExecutor(1) as thread, stopped(slow):
        thread.submit(Client(server.url).post, "weights", version="v2", **body)
        wait_for(lambda: operation()["state"] == wanted, f"the update to be {wanted}")
        kill(*gateways)
    server.wait_until_whole()
    wait_for(lambda: server.status()["operation"] is None, "another gateway to end it", 60)
    assert operation()["state"] == ("done" if committed else "failed")
    assert {output.version for output in served_by_each(server)} == {"v2" if committed else "v1"}


def test_a_worker_that_missed_an_update_gets_it_from_its_neighbour(server):
    with stopped(server.part("1", "worker")):
        server.update(3)
        shutil.rmtree(server.checkpoint(3))
        assert server.checked(server.generate(P)).version == "v3"
    server.wait_until_whole()
    assert {output.version for output in served_by_each(server)} == {"v3"}
