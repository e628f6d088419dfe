"""A push's calls between a real gateway's end and real workers' ends, with scripted receivers."""

import asyncio
import threading

import msgspec
import numpy as np
import pytest

from sluice.services.gateway.admin.weight_sources import allowed_source
from sluice.services.gateway.control import push_calls
from sluice.services.gateway.control.pushes import Pushes
from sluice.services.gateway.http.errors import ApiError
from sluice.services.worker.push_link import PushLink
from sluice.services.worker.tensor_parallel.group import ALONE
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.parameters import MetaParameters
from sluice.services.worker.weights.push_session import PushSession
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import open_async_client, open_client
from sluice.shared.protocol.messages import Capacity, WorkerBeat
from sluice.shared.protocol.pushes import LeaveGroup, ReceiveBucket
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.settings import Settings

FIRST, SECOND = (ReceiveBucket(name, None) for name in "ab")  # each brings the tensor of its name


class Stopped(BaseException):
    """Ends a worker's loop."""


class Rank:
    """A worker of a model with two tensors. `fault` runs in place of its next receive."""

    def __init__(self, runtime, url, folder, replica):
        self.client, self.replica, self.process = open_client(url), replica, folder.name
        self.fault, self.ranks, self.is_stopped = None, [], False
        params = MetaParameters(runtime, "float32")
        params.declare({"a": (2,), "b": (2,)})
        session = PushSession(WeightKeeper(folder, None, params), params, range(0))
        self.client.set(
            redis_keys.worker_heartbeat(replica),
            msgspec.msgpack.encode(WorkerBeat(self.process, "")),
        )
        self.thread = threading.Thread(target=self.lead, args=[PushLink(self, ALONE, session)])
        self.thread.start()

    def lead(self, link):
        with pytest.raises(Stopped):
            link.lead(self, self.process)

    def blpop(self, keys, _):
        if self.is_stopped:
            raise Stopped
        return self.client.blpop(keys, 0.1)

    def pipeline(self, **options):
        return self.client.pipeline(**options)

    def handle(self, order, rank, sink, deadline):
        self.ranks.append(rank)
        if fault := self.fault:
            self.fault = None
            return fault(sink)
        if isinstance(order, ReceiveBucket):
            sink.put(order.group, np.ones(2, "f4"))


class Fleet:
    """Stands in for the Operator, and makes each call through a new gateway."""

    def __init__(self, runtime, url, folder):
        self.runtime, self.url, self.folder = runtime, url, folder
        self.workers, self.started, self.commits, self.failures = {}, [], [], []

    def start(self, replica):
        folder = self.folder / f"worker-{len(self.started)}"
        self.started.append(Rank(self.runtime, self.url, folder, replica))
        self.workers[replica] = self.started[-1]
        return self.started[-1]

    async def replicas(self):
        return [ReplicaStatus(name, "", True, Capacity(1, 1, 1, 1, 1)) for name in self.workers]

    async def run(self, change, timeout, waits_its_turn):
        self.commits.append(change)
        return "", None, True

    async def log_failure(self, kind, arguments, began, error):
        self.failures.append(error)

    def call(self, method, *arguments, **settings):
        async def call():
            async with open_async_client(self.url) as client:
                pushes = Pushes(self, client, Settings(model="m", **settings))
                return await getattr(pushes, method)(*arguments)

        return asyncio.run(call())

    def refused(self, words, *call, **settings):
        with pytest.raises(ApiError, match=words) as caught:
            self.call(*call, **settings)
        return caught.value.status

    def pushes_again(self):
        self.call("send", LeaveGroup("any"))
        assert not self.commits
        self.call("receive_bucket", FIRST, "two")
        assert not self.commits
        self.call("receive_bucket", SECOND)
        return [(change.is_push, change.version) for change in self.commits] == [(True, "two")]


@pytest.fixture
def fleet(cpu_runtime, redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr(push_calls, "BLOCK_SECONDS", 0.1)
    fleet = Fleet(cpu_runtime, redis_url, tmp_path)
    for replica in "10":
        fleet.start(replica)
    yield fleet
    for worker in fleet.started:
        worker.is_stopped = True
    for worker in fleet.started:
        worker.thread.join()


def test_one_replicas_error_calls_the_push_off_on_all(fleet):
    assert fleet.call("world_size") == 2
    fleet.call("open")
    fleet.workers["1"].fault = lambda sink: sink.put("a", np.full(2, np.nan, "f4"))
    assert fleet.refused("a holds NaN.*have not changed", "receive", FIRST) == 400
    assert fleet.refused("called off: The tensor a holds NaN", "receive", SECOND) == 409
    assert fleet.refused("No push is open", "commit") == 409
    assert {name: set(one.ranks) for name, one in fleet.workers.items()} == {"0": {0}, "1": {1}}
    assert fleet.pushes_again() and len(fleet.failures) == 3


def test_a_worker_that_restarts_between_two_buckets_or_dies_in_one_fails_the_push(fleet):
    fleet.call("receive_bucket", FIRST)
    fleet.start("1")
    assert fleet.refused("joined or restarted", "receive_bucket", SECOND) == 503
    over = threading.Event()
    fleet.workers["0"].fault = lambda _: fleet.start("0") and over.wait(60)
    assert fleet.refused("replica 0 was lost", "receive_bucket", FIRST) == 503
    over.set()
    assert fleet.pushes_again()


def test_a_receiver_that_hangs_fails_its_call_at_the_deadline_and_blocks_no_other(
    fleet, monkeypatch
):
    monkeypatch.setattr(push_calls, "GRACE_SECONDS", 0)
    over = threading.Event()
    fleet.workers["0"].fault = lambda sink: over.wait(60) and sink.put("a", np.zeros(2, "f4"))
    assert fleet.refused("took over", "receive_bucket", FIRST, weight_push_timeout=0.2) == 504
    assert fleet.pushes_again()
    over.set()


def test_a_resume_commits_a_partial_push_and_discards_an_incomplete_one(fleet):
    fleet.call("settle")
    fleet.call("receive_bucket", FIRST)
    assert fleet.refused("lacks b", "settle") == 400
    fleet.call("settle")
    fleet.call("open", True)
    fleet.call("receive_bucket", SECOND, "partial")
    assert not fleet.commits
    fleet.call("settle")
    assert [change.version for change in fleet.commits] == ["partial"]


def test_allowed_weight_sources_must_list_push_which_names_no_checkpoint(fleet):
    for call in [("open",), ("send", LeaveGroup("a")), ("receive_bucket", FIRST), ("commit",)]:
        assert fleet.refused("lacks `push`", *call, allowed_weight_sources="/runs,*") == 403
    assert not fleet.workers["0"].ranks
    fleet.call("open", allowed_weight_sources="/runs, push")
    for name, allowed in [("push", "push"), ("push:1234", None)]:
        with pytest.raises(ApiError):
            allowed_source(name, allowed, "model")
