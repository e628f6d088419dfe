"""What drafts gain and cost: a server that has them, beside one of the same model that has none.

    python -m benchmarks.drafts taught PLAIN_URL DRAFTS_URL [WORKLOAD...] [--scale X]
    python -m benchmarks.drafts text PLAIN_URL DRAFTS_URL [--scale X]
    python -m benchmarks.drafts greedy DRAFTS_URL PROMPTS.json

`taught` suits random weights. Each workload runs at a temperature so high that the noise decides
every draw. No lookup is then right, which times drafts that miss. A head has the same noise and is
mostly right, which times its steps; at `--temperature 0` it misses. Unless `--wrong` is 0, the
workload runs again, after `suffix` has seen each answer with that share of its tokens changed. The
default share gives a lone request about 2.5 tokens a step.

`text` needs a trained chat model. It runs a repeated request, edits and groups of rollouts, one at
a time, as in a rollout's tail. Both stop if drafts change a token or a logprob. Neither streams.

`greedy` counts the tokens a step of one server, which may be vLLM, on lists of token ids.
"""

import argparse
import asyncio
import inspect
import json
import random
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from sluice.services.cli.clients.workloads import TOKEN_IDS, BenchSession, choose_workloads
from sluice.shared.bus.redis_keys import HEARTBEAT_INTERVAL

Body = dict[str, Any]
COUNTERS = "vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"
QUESTIONS = [
    "A farmer has 17 sheep, buys 3 pens of 8 more, and sells 12. How many are left? Show how.",
    "Write a Python function that tests whether a number is prime, and explain it.",
]
GROUP_SIZE = 8


class Timed(NamedTuple):
    """A run's seconds, each reply's tokens and logprobs, and its drafts: run, and kept."""

    seconds: float
    replies: list[tuple[list[int], Any]]
    drafts: list[float]


