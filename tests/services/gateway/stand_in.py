"""A real gateway process, and a scheduler that the test scripts, on either side of a real Redis."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import threading
import uuid

import httpx
import msgspec
import openai
import redis

from sluice.shared.bus import redis_keys
from sluice.shared.protocol.messages import (
    Abort,
    Capacity,
    Delta,
    Output,
    Scores,
    Submit,
    ToScheduler,
)
from sluice.shared.protocol.status import ReplicaStatus
from tests.server import START_TIMEOUT
from tests.support import running_redis, wait_for

MODEL = "smol"
CAPACITY = Capacity(
    max_model_len=8192, max_rows=8, max_step_tokens=512, block_size=16, num_blocks=1024
)
GATEWAY_MAIN = """
import logging, socket, sys
from sluice.shared.garbage import collect_rarely
collect_rarely()
from sluice.services.gateway.service import run
from sluice.shared.settings import Settings
logging.basicConfig(level=logging.INFO)
run(Settings.model_validate_json(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
"""


def logprob_at(position):
    return -(position + 1) / 8


def scores_of(prompt, alternatives):
    """Make a prompt's Scores. A prompt token's logprob is minus its id, and its rank is its id."""
    best = [(200 + rank, -1.0 - rank) for rank in range(alternatives)]
    scored = prompt[1:]
    return Scores([-float(token) for token in scored], scored, [best] * len(scored) if best else [])


class Scheduler:
    """Keeps a status alive, records what it is sent, and calls `script` with each Submit."""

    def __init__(self, url, replica="0"):
        self.redis = redis.Redis.from_url(url)
        self.status = ReplicaStatus(replica, uuid.uuid4().hex, ready=True, capacity=CAPACITY)
        self._replica = replica
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self.reset()

    def reset(self):
        self.submits, self.aborts = [], []
        self.will_say([100])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(redis.ConnectionError):
            self.redis.delete(redis_keys.replica_status(self._replica))
        self.redis.close()

    def will_say(self, tokens, finish="length", per_delta=1):
        """Accept every request and give it these tokens. With no finish, it stays running."""

        def script(submit):
            self.accept(submit)
            for start in range(0, len(tokens), per_delta):
                last = start + per_delta >= len(tokens)
                self.emit(submit, start, tokens[start:][:per_delta], finish if last else None)

        self.script = script

    def accept(self, submit):
        self.send(submit, Output(accepted=[submit.request]))

    def emit(self, submit, position, tokens, finish=None, error=None, version="v0"):
        """Send a Delta. The top logprobs at every position are of the ids 200, 201 and so on."""
        logprobs = [logprob_at(position + index) for index in range(len(tokens))]
        best = [(200 + rank, -1.0 - rank) for rank in range(submit.params.top_logprobs)]
        top = [best] * len(tokens) if best else None
        cached = len(submit.prompt) // 16 * 16
        delta = Delta(submit.request, position, tokens, logprobs, top, cached, finish, error)
        delta.weight_version = version
        if position == 0 and tokens and submit.params.prompt_logprobs is not None:
            delta.prompt_scores = scores_of(submit.prompt, submit.params.prompt_logprobs)
        self.send(submit, Output(deltas=[delta]))

    def send(self, submit, output):
        self.redis.rpush(redis_keys.gateway_inbox(submit.gateway), msgspec.msgpack.encode(output))

    def submitted(self, count=1):
        wait_for(lambda: len(self.submits) >= count, "a Submit")
        return self.submits[count - 1]

    def wait_for_abort(self, submit):
        wait_for(lambda: submit.request in self.aborts, "an Abort")

    def _run(self):
        while not self._stopped.is_set():
            try:
                self._step()
            except redis.ConnectionError:
                self._stopped.wait(0.02)

    def _step(self):
        self.redis.sadd(redis_keys.REPLICAS, self._replica)
        self.redis.set(
            redis_keys.replica_status(self._replica), msgspec.msgpack.encode(self.status)
        )
        if item := self.redis.blpop([redis_keys.scheduler_inbox(self._replica)], 0.05):
            match msgspec.msgpack.decode(item[1], type=ToScheduler):
                case Submit() as submit:
                    script = self.script
                    self.submits.append(submit)
                    script(submit)
                case Abort(request):
                    self.aborts.append(request)


class Gateway:
    def __init__(self, process, port):
        self.process = process
        self.port = port
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, timeout=30, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=30)

    def wait_until(self, path, status):
        wait_for(lambda: self.http.get(path).status_code == status, f"{status} from {path}")

    def complete(self, **fields):
        return self.http.post("/v1/completions", json={"prompt": [5, 6]} | fields)

    def chat(self, **fields):
        messages = [{"role": "user", "content": "Hi"}]
        return self.http.post("/v1/chat/completions", json={"messages": messages} | fields)

    @contextlib.contextmanager
    def stream(self, **fields):
        """Yield an iterator over a streamed completion's events, as they come."""
        body = {"prompt": [5, 6], "stream": True} | fields
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.status_code == 200
            yield events(reply.iter_lines())

    def send_raw(self, **fields):
        """Return a socket on which a completion was asked for and nothing has been read."""
        body = json.dumps({"prompt": [5, 6]} | fields).encode()
        client = socket.socket()
        client.settimeout(30)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", self.port))
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head % len(body) + body)
        return client


def events(lines):
    for line in lines:
        if line and not line.startswith(":"):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)


@contextlib.contextmanager
def running_gateway(folder, redis_url, **settings):
    settings |= {"model": str(folder), "served_model_name": MODEL, "redis_url": redis_url}
    data = tempfile.TemporaryDirectory()
    settings["data_dir"] = data.name
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        command = [sys.executable, "-c", GATEWAY_MAIN, json.dumps(settings), str(fd)]
        gateway = Gateway(subprocess.Popen(command, pass_fds=[fd]), listener.getsockname()[1])
    with data, gateway.process, gateway.http, gateway.openai:
        try:
            assert gateway.http.get("/live", timeout=START_TIMEOUT).status_code == 200
            yield gateway
        finally:
            gateway.process.kill()


@contextlib.contextmanager
def running_mesh(folder):
    """A ready gateway and its stand-in scheduler, on a Redis of their own."""
    with (
        running_redis() as url,
        Scheduler(url) as scheduler,
        running_gateway(folder, url) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        yield gateway, scheduler
