"""One seeded request, many times over, under random load and cache states: how many results?

    python -m benchmarks.determinism URL... [--runs 1000] [--prompt-tokens 730]
                                            [--seed 0] [--lanes 4]

The runs are shared among the servers, which should differ in --max-num-batched-tokens, and have
pools small enough to preempt. It clears their caches. It prints one line of JSON, and exits with 1
unless all runs and all rescorings agree in every bit.

Runs come in waves. A tenth of the runs, the first of them alone, have one wave at a time, so that
steps are small too. The rest go in several lanes of waves at once, which keeps a card busy.
"""

import argparse
import asyncio
import json
import random
import sys
import uuid
from collections import Counter
from collections.abc import Awaitable
from typing import Any

import aiohttp

from sluice.services.cli.clients.client import Server, raise_if_refused
from sluice.services.cli.process_setup import allow_many_sockets

TOKEN_IDS = range(10, 2000)
OUTPUT_TOKENS = 48
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "seed": 7}
# Half of the others' logits are adjusted or filtered, which changes the launches of a whole step.
OTHERS = [{}, {"temperature": 0}, {"top_k": 20, "min_p": 0.05}, {"frequency_penalty": 0.5}]
RUNS_AT_ONCE, OTHERS_AT_ONCE = [1, 2, 6, 16, 32, 48], [0, 0, 1, 5, 20, 90]
LATEST_START = 0.1  # seconds into a wave


class Check:
    def __init__(self, http: aiohttp.ClientSession, prompt_tokens: int, seed: int) -> None:
        self.http = http
        self.dice = random.Random(seed)
        self.prompt = self.dice.choices(TOKEN_IDS, k=prompt_tokens)
        self.results: Counter[tuple[tuple[int, ...], str]] = Counter()
        self.cached: Counter[str] = Counter()
        self.rescored: list[float] = []  # each time, the largest difference from the run's logprobs

    async def exercise(self, url: str, runs: int, lanes: int) -> None:
        if runs:
            await self._run(url, uuid.uuid4().hex, rescore=True)
            quiet, each = (runs - 1) // 10, range(lanes)
            await self._waves(url, quiet, clears=True)
            shares = [(runs - 1 - quiet + lane) // lanes for lane in each]
            await asyncio.gather(*(self._waves(url, shares[lane], not lane) for lane in each))

    async def _waves(self, url: str, runs: int, clears: bool) -> None:
        dice, common_salt = self.dice, uuid.uuid4().hex
        while runs:
            count = min(dice.choice(RUNS_AT_ONCE), runs)
            runs -= count
            if clears and dice.random() < 0.3:
                tiers = dice.choice([["device"], ["device"], ["device", "host"]])
                await self._post(url, "/admin/cache/clear", {"tiers": tiers})
            wave = [self._run(url, common_salt, rescore=n % 8 == 0) for n in range(count)]
            wave += [self._other(url, common_salt) for _ in range(dice.choice(OTHERS_AT_ONCE))]
            await asyncio.gather(*map(self._later, wave))

    async def _later(self, request: Awaitable[None]) -> None:
        await asyncio.sleep(self.dice.uniform(0, LATEST_START))
        await request

    async def _run(self, url: str, common_salt: str, rescore: bool) -> None:
        state = self.dice.choice(["cold", "partly cached", "common", "common"])
        salt = common_salt if state == "common" else uuid.uuid4().hex
        if state == "partly cached":
            beginning = self.prompt[: self.dice.randrange(1, len(self.prompt))]
            await self._complete(url, beginning, 1, cache_salt=salt)
        reply = await self._complete(url, self.prompt, OUTPUT_TOKENS, cache_salt=salt, **SAMPLING)
        [choice], cached = (
            reply["choices"],
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        )
        tokens, logprobs = choice["token_ids"], choice["logprobs"]
        self.results[tuple(tokens), json.dumps(logprobs)] += 1
        self.cached[("none", "some", "most")[(cached > 0) + (cached > 0.9 * len(self.prompt))]] += 1
        if rescore:
            reply = await self._complete(url, self.prompt + tokens, 0, cache_salt=salt, echo=True)
            scores = reply["choices"][0]["logprobs"]["token_logprobs"][len(self.prompt) :]
            pairs = zip(scores, logprobs["token_logprobs"], strict=True)
            self.rescored.append(max(abs(score - own) for score, own in pairs))

    async def _other(self, url: str, common_salt: str) -> None:
        dice, longest = self.dice, len(self.prompt)
        shared = self.prompt[: dice.choice([0, 0, 0, dice.randrange(longest)])]
        own = dice.choices(TOKEN_IDS, k=int((longest - len(shared)) ** dice.random()))
        fields = dice.choice(OTHERS) | {"cache_salt": common_salt, "priority": dice.randint(-1, 1)}
        await self._complete(url, shared + own, dice.randint(1, OUTPUT_TOKENS), **fields)

    async def _complete(self, url: str, prompt: list[int], tokens: int, **fields: Any) -> Any:
        fields |= {"logprobs": 2, "ignore_eos": True, "return_token_ids": True}
        return await self._post(
            url, "/v1/completions", {"prompt": prompt, "max_tokens": tokens} | fields
        )

    async def _post(self, url: str, path: str, body: dict[str, Any]) -> Any:
        async with self.http.post(url + path, json=body) as reply:
            await raise_if_refused(reply)
            return await reply.json()


async def measure(
    urls: list[str], runs: int, prompt_tokens: int, seed: int, lanes: int = 1
) -> dict[str, Any]:
    servers = [Server.at(url, None) for url in urls]
    async with servers[0].session() as http:
        check, shares = Check(http, prompt_tokens, seed), range(runs, runs + len(urls))
        await asyncio.gather(
            *(
                check.exercise(s.url, n // len(urls), lanes)
                for s, n in zip(servers, shares, strict=True)
            )
        )
        preemptions = 0.0
        for server in servers:
            async with http.get(f"{server.url}/metrics") as reply:
                lines = (await reply.text()).splitlines()
            counts = (n for n in lines if n.startswith("vllm:num_preemptions_total"))
            preemptions += sum(float(line.split()[-1]) for line in counts)
    return {
        "runs": check.results.total(),
        "results": len(check.results),
        "token_sequences": len({tokens for tokens, _ in check.results}),
        "rescorings": len(check.rescored),
        "rescorings_that_differ": sum(map(bool, check.rescored)),
        "largest_difference": max(check.rescored),
        "runs_by_cached_tokens": dict(check.cached),
        "preemptions": int(preemptions),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--prompt-tokens", type=int, default=730)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=int, default=4)
    allow_many_sockets()
    report = asyncio.run(measure(**vars(parser.parse_args())))
    print(json.dumps(report))
    return int(report["results"] > 1 or report["rescorings_that_differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
