"""A supervised `sluice serve` with several replicas of a tiny model, whose parts tests may kill."""

import contextlib
import json
import time

import httpx
import psutil
import pytest

from tests.rig.client import Client
from tests.rig.mesh import host_gib, variables
from tests.rig.reference import Versions, write_checkpoint
from tests.server import serving
from tests.services.worker.byte_tokenizer import write_byte_tokenizer
from tests.support import DATA, SMOLLM2, suspend, wait_for

PARTS = ("worker", "scheduler", "cache_transfer")
SETTINGS = {"num_device_blocks": 512, "swap_space": host_gib(256), "kv_transfer_timeout": 2}
GOLDENS = json.loads((DATA / "smollm2.json").read_text())[SMOLLM2]


class Replicas(Client):
    """What `/admin/status` says of a server that has, or is to have, `count` replicas."""

    def __init__(self, url, count, key=None):
        super().__init__(url, key)
        self.count = count

    def replicas(self):
        """The replicas' statuses, by id. None are seen while Redis or the gateway is away."""
        try:
            return {replica["id"]: replica for replica in self.status()["replicas"]}
        except httpx.HTTPError:
            return {}

    def wait_until_whole(self):
        def is_whole(replica):
            alive = all(pid and _is_alive(pid) for pid in replica["pids"].values())
            serves = replica["ready"] and not replica["draining"]
            return alive and serves and replica["blocks"]["host"]["total"]

        def whole():
            replicas = self.replicas()
            return sum(map(bool, map(is_whole, replicas.values()))) == self.count and replicas

        return wait_for(whole, "every part of every replica", 180)

    def wait_until_idle(self):
        def idle():
            replicas = self.replicas().values()
            used = [tier["used"] for replica in replicas for tier in replica["blocks"].values()]
            load = [replica["running"] + replica["waiting"] for replica in replicas]
            return len(replicas) == self.count and not any(used + load)

        wait_for(idle, "every block of every replica to be free", 90)

    @contextlib.contextmanager
    def lent(self):
        """Lend the cluster to one test, which must leave it whole and with every block free."""
        self.wait_until_whole()
        if self.status()["paused"]:  # by a test that failed, which must not fail the next too
            self.do("abort")
            self.do("resume")
        yield self
        self.wait_until_whole()
        self.wait_until_idle()

    @contextlib.contextmanager
    def resumed_until(self, condition):
        """End a pause. Once `condition` holds, yield with every worker stopped, and steps due.

        Until then the workers and the schedulers run by turns. A scheduler plans only a few steps
        ahead, so no request runs on to its end, however late this thread is.
        """
        ready = [replica["pids"] for replica in self.status()["replicas"] if replica["ready"]]
        workers, schedulers = ([psutil.Process(pids[name]) for pids in ready] for name in PARTS[:2])

        def let_the_workers_run():
            with stopped(*schedulers):
                for worker in workers:
                    worker.resume()
                time.sleep(0.02)
                suspend(*workers)

        with stopped(*workers):
            self.do("resume")
            wait_for(lambda: condition() or let_the_workers_run(), "the requests to get on", 120)
            yield

    @contextlib.contextmanager
    def in_mid_stream(self, *streams):
        """Run streams that began in a pause for a few tokens, and yield their replica's id."""

        def decoding():
            return [r for r in self.replicas().values() if r["running"] and r["role"] != "prefill"]

        with self.resumed_until(lambda: all(len(s.tokens) >= 5 or s.ended.done() for s in streams)):
            assert not any(stream.ended.done() for stream in streams)
            (replica,) = wait_for(decoding, "the status to show them")
            yield replica["id"]

    def part(self, replica, name):
        return psutil.Process(self.replicas()[replica]["pids"][name])

    def handoffs(self, outcome):
        return sum(replica["handoffs"].get(outcome, 0) for replica in self.replicas().values())


class Cluster(Replicas, Versions):
    def __init__(self, server, folder, count, hybrid=False):
        super().__init__(server.url, count)
        self.server, self.folder, self.hybrid = server, folder, hybrid
        self.redis_url = f"unix://{folder}/redis.sock"
        self.wait_until_whole()
        self.seeds = {self.status()["weight_version"]: 0}

    def children(self, name):
        """The supervisor's child processes for a service. Redis is "redis-server"."""
        found = []
        for child in psutil.Process(self.server.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if name in (child.name(), *child.cmdline()) and _is_alive(child.pid):
                    found.append(child)
        return found


@contextlib.contextmanager
def cluster(folder, model=None, hybrid=False, **settings):
    """Yield a running Cluster.

    Its default model is tiny, with a tokenizer that grammars can use.
    """
    model = model or write_byte_tokenizer(write_checkpoint(folder / "model", 0, hybrid=hybrid))
    settings = SETTINGS | {"data_dir": folder} | settings
    count = settings.get("replicas", 1) + settings.get("prefill_replicas", 0)
    with serving(model, env=variables(**settings)) as server:
        yield Cluster(server, folder, count, hybrid)


@contextlib.contextmanager
def stopped(*processes):
    try:
        suspend(*processes)
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def serve_goldens(client):
    outputs = [client.start(one["prompt_ids"], len(one["output_ids"])) for one in GOLDENS]
    for output, golden in zip(outputs, GOLDENS, strict=True):
        assert output.result().tokens == golden["output_ids"]
        assert output.logprobs == pytest.approx(golden["output_logprobs"], abs=5e-3)


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
