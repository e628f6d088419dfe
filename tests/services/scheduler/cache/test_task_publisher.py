"""Publishing transfers, beside the scheduler's loop."""

import os
import signal

import msgspec

from sluice.services.scheduler.cache.task_publisher import TaskPublisher
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect
from sluice.shared.bus.gate import Gate
from sluice.shared.process import Process
from sluice.shared.protocol.messages import AbortNamed
from sluice.shared.protocol.transfers import Transfer
from tests.support import running_redis, wait_for


def transfer(ticket):
    return Transfer(ticket, "save", 0, "pool", Process.current(), [b"key"], [1], [1])


def test_publishing_returns_while_redis_is_frozen_or_gone_and_works_once_it_is_back(
    tmp_path, caplog
):
    queue = redis_keys.transfer_queue("0")
    with running_redis(tmp_path / "redis") as url:
        client = connect(url)
        dispatcher, pid = TaskPublisher(Gate(client, "0"), url, "0"), client.info()["process_id"]
        os.kill(pid, signal.SIGSTOP)
        for ticket in range(50):  # each would take the socket's whole timeout
            dispatcher.publish(transfer(f"frozen-{ticket}"))
        os.kill(pid, signal.SIGCONT)
        wait_for(lambda: client.llen(queue) == 50, "every task: none is trimmed")
    dispatcher.publish(transfer("gone"))
    wait_for(lambda: "Could not publish" in caplog.text, "the failure")
    with running_redis(tmp_path / "redis"):
        client = connect(url)
        wait_for(lambda: dispatcher.publish(transfer("back")) or client.llen(queue), "a task")


def test_an_answer_that_comes_before_its_listener_is_kept(rig):
    client = connect(rig.redis_url)
    rig.do("pause")
    output = rig.start([5, 6])
    client.rpush(redis_keys.scheduler_inbox("0"), msgspec.msgpack.encode(AbortNamed("early", None)))
    assert output.result().finishes == ["abort"]
    rig.do("resume")
    assert client.zscore(redis_keys.INBOXES, redis_keys.abort_counts("early")) == 0
    assert msgspec.msgpack.decode(client.blpop([redis_keys.abort_counts("early")], 5)[1]) == 1
