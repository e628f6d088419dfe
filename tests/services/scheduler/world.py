"""A real Replica, a fake worker and a fake transfer service, whose queues a test moves."""

from collections import defaultdict, deque

from msgspec.structs import replace

from sluice.services.scheduler.cache.block_keys import extend_keys
from sluice.services.scheduler.replica import Replica
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Abort, Capacity, ChoiceParams, Submit
from tests.services.scheduler.fake_transfers import FakeTransfers
from tests.services.scheduler.fake_worker import FakeWorker, continuation, kv_of


def capacity(blocks=64, block_size=16, rows=8, budget=512, drafts=0, free=0, **groups):
    return Capacity(8192, rows, budget, block_size, blocks, drafts, rows + drafts, free, **groups)


# Kinds of model, small enough for a pool of a few dozen blocks.
GROUPS = [
    {"grid": 4, "snapshot_blocks": 3},
    {"window_groups": 2, "window": 5},
    {"window_groups": 1, "window": 2, "has_full_group": False},
    {"grid": 2, "snapshot_blocks": 1, "window_groups": 1, "window": 7},
]


class World:
    def __init__(
        self,
        capacity,
        caching=True,
        max_waiting=1000,
        slots=0,
        store=False,
        fetch=True,
        name="0",
        role="mixed",
    ):
        """With `fetch`, a prefix is brought back whatever that costs."""
        self.replica = Replica(name, max_waiting, caching, fetch, role)
        self.control, self.now = Control(database="test", revision=1), 0.0
        self.replica.control.see(self.control)
        self.service = FakeTransfers(self, slots, {} if store else None)
        self.worker = FakeWorker(capacity)
        self.to_worker, self.to_scheduler, self.offers = deque(), deque(), deque()
        self.submits, self.refused, self.aborted = {}, {}, set()
        self.deltas, self.wanted = defaultdict(list), []
        self.pools = {}  # every worker's memory, which outlives it where it is mapped
        self._workers = 0
        self.replace_worker()
        self.settle()

    # What the other services do

    def submit(self, prompt, max_tokens=4, salt="", priority=0, tenant="", stops=False, **params):
        name = f"r{len(self.submits)}"
        params = ChoiceParams(max_tokens, **params)
        self.submits[name] = Submit(
            name,
            "gateway",
            list(prompt),
            params,
            salt,
            priority,
            tenant=tenant,
            has_stop_strings=stops,
        )
        self.tell(self.submits[name])
        return name

    def abort(self, name):
        self.aborted.add(name)
        self.tell(Abort(name))

    def replace_worker(self):
        self.worker = FakeWorker(self.worker.capacity, self.worker.weights)
        self.to_worker.clear()
        self._workers += 1
        self.replica.incarnations.see_worker(b"%d" % self._workers)
        self.flush()

    def change(self, change):
        """Commit an operation at once, as if the lease of every running transfer had lapsed."""
        self.revise(change.apply_to(self.control, change.stage))

    def revise(self, control):
        self.control = replace(control, revision=self.control.revision + 1)
        self.replica.control.see(self.control)
        self.flush()

    def wait(self, seconds):
        self.now += seconds
        self.replica.transfers.tick(self.now)
        self.flush()

    @property
    def acknowledged(self):
        return self.replica.status().control.revision == self.control.revision

    # Moving messages

    def tell(self, message):
        self.replica.handle(message)
        self.flush()

    def flush(self):
        to_worker, outputs = self.replica.take_messages()
        self.to_worker += to_worker
        self.service.queue += self.replica.transfers.take_issued()
        for output in outputs.values():
            self.refused |= {refusal.request: refusal for refusal in output.refused}
            self.offers += output.offers
            self.wanted += output.wanted
            for delta in output.deltas:
                assert self.finish(delta.request) is None, "output after the end"
                assert delta.position == len(self.tokens(delta.request))
                self.deltas[delta.request].append(delta)

    def work(self):
        if self.to_worker and (reply := self.worker.handle(self.to_worker.popleft())):
            self.to_scheduler.append(reply)
            if self.worker.pool:
                self.pools[self.worker.pool.id] = self.worker.memory

    def deliver(self):
        if self.to_scheduler:
            self.tell(self.to_scheduler.popleft())

    def step(self, count=1):
        for _ in range(count):
            self.work()
            self.deliver()

    def settle(self, transfers=True):
        for _ in range(100_000):
            busy = transfers and self.service.do_everything()
            if not busy and not self.to_worker and not self.to_scheduler:
                return
            self.step()
        raise AssertionError("the replica never comes to rest")

    def run(self, prompt, max_tokens=4, **options):
        """Serve one request to its end. Return the prompt tokens that came from a cache."""
        name = self.submit(prompt, max_tokens, **options)
        self.settle()
        assert self.tokens(name) == self.expected(name)
        return self.deltas[name][0].cached_tokens

    # What came of it

    def tokens(self, name):
        return [token for delta in self.deltas[name] for token in delta.tokens]

    def finish(self, name):
        return self.deltas[name][-1].finish if self.deltas[name] else None

    def expected(self, name):
        submit = self.submits[name]
        return continuation(self.worker.weights, submit.prompt, submit.params)

    def assert_cache_is_sound(self, name):
        """Each block on the device that has one of a request's keys holds what its key says."""
        scheduler, ready = self.replica.scheduler, self.replica.incarnations.ready
        if not (scheduler and ready):
            return
        submit, size, keys = self.submits[name], ready.capacity.block_size, []
        tokens, groups = submit.prompt + self.tokens(name), scheduler.cache.groups
        extend_keys(keys, self.replica.incarnations.root_key, submit.cache_salt, tokens, size)
        last_kvs = kv_of(int(ready.weights_digest), tokens)[size - 1 :: size]
        for key, kv in zip(keys, last_kvs, strict=True):
            contents = {s: (n, kv) for n, s in enumerate([b"", *groups.window_suffixes])}
            contents |= {s: ("state", n, kv) for n, s in enumerate(groups.snapshot_suffixes)}
            for suffix, content in contents.items():
                for block in scheduler.pool.match([key + suffix]):
                    assert self.worker.memory[block, size - 1] == content

    def assert_idle(self):
        """No request is left, and every block can be allocated, once."""
        status, transfers = self.replica.status(), self.replica.transfers
        assert (status.load.running, status.load.waiting, status.stats.used_blocks) == (0, 0, 0)
        snapshots, capacity = self.replica.scheduler.cache.snapshots, self.worker.capacity
        assert not (snapshots.coming or snapshots.due or snapshots.copying)
        assert sorted(self.replica.scheduler._running.free_rows) == list(range(capacity.max_rows))
        assert not transfers.pending and not transfers.awaited and self.acknowledged
        for pool in (self.replica.scheduler.pool, transfers.host):
            blocks = [pool.allocate() for _ in range(pool.num_free)]
            assert sorted(blocks) == list(range(1, pool.num_blocks + 1))
            pool.release(blocks)
