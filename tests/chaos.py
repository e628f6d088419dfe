"""Requests to a tiny model under random kills, stalls, drains, Redis restarts, clears and updates.

Some updates are pushed, and their trainer or a worker is killed at one of the push's stages.
Every request must end once, with a finish reason or the error for having seen two replicas die.
Each token is held to an uncached run of the weights that it names, in its place in the output, so
one that is repeated, skipped or made from stale KV fails. The seed fixes the prompts and the order
of the faults; how they interleave is up to the machine.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import redis

from sluice.services.cli.serve.supervised import BACKOFF_SECONDS, STEADY_SECONDS
from sluice.shared.bus import redis_keys
from sluice.shared.protocol.control import TIERS
from tests.rig.client import StreamError
from tests.rig.cluster import PARTS, cluster
from tests.rig.mesh import host_gib
from tests.rig.pushing import PUSH_TIMEOUT, STAGES, Trainers
from tests.soak import HYBRID_SCALE
from tests.support import wait_for

CLIENTS, STEMS, CHECKPOINTS = 24, 6, 3
SIZES = {"num_device_blocks": 64, "swap_space": host_gib(32), "kv_store_size": host_gib(96)}
# An operation may meet a fault, and must then say so and change nothing.
ADMIN_ERRORS = {"not_ready", "redis_lost", "timeout", "busy", "overtaken"}


class Chaos:
    def __init__(self, server, seed, gap, trainers=None):
        self.server, self.seed, self.gap, self.trainers = server, seed, gap, trainers
        self.dice = random.Random(seed)
        self.longest = 80 * (HYBRID_SCALE if server.hybrid else 1)
        self.stems = [self.dice.choices(range(3, 2500), k=self.longest) for _ in range(STEMS)]
        self.folders = [server.checkpoint(seed) for seed in range(CHECKPOINTS)]
        self.order = dict.fromkeys(server.seeds, 0)  # of the weight versions
        self.begun = self.returned = 0  # updates
        self.streaks = Counter()
        self.seen = {}  # when each process was first seen up
        self.counts = Counter()
        self.lock, self.stop = threading.Lock(), threading.Event()

    def count(self, **amounts):
        with self.lock:
            self.counts.update(amounts)

    # Faults. Each tells whether it found something to strike.

    def victim(self, names):
        """Choose a process to kill, but none that the supervisor would take for a crash loop."""
        now, found = time.monotonic(), []
        for id, replica in self.server.replicas().items():
            for name in names:
                if pid := replica["pids"][name]:
                    if now - self.seen.setdefault(pid, now) > STEADY_SECONDS + 2:
                        self.streaks[id, name] = 0
                    if self.streaks[id, name] < len(BACKOFF_SECONDS) - 1:
                        found.append((id, name, pid))
        if not found:
            return None
        id, name, pid = self.dice.choice(found)
        self.streaks[id, name] += 1
        return psutil.Process(pid)

    def kill(self, name):
        if process := self.victim([name]):
            process.kill()
        return process

    def drain(self):
        if process := self.victim(["worker", "scheduler"]):
            process.terminate()
        return process

    def stall(self):
        if process := self.victim(PARTS):
            process.suspend()
            time.sleep(redis_keys.HEARTBEAT_TTL + 1)
            process.resume()
        return process

    def restart_redis(self):
        for process in self.server.children("redis-server"):
            if time.time() - process.create_time() > 4:
                process.kill()
                return True
        return False

    def admin(self, path, **body):
        reply = self.server.post(path, timeout=30, **body)
        if reply.status_code not in (200, 202):
            assert reply.json()["error"]["code"] in ADMIN_ERRORS, reply.text
            self.count(admin_refusals=1)
        return reply.status_code == 200

    def clear(self):
        return self.admin("cache/clear", tiers=self.dice.choice([TIERS, ["device"], ["store"]]))

    def update(self):
        folder, version = self.next_weights()
        if done := self.admin("weights", model=folder, version=version):
            self.returned = self.begun
        return done

    def push(self, meanwhile=None):
        if done := self.trainers.push(self.server.url, *self.next_weights(), meanwhile):
            self.returned = self.begun
        return done

    def kill_a_trainer(self):
        return self.trainers.fail(self.server.url, *self.next_weights())

    def kill_a_worker_in_a_push(self):
        killed = []
        self.push(lambda: killed.append(self.kill("worker")))
        return any(killed)

    def next_weights(self):
        self.begun += 1
        seed, version = self.dice.randrange(CHECKPOINTS), f"step-{self.begun}"
        self.server.seeds[version], self.order[version] = seed, self.begun
        return self.folders[seed], version

    def faults(self):
        """Yield faults in shuffled rounds, so that even a short run has every kind."""
        kinds = {f"{name}_kills": lambda name=name: self.kill(name) for name in PARTS}
        kinds |= {"drains": self.drain, "stalls": self.stall, "redis_restarts": self.restart_redis}
        deck = [*kinds.items(), *[("clears", self.clear), ("updates", self.update)] * 2]
        if self.trainers:
            deck += [("trainer_faults", self.kill_a_trainer)] * len(STAGES)
            deck += [("worker_kills_in_a_push", self.kill_a_worker_in_a_push)]
            deck += [("pushes_until_taken", self.push)] * 2
        while True:
            yield from self.dice.sample(deck, len(deck))
            self.count(rounds=1)

    def strike(self, fault):
        deadline = time.monotonic() + 180
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                if fault():
                    return
            assert time.monotonic() < deadline, "the server does not recover"
            time.sleep(0.5)

    # The load

    def client(self, index, total):
        dice = random.Random(f"{self.seed} {index}")
        while not self.stop.is_set():
            with self.lock:
                if self.counts["sent"] >= total and self.counts["rounds"]:
                    return
                self.counts["sent"] += 1
            stem = dice.choice(self.stems)[: dice.randint(5, self.longest)]
            prompt = [*stem, dice.randrange(3, 2500)]
            try:
                self.request(prompt, dice.randint(1, 16))
            except StreamError as error:
                self.failed(error.details, error.output)
            except httpx.HTTPStatusError as error:
                self.failed(error.response.json()["error"], None)

    def request(self, prompt, max_tokens):
        oldest = self.returned
        output = self.server.checked(self.server.generate(prompt, max_tokens))
        steps = [self.order[span["version"]] for span in output.versions]
        assert steps == sorted(steps) and all(step >= oldest for step in steps), "stale weights"
        assert (output.finishes, len(output.tokens)) == (["length"], max_tokens)
        self.count(finished=1, tokens_checked=max_tokens, across_an_update=int(len(steps) > 1))

    def failed(self, error, output):
        assert error["code"] == "replica_lost", error
        assert output is None or not output.finishes
        self.count(saw_two_deaths=1)

    def run(self, requests):
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(self.client, index, requests) for index in range(CLIENTS)]
            try:
                for name, fault in self.faults():
                    print(name, "after", self.counts["sent"], "requests", file=sys.stderr)
                    time.sleep(self.dice.uniform(0, 2 * self.gap))
                    if any(client.done() for client in clients):
                        break
                    self.strike(fault)
                    self.count(**{name: 1})
            finally:
                self.stop.set()
            for client in clients:
                client.result()
        assert self.counts["sent"] == self.counts["finished"] + self.counts["saw_two_deaths"]
        if self.trainers:
            self.strike(self.push)
            self.count(**self.trainers.counts)
        self.check_that_nothing_is_left()
        return dict(self.counts)

    def check_that_nothing_is_left(self):
        server = self.server
        replicas = server.wait_until_whole()
        server.wait_until_idle()
        wait_for(lambda: server.status()["operation"] is None, "the last operation")
        assert server.status()["transfers"]["paused"] is False
        leftovers = [
            key(id) for id in replicas for key in (redis_keys.tickets, redis_keys.transfer_queue)
        ]
        with redis.Redis.from_url(server.redis_url) as client:
            wait_for(lambda: not client.exists(*leftovers), "the last ticket to go")
            self.count(redis_bytes=client.info()["used_memory"])
        log = server.server.log()
        self.count(replicas_failed_over=log.count("requests move on"))
        assert self.counts["redis_bytes"] < 1 << 24 and "Traceback" not in log


def chaos(folder, requests, seed, gap=6.0, pushes=False, hybrid=False, **topology):
    sizes = {name: size * (HYBRID_SCALE if hybrid else 1) for name, size in SIZES.items()}
    trainers = Trainers(folder, random.Random(seed)) if pushes else None
    settings = sizes | {"kv_store": folder / "store", "drain_timeout": 0, "replicas": 2} | topology
    settings["weight_push_timeout"] = PUSH_TIMEOUT
    with cluster(folder, hybrid=hybrid, runtime="paddle", **settings) as server:
        return Chaos(server, seed, gap, trainers).run(requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gap", type=float, default=6.0, help="mean seconds between faults")
    parser.add_argument("--pushes", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--prefill-replicas", type=int, default=0)
    parser.add_argument("--api-server-count", type=int, default=1)
    parser.add_argument("--hybrid", action="store_true", help="a model with recurrent state")
    arguments, began = vars(parser.parse_args()), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        counts = chaos(Path(scratch), **arguments)
    print(json.dumps(counts | {"seconds": round(time.monotonic() - began)}, sort_keys=True))
