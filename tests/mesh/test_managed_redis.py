"""One server under load, on a limited user of a Redis behind Sentinel, and on PgBouncer."""

import contextlib
import time

import psutil

from sluice.shared.bus.connection import connect
from tests.record import read
from tests.rig.cluster import cluster
from tests.rig.load import OUTPUT_TOKENS, PROMPTS, Load
from tests.rig.managed import ReplicatedRedis, running_pgbouncer
from tests.rig.mesh import host_gib
from tests.support import still_running, wait_for

OUTAGE_SECONDS = 12  # longer than any heartbeat, lease or socket's timeout


def _outages(server):
    messages = [event["message"] for event in read(server, "events", kind="redis_down,redis_up")]
    return "failed over to" in messages[0] and messages


def test_a_read_only_redis_a_full_one_and_a_failover_end_no_process_or_request(
    postgres_url, tmp_path
):
    with contextlib.ExitStack() as stack:
        redis = ReplicatedRedis(stack)
        settings = {"redis_url": redis.url, "kv_store": redis.url.replace("/mesh/1", "/mesh/2")}
        settings["database_url"] = stack.enter_context(running_pgbouncer(postgres_url))
        settings |= {"num_device_blocks": 64, "swap_space": host_gib(80)}
        server = stack.enter_context(cluster(tmp_path, **settings))
        undisturbed = {
            prompt[0]: server.generate(prompt, OUTPUT_TOKENS, seed=prompt[0], temperature=1)
            for prompt in PROMPTS
        }
        processes = psutil.Process(server.server.process.pid).children()

        with Load(server, temperature=1).running() as load:
            for outage in (redis.primary.read_only, redis.primary.full):
                load.wait_for_round()
                with outage():
                    time.sleep(OUTAGE_SECONDS)
                    assert server.post("cache/clear").json()["error"]["code"] == "redis_lost"
            load.wait_for_round()
            redis.stop_replicating()
            epoch = server.do("cache/clear")["epoch"]  # which the next primary knows nothing of
            load.wait_for_round()
            redis.fail_over()
            load.wait_for_round()
            assert server.do("cache/clear")["epoch"] == epoch + 1

        for output in load.outputs:
            right = undisturbed[output.prompt[0]]
            assert (output.tokens, output.logprobs) == (right.tokens, right.logprobs)
        assert still_running(processes) == processes
        log = server.server.log()
        assert "Traceback" not in log and log.count("Lost Redis") < 30  # not one for each try
        server.wait_until_idle()
        events = wait_for(lambda: _outages(server), "the record of the failover")
        assert "Redis is read-only." in events and "Redis is full (maxmemory)." in events

        # Celery and the store follow the new primary.
        redis.replica.process.kill()
        server.do("cache/clear")
        server.generate(prompt := list(range(100)))
        store = stack.enter_context(connect(f"{redis.primary.url}/2"))
        wait_for(lambda: store.zcard("sluice:kv:v1:used") == 6, "its blocks to be stored")
        server.do("cache/clear", tiers=["device", "host"])
        assert server.generate(prompt).cached == 96
