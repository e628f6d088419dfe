"""A real worker under the real scheduler, with the messages carried by hand."""

from collections import defaultdict

from sluice.services.scheduler.replica import Replica
from sluice.services.worker.runner import Launched
from sluice.services.worker.service import Worker
from sluice.services.worker.startup import start
from sluice.shared.messages import Submit
from sluice.shared.settings import Settings


def start_worker(runtime, folder, triton, **settings):
    defaults = {"dtype": "float32", "num_device_blocks": 64, "max_num_seqs": 8}
    defaults["max_num_batched_tokens"] = 64
    return Worker(start(Settings(model=str(folder), **defaults | settings), runtime, triton))


def generate(worker, prompts, params):
    """Each prompt's deltas. As in a server, several steps are launched before the first is read."""
    replica, deltas = Replica("0", max_waiting=1000, prefix_caching=True), defaultdict(list)

    def run_until_idle():
        while True:
            messages, outputs = replica.take_messages()
            for output in outputs.values():
                assert not output.refused
                for delta in output.deltas:
                    deltas[delta.request].append(delta)
            if not messages:
                return
            for reply in [worker.handle(message) for message in messages]:
                launched = isinstance(reply, Launched)
                replica.handle(worker.engine.runner.collect(reply) if launched else reply)

    replica.see_worker(b"worker")
    run_until_idle()
    for index, prompt in enumerate(prompts):
        own = params[index] if isinstance(params, list) else params
        replica.handle(Submit(str(index), "gateway", prompt, own))
    run_until_idle()
    return [deltas[str(index)] for index in range(len(prompts))]


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.tokens]


def logprobs_of(deltas):
    return [logprob for delta in deltas for logprob in delta.logprobs]
