"""The gateway alone, against a stand-in scheduler: its cost a token, and its cost as inputs grow.

    python -m benchmarks.gateway [streams] [limits] [memory]

It needs Linux, redis-server and the tests' libraries. CPU time includes the grammar checkers'.
"""

import asyncio
import http.client
import json
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from sluice.shared.model.folder import find_folder
from sluice.shared.protocol.messages import Delta, Output, Submit
from tests.services.gateway.large_replies import (
    CONTEXT,
    LONGEST_TOKEN,
    WORD,
    drain,
    fill_every_choice,
    long_context_mesh,
    peak_mib,
)
from tests.services.gateway.stand_in import Gateway, Scheduler, scores_of
from tests.support import SMOLLM2, wait_for

Json = dict[str, Any]
# What grows, its usual size, a size past its limit, and the fields for a size.
Growing = tuple[str, int, int, Callable[[int], Json]]
# What grows, its route, the largest size that is served (None: of max_tokens), and the fields.
Largest = tuple[str, str, int | None, Callable[[int], Json]]

STREAMS, STEPS = 256, 400
WORDS = [504, 2644, 2643, 335, 260, 1171, 30]  # a sentence in SmolLM2's ids
USER = [{"role": "user", "content": "Hi"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TOKEN_EVENT = re.compile(rb'"finish_reason":null|text.delta"')


def tools(count: int) -> list[Json]:
    return [{"function": {"name": f"f{n}", "parameters": schema(5)}} for n in range(count)]


def schema(fields: int) -> Json:
    properties = {f"field{n}": {"type": "string", "maxLength": 20} for n in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


STREAMED: dict[str, tuple[str, Json]] = {
    "completions": (COMPLETIONS, {"prompt": [5]}),
    "chat": (CHAT, {"messages": USER}),
    "chat, parsed for tools": (CHAT, {"messages": USER, "tools": tools(1)}),
    "chat, with 4 stop strings": (
        CHAT,
        {"messages": USER, "stop": ["Question:", "User:", "###", "<|"]},
    ),
    "chat, with 5 logprobs": (CHAT, {"messages": USER, "logprobs": True, "top_logprobs": 5}),
    "responses": (RESPONSES, {"input": "Hi"}),
    "responses, parsed for tools": (
        RESPONSES,
        {"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": schema(5)}]},
    ),
    "messages": (MESSAGES, {"messages": USER, "max_tokens": 1000}),
    "messages, parsed for tools": (
        MESSAGES,
        {"messages": USER, "max_tokens": 1000, "tools": [{"name": "f", "input_schema": schema(5)}]},
    ),
}
GROWING: list[Growing] = [
    ("prompt words", 8000, 1_500_000, lambda n: {"prompt": "word " * n}),
    ("prompt ids", 8000, 1_500_000, lambda n: {"prompt": [1000] * n}),
    ("scored ids", 8000, 200_000, lambda n: {"prompt": [1000] * n, "echo": True, "logprobs": 5}),
    ("messages", 100, 100_000, lambda n: {"messages": [USER[0] | {"content": "word " * 9}] * n}),
    ("prompts of 500 ids", 64, 2049, lambda n: {"prompt": [[1000] * 500] * n}),
    ("n, with 2000 ids", 64, 1025, lambda n: {"prompt": [1000] * 2000, "n": n}),
    ("stop strings", 16, 257, lambda n: {"stop": [f"stop {at}" for at in range(n)]}),
    ("bias entries", 100, 1025, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    ("schema fields", 100, 30_000, lambda n: {"guided_json": schema(n)}),
    ("choices", 1000, 100_000, lambda n: {"guided_choice": [f"label {at}" for at in range(n)]}),
    ("tools", 20, 1025, lambda n: {"messages": USER, "tools": tools(n), "tool_choice": "required"}),
    ("nesting", 6, 65, lambda n: {"metadata": json.loads("[" * n + "]" * n)}),
    ("body bytes", 500_000, 9_000_000, lambda n: {"user": "a" * n}),
]
TOP_20 = {"messages": USER, "logprobs": True, "top_logprobs": 20}
WIDE = "\N{GRINNING FACE}" * 1024


def completion(ids: int = 1, **fields: Any) -> Json:
    return {"prompt": [1000] * ids, "max_tokens": 1} | fields


def rollout(n: int, tokens: int, **fields: Any) -> Json:
    sampling = {"n": n, "max_new_tokens": tokens}
    return {"input_ids": [5], "sampling_params": sampling, "return_logprob": True} | fields


def carried(choices: int) -> Json:
    """Make a body in which all that is copied for each choice is at its largest."""
    stops = [chr(0x4E00 + at) * 256 for at in range(256)]
    bias = dict.fromkeys(range(40_000, 41_024), 0.1)
    fields = completion(stop=stops, logit_bias=bias, cache_salt=WIDE, request_id=WIDE, n=4)
    return fields | {"prompt": [[5]] * (choices // 4)}


LARGEST: list[Largest] = [
    ("tokens, n=1024", COMPLETIONS, None, lambda n: completion(n=1024, max_tokens=n)),
    (
        "tokens, n=64, top 5",
        COMPLETIONS,
        None,
        lambda n: completion(n=64, logprobs=5, max_tokens=n),
    ),
    ("chat tokens, n=16, top 20", CHAT, None, lambda n: TOP_20 | {"n": 16, "max_tokens": n}),
    ("chat tokens, top 20", CHAT, CONTEXT - 100, lambda n: TOP_20 | {"max_tokens": n}),
    ("longest tokens, n=128", COMPLETIONS, 32768, lambda n: completion(n=128, max_tokens=n)),
    ("/generate tokens, n=64", "/generate", None, lambda n: rollout(64, n)),
    (
        "/generate tokens, n=1024, streamed",
        "/generate",
        None,
        lambda n: rollout(1024, n, stream=True),
    ),
    ("scored ids, top 20", COMPLETIONS, CONTEXT - 1, lambda n: completion(n, prompt_logprobs=20)),
    (
        "echoed ids, top 20, streamed",
        COMPLETIONS,
        CONTEXT - 1,
        lambda n: completion(n, echo=True, logprobs=20, stream=True),
    ),
    (
        "n, 500 ids scored, top 20",
        COMPLETIONS,
        399,
        lambda n: completion(500, prompt_logprobs=20, n=n),
    ),
    (
        "n, 4096 ids returned",
        COMPLETIONS,
        1024,
        lambda n: completion(4096, return_token_ids=True, n=n),
    ),
    ("choices with stops, bias and names", COMPLETIONS, 2560, carried),
    ("lists in the body", COMPLETIONS, 1_140_000, lambda n: completion(user=[[]] * n)),
    (
        "objects in the body",
        CHAT,
        450_000,
        lambda n: {"messages": USER, "max_tokens": 1, "user": [{"ab": 0.5}] * n},
    ),
]


def cpu_seconds(gateway: Gateway) -> float:
    process = psutil.Process(gateway.process.pid)
    tasks = [
        f"/proc/{p.pid}/task/{t.id}" for p in [process, *process.children()] for t in p.threads()
    ]
    return sum(int(Path(task, "schedstat").read_text().split()[0]) for task in tasks) / 1e9


async def measure_streams(gateway: Gateway, scheduler: Scheduler, path: str, body: Json) -> Json:
    """Measure the gateway's cost for a streamed token.

    A step waits until the one before has been read, so that each token is its own event.
    """
    scheduler.reset()
    scheduler.script = scheduler.accept
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    async with session:
        url, body = f"http://127.0.0.1:{gateway.port}{path}", body | {"stream": True}
        replies = await asyncio.gather(*(session.post(url, json=body) for _ in range(STREAMS)))
        submits = scheduler.submits
        best = [[(200 + rank, -1.0) for rank in range(submits[0].params.top_logprobs)]]
        start = cpu_seconds(gateway)
        for step in range(STEPS):
            top = best if best[0] else None
            deltas = [
                Delta(s.request, step, [WORDS[step % len(WORDS)]], [-0.5], top, 0) for s in submits
            ]
            scheduler.send(submits[0], Output(deltas=deltas))
            for reply in replies:
                while not TOKEN_EVENT.search(event := await reply.content.readuntil(b"\n\n")):
                    assert event  # one that opens the stream, or a comment
        rate = STREAMS * STEPS / (cpu_seconds(gateway) - start)
    wait_for(lambda: len(scheduler.aborts) == STREAMS, "the streams to be aborted")
    return {"tokens_per_cpu_second": round(rate)}


def measure_request(gateway: Gateway, scheduler: Scheduler, fields: Json, stall: Any) -> Json:
    def answer(submit: Submit) -> None:
        delta = Delta(submit.request, 0, [1000] * 16, [-0.5] * 16, None, 0, "length")
        if submit.params.prompt_logprobs is not None:
            delta.prompt_scores = scores_of(submit.prompt, submit.params.prompt_logprobs)
        scheduler.send(submit, Output([submit.request], deltas=[delta]))

    scheduler.reset()
    scheduler.script = answer
    path, body = (CHAT, fields) if "messages" in fields else (COMPLETIONS, {"prompt": [5]} | fields)
    data = json.dumps(body).encode()
    memory, cpu, start = peak_mib(gateway, reset=True), cpu_seconds(gateway), time.monotonic()
    stall.value = 0
    status = gateway.http.post(path, content=data).status_code
    return {
        "status": status,
        "ms": round(1000 * (time.monotonic() - start)),
        "cpu_ms": round(1000 * (cpu_seconds(gateway) - cpu), 1),
        "extra_mib": round(peak_mib(gateway) - memory),
        "stall_ms": round(1000 * stall.value),
    }


def watch(port: int, stall: Any) -> None:
    """Keep in `stall` the longest that the event loop left another client waiting."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while True:
        start = time.monotonic()
        connection.request("GET", "/live")
        connection.getresponse().read()
        stall.value = max(stall.value, time.monotonic() - start)
        time.sleep(0.005)


def measure_growth(gateway: Gateway, scheduler: Scheduler, growing: Growing) -> None:
    what, usual, past_limit, fields = growing
    stall = multiprocessing.Value("d")
    watcher = multiprocessing.Process(target=watch, args=(gateway.port, stall), daemon=True)
    watcher.start()
    gateway.complete(prompt="Hi", guided_regex="a", max_tokens=CONTEXT)  # starts a grammar checker
    for size in (usual, 10 * usual, past_limit):
        figures = measure_request(gateway, scheduler, fields(size), stall)
        print(json.dumps({"what": what, "size": size} | figures), flush=True)
    watcher.kill()


def measure_memory(largest: Largest) -> None:
    """Measure a request at the largest size that is served, and at half.

    Cost should only double.
    """
    what, path, most, fields = largest
    with fresh_gateway() as (gateway, scheduler):
        fill_every_choice(scheduler, LONGEST_TOKEN if "longest" in what else WORD)
        if most is None:  # the refusal says it
            refusal = drain(gateway, path, fields(CONTEXT - 100))[2]
            most = int(re.findall(rb"at most (\d+)", refusal)[0])
        for size in (most // 2, most):
            scheduler.submits.clear()
            cpu = cpu_seconds(gateway)
            status, length, last = drain(gateway, path, fields(size))
            figures = {
                "status": status,
                "error": b"".join(re.findall(rb'"code":"(\w+)"', last)).decode(),
                "reply_mb": round(length / 1e6),
                "cpu_s": round(cpu_seconds(gateway) - cpu, 2),
                "peak_mib": round(peak_mib(gateway)),
            }
            print(json.dumps({"what": what, "size": size} | figures), flush=True)


def fresh_gateway() -> AbstractContextManager[tuple[Gateway, Scheduler]]:
    return long_context_mesh(find_folder(SMOLLM2))


def main() -> None:
    parts = sys.argv[1:] or ["streams", "limits", "memory"]
    for name, (path, body) in STREAMED.items() if "streams" in parts else ():
        with fresh_gateway() as (gateway, scheduler):
            figures = asyncio.run(measure_streams(gateway, scheduler, path, body))
            print(json.dumps({"streams": name} | figures), flush=True)
    for growing in GROWING if "limits" in parts else ():
        with fresh_gateway() as (gateway, scheduler):
            measure_growth(gateway, scheduler, growing)
    for largest in LARGEST if "memory" in parts else ():
        measure_memory(largest)


if __name__ == "__main__":
    main()
