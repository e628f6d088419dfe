"""32 streams under a JSON schema against the same load with no schema, on a running server.

    python benchmarks/structured.py [URL [TOKENS [STREAMS]]]

Random weights will do, with a byte-level `--tokenizer` such as SmolLM2's. The schema's array is too
long to finish, so both sides make the same number of tokens. The sides take turns, three times.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from typing import Any, NamedTuple

import aiohttp

WORDS = {"type": "string", "maxLength": 24}
PERSON = {
    "name": WORDS,
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "guest"]},
    "active": {"type": "boolean"},
    "tags": {"type": "array", "items": WORDS, "maxItems": 3},
}
ITEM = {
    "type": "object",
    "properties": PERSON,
    "required": [*PERSON],
    "additionalProperties": False,
}
SIDES: dict[str, dict[str, Any]] = {
    "unconstrained": {"ignore_eos": True},
    "schema": {"structured_outputs": {"json": {"type": "array", "items": ITEM, "minItems": 200}}},
}
ROUNDS = 3


class Stream(NamedTuple):
    seconds_a_token: float  # from the first token to the last
    text: str


async def stream(session: aiohttp.ClientSession, tokens: int, fields: dict[str, Any]) -> Stream:
    prompt = random.choices(range(100, 2000), k=128)
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0.7, "stream": True}
    times, text = [], ""
    async with session.post(
        "/v1/completions", json=body | fields | {"return_token_ids": True}
    ) as reply:
        if not reply.ok:
            raise RuntimeError(f"{reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line[6:])):
                    raise RuntimeError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    times += [time.perf_counter()] * len(choice.get("token_ids") or [])
                    text += choice["text"]
    if len(times) != tokens:
        raise RuntimeError(f"a stream had {len(times)} tokens, not {tokens}")
    return Stream((times[-1] - times[0]) / (tokens - 1), text)


def count_items(text: str) -> int:
    """The whole objects in a reply that was cut short. It shows that the masks were applied."""
    items, decoder = 0, json.JSONDecoder()
    if not text.lstrip().startswith("["):
        raise RuntimeError(f"a reply ignored its schema: {text[:80]!r}")
    try:
        while True:
            item, end = decoder.raw_decode(text := text.lstrip("[, \t\r\n"))
            if item.keys() != PERSON.keys():
                raise RuntimeError(f"a reply broke its schema: {item}")
            items, text = items + 1, text[end:]
    except json.JSONDecodeError:
        return items


async def main(url: str = "http://127.0.0.1:8000", tokens: int = 256, streams: int = 32) -> None:
    speeds: dict[str, list[float]] = {side: [] for side in SIDES}
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        for fields in SIDES.values():  # warms the connections and the grammar's cache
            await asyncio.gather(*(stream(session, 8, fields) for _ in range(streams)))
        for side in [*SIDES] * ROUNDS:
            began = time.perf_counter()
            done = await asyncio.gather(
                *(stream(session, tokens, SIDES[side]) for _ in range(streams))
            )
            seconds = time.perf_counter() - began
            speeds[side].append(1e3 * statistics.median(one.seconds_a_token for one in done))
            report = {
                "side": side,
                "seconds": round(seconds, 3),
                "tpot_ms": round(speeds[side][-1], 3),
            }
            if side == "schema":
                report["whole_items"] = sum(count_items(one.text) for one in done)
            print(json.dumps(report))
    free, constrained = map(statistics.median, speeds.values())
    print(json.dumps({"streams": streams, "tokens": tokens, "speed": round(free / constrained, 3)}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2], *map(int, sys.argv[2:])))
