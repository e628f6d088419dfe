"""A real worker under the real scheduler, with the messages carried by hand."""

from collections import defaultdict
from concurrent.futures import Future, wait
from itertools import count

from sluice.services.gateway.routing.prefixes import SharedPrefixes
from sluice.services.scheduler.replica import Replica
from sluice.services.worker.service import Worker
from sluice.services.worker.startup import start
from sluice.services.worker.step.runner import LaunchedStep
from sluice.shared.protocol.attachments import Content
from sluice.shared.protocol.messages import Submit
from sluice.shared.settings import Settings


def settings_for(folder, **settings):
    defaults = {"dtype": "float32", "num_device_blocks": 64, "max_num_seqs": 8}
    defaults["max_num_batched_tokens"] = 64
    return Settings(model=str(folder), **defaults | settings)


def start_worker(runtime, folder, triton, **settings):
    return Worker(start(settings_for(folder, **settings), runtime, triton))


class Driver:
    """A new incarnation on a worker. As in a server, steps are launched before others are read."""

    def __init__(self, worker):
        self.worker = worker
        self.replica = Replica("0", max_waiting=1000, prefix_caching=True)
        self.sent = []  # every message to the worker
        self.compiling = []
        self.contents = {}  # images' bytes by digest, as a gateway holds them
        self._deltas = defaultdict(list)
        self._ids = count()
        self.replica.incarnations.see_worker(b"worker")
        self.run()

    def submit(self, prompt, params, **fields):
        """Return the list that the request's deltas will be added to."""
        request = str(next(self._ids))
        self.replica.handle(Submit(request, "gateway", prompt, params, **fields))
        return self._deltas[request]

    def run_one(self, prompt, params):
        deltas = self.submit(prompt, params)
        self.run()
        return deltas

    def turn(self):
        """Carry one round of messages. Tell whether there were any for the worker."""
        for future in [future for future in self.compiling if future.done()]:
            self.compiling.remove(future)
            self.replica.handle(future.result())
        messages, outputs = self.replica.take_messages()
        self.sent += messages
        for output in outputs.values():
            assert not output.refused
            SharedPrefixes().attach(output)
            for wanted in output.wanted:
                messages.append(
                    Content(wanted.incarnation, wanted.id, self.contents[wanted.digest])
                )
            for delta in output.deltas:
                self._deltas[delta.request].append(delta)
        for reply in [self.worker.handle(message) for message in messages]:
            if isinstance(reply, Future):
                self.compiling.append(reply)
            elif isinstance(reply, LaunchedStep):
                self.replica.handle(self.worker.collect(reply))
            elif reply:
                self.replica.handle(reply)
        return bool(messages)

    def run(self):
        while self.turn() or self.compiling:
            assert not wait(self.compiling, timeout=60).not_done


def generate(worker, prompts, params):
    """Each prompt's deltas."""
    driver = Driver(worker)
    each = params if isinstance(params, list) else [params] * len(prompts)
    outputs = [driver.submit(prompt, own) for prompt, own in zip(prompts, each, strict=True)]
    driver.run()
    return outputs


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.tokens]


def logprobs_of(deltas):
    return [logprob for delta in deltas for logprob in delta.logprobs]
