"""Clears, pauses, weight updates and adapter swaps under load, with slow and repeated transfers.

Some updates are pushed, each after a push whose trainer was killed. Every output is held to an
uncached run of the weights that it names, with the adapter that it began with. The seed fixes the
operations and the prompts; how they interleave is up to the machine.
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
import redis

from sluice.shared.bus import redis_keys as keys
from sluice.shared.protocol.control import TIERS
from sluice.shared.protocol.transfers import PATIENCE_SECONDS
from tests.rig import adapters, hybrid_reference, reference
from tests.rig.mesh import Mesh, host_gib
from tests.rig.pushing import PUSH_TIMEOUT, Trainers
from tests.support import wait_for

CLIENTS, STEMS, CHECKPOINTS = 5, 5, 3
ADAPTER_NAMES, ADAPTER_SEEDS = "abc", 4  # more of either than there are slots
# Each tier is too small for the load, so that all three evict and requests are preempted.
SIZES = {"num_device_blocks": 20, "swap_space": host_gib(24), "kv_store_size": host_gib(40)}
HYBRID_SCALE = 2  # of those sizes and of the prompts, as only a longer prompt leaves a snapshot


class Soak:
    def __init__(self, mesh, seed, trainers=None, pushes=0.0):
        self.mesh, self.seed = mesh, seed
        self.trainers, self.pushes = trainers, pushes  # the share of updates
        self.dice = random.Random(seed)
        self.longest = 80 * (HYBRID_SCALE if mesh.hybrid else 1)
        self.stems = [self.dice.choices(range(3, 2500), k=self.longest) for _ in range(STEMS)]
        self.folders = [mesh.checkpoint(seed) for seed in range(CHECKPOINTS)]
        self.order = dict.fromkeys(mesh.seeds, 0)  # of the weight versions
        self.begun = self.returned = 0  # updates
        self.swaps = {name: [] for name in ADAPTER_NAMES}  # the seed of each that has begun
        self.swapped = Counter()  # those that have returned
        self.counts = Counter()
        self.lock, self.stop = threading.Lock(), threading.Event()

    def count(self, **amounts):
        with self.lock:
            self.counts.update(amounts)

    # The trainer

    def clear(self):
        tiers = self.dice.choice([TIERS, ["device"], ["device"], ["device", "host"], ["store"]])
        if self.dice.random() < 0.15:
            self.mesh.do("/reset_prefix_cache")  # which spares running requests
        elif self.dice.random() < 0.85:
            self.mesh.do("cache/clear", tiers=tiers)
        else:
            self.mesh.do("cache/clear", tiers=tiers, resume=False)
            assert self.mesh.status()["transfers"] == {"paused": True, "inflight": 0}
            self.mesh.do("cache/resume")
        self.count(clears=1)

    def pause(self):
        mode = self.dice.choices(["keep", "abort", "wait"], [16, 3, 1])[0]
        self.mesh.do("pause", mode=mode)
        self.count(pauses=1)
        if self.dice.random() < 0.4:
            self.dice.choice([self.update, self.clear, self.swap])()
        self.mesh.do("resume")

    def update(self):
        if not (self.trainers and self.dice.random() < self.pushes):
            folder, version = self.next_weights()
            self.mesh.do("weights", model=folder, version=version)
        else:
            assert self.trainers.fail(self.mesh.url, *self.next_weights()), "it missed its stage"
            time.sleep(self.dice.uniform(0, 0.3))  # for the load to meet what that has left
            assert self.trainers.push(self.mesh.url, *self.next_weights()), "a retry was refused"
        self.returned = self.begun
        self.count(updates=1)

    def next_weights(self):
        self.begun += 1
        seed, version = self.dice.randrange(CHECKPOINTS), f"step-{self.begun}"
        self.mesh.seeds[version], self.order[version] = seed, self.begun
        return self.folders[seed], version

    def swap(self, name=None):
        """Replace an adapter, from a folder that is gone as soon as the call returns."""
        name, seed = name or self.dice.choice(ADAPTER_NAMES), self.dice.randrange(ADAPTER_SEEDS)
        tensors = (hybrid_reference if self.mesh.hybrid else reference).tensors_of(0)
        self.swaps[name].append(seed)
        with tempfile.TemporaryDirectory() as folder:
            adapters.write_adapter(Path(folder), tensors, seed)
            self.mesh.do("/load_lora_adapter", lora_name=name, lora_path=folder)
        self.swapped[name] += 1
        self.count(swaps=1)

    def sleep(self):
        level, mode = self.dice.choice([1, 2]), self.dice.choice(["keep", "abort"])
        self.mesh.do("sleep", level=level, mode=mode)
        if self.dice.random() < 0.5:
            self.update()
        self.mesh.do("wake")
        self.count(sleeps=1)

    @property
    def operations(self):
        return sum(self.counts[kind] for kind in ("clears", "pauses", "updates", "swaps"))

    # The load

    def client(self, index):
        dice = random.Random(f"{self.seed} {index}")
        while not self.stop.is_set():
            if self.trainers:  # a join may import PyTorch, which a full load makes 4 times as slow
                self.trainers.none_is_joining.wait(1)
            stem = dice.choice(self.stems)[: dice.randint(17, self.longest)]
            prompt = [*stem, dice.randrange(3, 2500)]
            try:
                self.request(prompt, dice.randint(1, 20), dice.choice([None, None, *ADAPTER_NAMES]))
            except httpx.HTTPStatusError as error:
                assert error.response.json()["error"]["code"] == "asleep", error.response.text
                self.count(refused_asleep=1)
                time.sleep(0.05)

    def request(self, prompt, max_tokens, adapter):
        oldest, swapped = self.returned, self.swapped[adapter]
        output = self.mesh.generate(prompt, max_tokens, model=adapter)
        self.check(output, self.swaps[adapter][swapped - 1 :] if adapter else [None])
        steps = [self.order[span["version"]] for span in output.versions]
        assert steps == sorted(steps) and all(step >= oldest for step in steps), "stale weights"
        aborted = output.finishes == ["abort"]
        assert aborted or (output.finishes, len(output.tokens)) == (["length"], max_tokens)
        self.count(requests=1, aborted=int(aborted), across_an_update=int(len(steps) > 1))
        self.count(tokens_checked=len(output.tokens), cached_tokens=output.cached)

    def check(self, output, seeds):
        """All of an output must be of one of the adapters that had its name while it ran."""
        for seed in seeds[:-1]:
            with contextlib.suppress(AssertionError):
                self.mesh.checked(output, adapter=seed)
                return self.count(across_a_swap=1)
        self.mesh.checked(output, adapter=seeds[-1])

    def run(self, operations):
        for name in ADAPTER_NAMES:
            self.swap(name)
        self.mesh.set_faults(delay=0.015, repeat=0.3)
        kinds = [self.clear, self.pause, self.update, self.swap, self.sleep]
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(self.client, index) for index in range(CLIENTS)]
            try:
                while self.operations < operations and not any(c.done() for c in clients):
                    self.dice.choices(kinds, [42, 25, 17, 15, 1])[0]()
                    time.sleep(self.dice.expovariate(100))
            except BaseException:
                self.mesh.kill("gateway")  # a pause would hold their requests for ever
                raise
            finally:
                self.stop.set()
            for client in clients:
                client.result()
        self.check_that_nothing_is_left()
        self.count(**self.trainers.counts if self.trainers else {})
        return dict(self.counts, operations=self.operations)

    def check_that_nothing_is_left(self):
        mesh = self.mesh
        mesh.wait_until_idle()
        with redis.Redis.from_url(mesh.redis_url) as client:
            leftovers = [keys.LEASES, keys.tickets("0"), keys.transfer_queue("0")]
            wait_for(lambda: not client.exists(*leftovers), "the last ticket to go")
            for unread in client.keys(keys.push_reports("*")):  # they come after a call's failure
                is_marked = client.zscore(keys.INBOXES, unread) is not None  # so a sweep drops it
                assert is_marked or not client.exists(unread)
                client.delete(unread)
            self.count(redis_keys=client.dbsize(), redis_bytes=client.info()["used_memory"])
            assert self.counts["redis_keys"] < 20 and self.counts["redis_bytes"] < 1 << 24
        delivered, entered = mesh.transfers("delivered"), mesh.transfers("entered")
        assert len({transfer.ticket for transfer in entered}) == len(entered), "one ran twice"
        issued = len({transfer.ticket for transfer in delivered})
        self.count(transfers_skipped=issued - len(entered), repeats=len(delivered) - issued)
        self.count(**Counter(f"{transfer.kind}s" for transfer in entered))
        logs = mesh.take_logs()
        assert "Traceback" not in logs and "Resetting" not in logs, logs


def soak(folder, operations, seed, pushes=0.0, hybrid=False):
    sizes = {name: size * (HYBRID_SCALE if hybrid else 1) for name, size in SIZES.items()}
    trainers = Trainers(folder, random.Random(seed)) if pushes else None
    timeouts = {"kv_transfer_timeout": PATIENCE_SECONDS, "weight_push_timeout": PUSH_TIMEOUT}
    lora = {"enable_lora": True, "max_loras": 1}
    with Mesh(folder, hybrid, runtime="paddle", **lora, **timeouts, **sizes) as mesh:
        return Soak(mesh, seed, trainers, pushes).run(operations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pushes", type=float, default=0.1, help="their share of the updates")
    parser.add_argument("--hybrid", action="store_true", help="a model with recurrent state")
    arguments, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        counts = soak(Path(scratch), **vars(arguments))
    print(json.dumps(counts | {"seconds": round(time.monotonic() - began)}, sort_keys=True))
