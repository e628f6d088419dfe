"""A gateway with a long context, a script that fills every choice, and the gateway's memory."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import msgspec

from sluice.shared.bus import redis_keys
from sluice.shared.model.folder import read_json
from sluice.shared.protocol.messages import Delta, Output
from tests.services.gateway.stand_in import CAPACITY, Scheduler, running_gateway, scores_of
from tests.support import DATA, running_redis

CONTEXT = 131072
WORD, LONGEST_TOKEN = 2644, 46778  # of SmolLM2: 6 bytes, and 81
TOKENS_A_DELTA = 1024
MAX_BACKLOG = 8  # of Outputs. A real scheduler is slower than the gateway


@contextlib.contextmanager
def long_context_mesh(source, **settings):
    """Run a long-context gateway, with the tokenizer in `source` and a template that has tools."""
    with tempfile.TemporaryDirectory() as folder, running_redis() as url:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(source / name, folder)
        shutil.copy(DATA / "hermes.jinja", Path(folder, "chat_template.jinja"))
        config = read_json(source / "config.json") | {"max_position_embeddings": CONTEXT}
        Path(folder, "config.json").write_text(json.dumps(config))
        scheduler = Scheduler(url)
        capacity = msgspec.structs.replace(CAPACITY, max_model_len=CONTEXT, num_blocks=CONTEXT)
        scheduler.status.capacity = capacity
        with scheduler, running_gateway(folder, url, **settings) as gateway:
            gateway.wait_until("/ready", 200)
            yield gateway, scheduler


def fill_every_choice(scheduler, token=WORD):
    """Have the scheduler give each choice all its max_tokens, with the logprobs it asks for."""

    def script(submit):
        params = submit.params
        scheduler.accept(submit)
        best = [(40_000 + rank, -1.2345678 - rank) for rank in range(params.top_logprobs)]
        for start in range(0, params.max_tokens, TOKENS_A_DELTA):
            count = min(TOKENS_A_DELTA, params.max_tokens - start)
            top = [best] * count if best else None
            delta = Delta(submit.request, start, [token] * count, [-0.1234567] * count, top, 0)
            delta.finish = "length" if start + count == params.max_tokens else None
            if not start and params.prompt_logprobs is not None:
                delta.prompt_scores = scores_of(submit.prompt, params.prompt_logprobs)
            while scheduler.redis.llen(redis_keys.gateway_inbox(submit.gateway)) > MAX_BACKLOG:
                if scheduler._stopped.wait(0.002):
                    return
            scheduler.send(submit, Output(deltas=[delta]))

    scheduler.script = script


def peak_mib(gateway, *, reset=False):
    folder = Path(f"/proc/{gateway.process.pid}")
    if reset:
        (folder / "clear_refs").write_text("5")
    return int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def drain(gateway, path, fields):
    """Post, and read the reply without keeping it. Return its status, size and last bytes."""
    size, last, body = 0, b"", json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
    with gateway.http.stream("POST", path, content=body, timeout=300) as reply:
        for data in reply.iter_raw():
            size, last = size + len(data), (last + data[-1000:])[-1000:]
    return reply.status_code, size, last