@dataclass
class Target:
    """One of the two servers."""

    http: aiohttp.ClientSession
    url: str

    async def send(self, body: Body, salt: str) -> tuple[list[int], Any]:
        body = {key: value for key, value in body.items() if not key.startswith("stream")}
        route = "chat/completions" if "messages" in body else "completions"
        body |= {"cache_salt": salt, "return_token_ids": True}
        async with self.http.post(f"{self.url}/v1/{route}", json=body) as reply:
            assert reply.status == 200, await reply.text()
            [choice] = (await reply.json())["choices"]
        return choice["token_ids"], choice["logprobs"]

    async def run(self, sessions: list[BenchSession], concurrency: int, salt: str = "") -> Timed:
        """With no salt, the run has one of its own, and so neither a cache nor earlier replies."""
        slots, salt, before = (
            asyncio.Semaphore(concurrency),
            salt or new_salt(),
            await self.drafts(),
        )

        async def converse(session: BenchSession) -> list[tuple[list[int], Any]]:
            await asyncio.sleep(session.arrival)
            async with slots:
                return [await self.send(body, salt) for body in session.bodies]

        began = time.perf_counter()
        replies = [one for own in await asyncio.gather(*map(converse, sessions)) for one in own]
        seconds = time.perf_counter() - began
        await asyncio.sleep(2.5 * HEARTBEAT_INTERVAL)  # the counters come by heartbeat
        drafts = [end - start for start, end in zip(before, await self.drafts(), strict=True)]
        return Timed(seconds, replies, drafts)

    async def drafts(self) -> list[float]:
        async with self.http.get(f"{self.url}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        return [sum(float(x.split()[-1]) for x in lines if x.startswith(n)) for n in COUNTERS]


def new_salt() -> str:
    return uuid.uuid4().hex


def report(name: str, plain: Timed, drafted: Timed) -> None:
    assert drafted.replies == plain.replies, f"drafts changed the output of {name}"
    tokens, (run, kept) = sum(len(ids) for ids, _ in plain.replies), drafted.drafts
    row = {
        "plain_s": plain.seconds,
        "drafts_s": drafted.seconds,
        "speed_up": plain.seconds / drafted.seconds,
        "tokens_a_step": tokens / (tokens - kept),
        "step_cost": drafted.seconds / plain.seconds * tokens / (tokens - kept),
        "kept_share": kept / max(run, 1),
    }
    print(json.dumps({"run": name} | {k: round(v, 3) for k, v in row.items()}), flush=True)


async def taught(plain: Target, drafts: Target, args: argparse.Namespace) -> None:
    dice = random.Random(0)
    for workload in choose_workloads(args.workloads, args.scale):
        sessions, concurrency = workload.sessions(0), workload.concurrency
        for seed, body in enumerate(body for session in sessions for body in session.bodies):
            body |= {"seed": seed, "temperature": args.temperature, "top_k": 0}
        for target in (plain, drafts):
            await target.send(sessions[0].bodies[0] | {"max_tokens": 8}, new_salt())
        expected = await plain.run(sessions, concurrency)
        report(f"{workload.name}, unseen", expected, await drafts.run(sessions, concurrency))
        if not args.wrong:
            continue
        salt = new_salt()
        for ids, _ in expected.replies:
            spoilt = [dice.choice(TOKEN_IDS) if dice.random() < args.wrong else n for n in ids]
            await drafts.send({"prompt": spoilt, "max_tokens": 1}, salt)
        report(f"{workload.name}, taught", expected, await drafts.run(sessions, concurrency, salt))


async def text(plain: Target, drafts: Target, args: argparse.Namespace) -> None:
    def ask(question: str, **fields: Any) -> BenchSession:
        messages = [{"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": round(256 * args.scale), "logprobs": True}
        return BenchSession(0, [body | fields])

    seeds = range(GROUP_SIZE)
    groups = [ask(question, temperature=0.7, seed=n) for question in QUESTIONS for n in seeds]
    edit = "Add a comment to the first line of this code, and write it all out again.\n```python\n"
    sources = map(inspect.getsource, (textwrap.indent, random.Random.shuffle))
    edits = [ask(f"{edit}{textwrap.dedent(source)}```", temperature=0) for source in sources]
    again, salt = [ask("Tell a story about a lock keeper.", temperature=1.0, seed=1)], new_salt()
    await plain.send(again[0].bodies[0], salt)
    await drafts.send(again[0].bodies[0], salt)
    report("a repeated request", await plain.run(again, 1, salt), await drafts.run(again, 1, salt))
    for name, sessions in [("edits", edits), (f"groups of {GROUP_SIZE}", groups)]:
        report(name, await plain.run(sessions, 1), await drafts.run(sessions, 1))


async def greedy(target: Target, prompts: list[list[int]]) -> None:
    bodies = [{"prompt": ids, "max_tokens": 128, "temperature": 0} for ids in prompts]
    _, replies, (run, kept) = await target.run([BenchSession(0, bodies)], 1)
    tokens = sum(len(ids) for ids, _ in replies)
    print(json.dumps({"tokens_a_step": tokens / (tokens - kept), "drafts": run, "kept": kept}))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    taught_mode, text_mode, greedy_mode = map(modes.add_parser, ["taught", "text", "greedy"])
    for mode in (taught_mode, text_mode):
        mode.add_argument("plain_url")
        mode.add_argument("drafts_url")
        mode.add_argument("--scale", type=float, default=1.0)
    taught_mode.add_argument("workloads", nargs="*", default=["single", "reasoning"])
    taught_mode.add_argument("--wrong", type=float, default=0.18, help="0 for a head")
    taught_mode.add_argument("--temperature", type=float, default=100.0)
    greedy_mode.add_argument("drafts_url")
    greedy_mode.add_argument("prompts", type=Path)
    args = parser.parse_args()
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        if args.mode == "greedy":
            return await greedy(Target(http, args.drafts_url), json.loads(args.prompts.read_text()))
        targets = Target(http, args.plain_url), Target(http, args.drafts_url)
        await {"taught": taught, "text": text}[args.mode](*targets, args)


if __name__ == "__main__":
    asyncio.run(main())
