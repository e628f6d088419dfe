"""A real Replica and a fake worker, with queues between them that a test moves by hand."""

from collections import defaultdict, deque

from sluice.services.scheduler.replica import Replica
from sluice.shared.messages import Abort, Capacity, SamplingParams, Submit
from tests.services.scheduler.fake_worker import FakeWorker, continuation


def capacity(blocks=64, block_size=16, rows=8, budget=512):
    return Capacity(8192, rows, budget, block_size, blocks)


class World:
    def __init__(self, capacity, caching=True, max_waiting=1000):
        self.replica = Replica("0", max_waiting, caching)
        self.worker = FakeWorker(capacity)
        self.to_worker, self.to_scheduler = deque(), deque()
        self.submits, self.refused, self.aborted = {}, {}, set()
        self.deltas = defaultdict(list)
        self._workers = 0
        self.replace_worker()
        self.settle()

    # What the other services do

    def submit(self, prompt, max_tokens=4, salt="", priority=0, **params):
        name = f"r{len(self.submits)}"
        params = SamplingParams(max_tokens, **params)
        self.submits[name] = Submit(name, "gateway", list(prompt), params, salt, priority)
        self.tell(self.submits[name])
        return name

    def abort(self, name):
        self.aborted.add(name)
        self.tell(Abort(name))

    def replace_worker(self):
        self.worker = FakeWorker(self.worker.capacity, self.worker.weights)
        self.to_worker.clear()
        self._workers += 1
        self.replica.see_worker(b"%d" % self._workers)
        self.flush()

    # Moving messages

    def tell(self, message):
        self.replica.handle(message)
        self.flush()

    def flush(self):
        to_worker, outputs = self.replica.take_messages()
        self.to_worker += to_worker
        for output in outputs.values():
            self.refused |= {refusal.request: refusal for refusal in output.refused}
            for delta in output.deltas:
                assert self.finish(delta.request) is None, "output after the end"
                assert delta.position == len(self.tokens(delta.request))
                self.deltas[delta.request].append(delta)

    def work(self):
        if self.to_worker and (reply := self.worker.handle(self.to_worker.popleft())):
            self.to_scheduler.append(reply)

    def deliver(self):
        if self.to_scheduler:
            self.tell(self.to_scheduler.popleft())

    def step(self, count=1):
        for _ in range(count):
            self.work()
            self.deliver()

    def settle(self):
        for _ in range(100_000):
            if not self.to_worker and not self.to_scheduler:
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

    def assert_idle(self):
        """No request is left, and every block can be allocated, once."""
        status, pool = self.replica.status(), self.replica.scheduler.pool
        assert (status.running, status.waiting, status.used_blocks) == (0, 0, 0)
        blocks = [pool.allocate() for _ in range(pool.num_free)]
        assert sorted(blocks) == list(range(1, pool.num_blocks + 1))
        pool.release(blocks)
