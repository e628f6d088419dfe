"""A trainer's view of a server: greedy token-in, token-out requests, and admin calls."""

import json
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

import httpx

from tests.support import wait_for


class StreamError(AssertionError):
    def __init__(self, details, output):
        super().__init__(details)
        self.details, self.output = details, output


@dataclass
class Output:
    prompt: list[int]
    id: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[dict] = field(default_factory=list)
    version: str | None = None
    cached: int | None = None
    usage: dict | None = None
    text: str = ""
    arrivals: list[float] = field(default_factory=list)  # of each event
    finishes: list[str] = field(default_factory=list)
    accepted: bool = False
    ended: Future = field(default_factory=Future)

    def result(self, timeout=120):
        self.ended.result(timeout)
        assert len(self.finishes) == 1, self.finishes
        return self

    def wait_for_tokens(self, count=1):
        wait_for(lambda: len(self.tokens) >= count or self.ended.done(), f"{count} tokens")
        return self

    def add(self, event):
        if "error" in event:
            raise StreamError(event["error"], self)
        self.id, self.version = event["id"], event.get("weight_version") or self.version
        self.arrivals.append(time.monotonic())
        if usage := event.get("usage"):
            self.usage = usage
            self.cached = usage["prompt_tokens_details"]["cached_tokens"]
        for choice in event["choices"]:
            self.text += choice.get("text") or ""
            self.tokens += choice.get("token_ids") or []
            self.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
            spans = choice.get("weight_versions") or []
            self.versions += [span for span in spans if span not in self.versions]
            self.finishes += filter(None, [choice["finish_reason"]])


class Client:
    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.url = url
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def start(self, prompt, max_tokens=4, **fields):
        """Stream a request on a thread. Returns once the server has accepted or refused it."""
        output = Output(list(prompt))

        def read():
            try:
                output.ended.set_result(self._stream(output, max_tokens, fields))
            except BaseException as error:
                output.ended.set_exception(error)

        threading.Thread(target=read, daemon=True).start()
        wait_for(lambda: output.accepted or output.ended.done(), "a request's acceptance")
        return output

    def generate(self, prompt, max_tokens=4, **fields):
        output = Output(list(prompt))
        output.ended.set_result(self._stream(output, max_tokens, fields))
        return output.result()

    def _stream(self, output, max_tokens, fields):
        body = {"prompt": output.prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | fields
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            if reply.status_code != 200:
                reply.read()
                reply.raise_for_status()
            output.accepted = True
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    output.add(json.loads(line[6:]))

    def post(self, path, **body):
        """Post a JSON body. `path` is under /admin, unless it starts with a slash."""
        path = path if path.startswith("/") else f"/admin/{path}"
        return self.http.post(path, content=json.dumps(body, default=str))

    def do(self, path, **body):
        reply = self.post(path, **body)
        assert reply.status_code == 200, reply.text
        return reply.json() if reply.headers.get("content-type") == "application/json" else None

    def status(self):
        return self.http.get("/admin/status").raise_for_status().json()

    def replica(self):
        """The first replica's status. None while it has no heartbeat."""
        return next(iter(self.status()["replicas"]), None)

    def blocks(self, tier):
        return self.replica()["blocks"][tier]

    def wait_for_host_tier(self):
        def attached():
            replica = self.replica()
            return (
                replica and replica["pids"]["cache_transfer"] and replica["blocks"]["host"]["total"]
            )

        wait_for(attached, "the transfer service", 120)

    def wait_for_saved(self, blocks):
        wait_for(lambda: self.blocks("host")["cached"] >= blocks, f"{blocks} blocks on the host")
        self.wait_until_idle()

    def wait_until_idle(self):
        """No request or transfer is left, and none holds a block."""

        def idle():
            status = self.status()
            (replica,) = status["replicas"]
            used = [tier["used"] for tier in replica["blocks"].values()]
            return not any([status["transfers"]["inflight"], replica["waiting"], *used])

        wait_for(idle, "every block to be free")
