"""Chats about pictures, on running servers: Sluice's, vLLM's, or any other with OpenAI's API.

    python benchmarks/images.py URL... [--scale X]
    python -P benchmarks/images.py --write FOLDER

Each server gets the same JPEGs, which none has seen. `ratio` is its seconds over the first's.
`photograph` gives the longest gap in a stream of text while one of 12 megapixels is answered.
`--write` makes a checkpoint of random weights in Qwen3-VL-2B's shape. It needs transformers.
"""

import argparse
import asyncio
import base64
import io
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from PIL import Image


class ImageLoad(NamedTuple):
    chats: int
    at_once: int
    size: tuple[int, int]  # a picture's width and height
    tokens: int  # of each reply
    turns: int = 1  # each adds a picture
    choices: int = 1


WARM_UP = ImageLoad(8, 8, (800, 608), 8)
PHOTOGRAPH = ImageLoad(1, 1, (4000, 3000), 1)
LOADS = {
    "single": ImageLoad(16, 1, (1024, 1024), 1),
    "captions": ImageLoad(128, 32, (640, 480), 128),
    "documents": ImageLoad(32, 16, (1536, 2048), 64),
    "screens": ImageLoad(16, 16, (1280, 800), 32, turns=4),
    "rollout": ImageLoad(16, 16, (1024, 768), 128, choices=8),
}
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_MARKER, VOCAB = 151652, 151936
TEXT = {"vocab_size": VOCAB, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
TEXT |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
TEXT |= {"max_position_embeddings": 32768, "bos_token_id": 0, "eos_token_id": 1}
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
TOWER |= {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]}
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
)


def write_weights(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = TEXT | {"rope_parameters": rope | {"rope_theta": 5e6}, "tie_word_embeddings": True}
    config = AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config=TOWER, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def write_folder(folder: Path) -> None:
    write_weights(folder)
    processor = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2}
    processor |= {"temporal_patch_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor |= {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for name, keys in {
        "preprocessor_config": processor | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
        "tokenizer_config": tokens,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(keys))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    words = ["<s>", "</s>", "<unk>", *(f"▁w{n}" for n in range(3, VOCAB))]
    words[FIRST_MARKER : FIRST_MARKER + len(MARKERS)] = MARKERS
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    vocab = {word: n for n, word in enumerate(words)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [flags | {"id": vocab[w], "content": w, "special": True} for w in words[:3] + MARKERS]
    spec = {"version": "1.0", "added_tokens": added, "pre_tokenizer": spaces, "decoder": spaces}
    spec["model"] = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def question(size: tuple[int, int]) -> dict[str, Any]:
    """Make a user's turn with a new picture, about as hard to compress as a photograph."""
    coarse = np.random.default_rng().integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    text = {"type": "text", "text": " ".join(f"w{n}" for n in range(100, 130))}
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}


async def run(url: str, load: ImageLoad, chats: list[list[Any]]) -> dict[str, float]:
    waiting, latencies, counts = list(chats), [], []
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=600)) as session:
        async with session.get("/v1/models") as reply:
            body = {"model": (await reply.json())["data"][0]["id"], "n": load.choices}
        body |= {"max_tokens": load.tokens, "ignore_eos": True, "temperature": 1}

        async def ask(messages: list[Any]) -> None:
            began = time.perf_counter()
            data = json.dumps(body | {"messages": messages}).encode()
            options = {"data": io.BytesIO(data), "headers": {"Content-Type": "application/json"}}
            async with session.post("/v1/chat/completions", **options) as reply:
                if not reply.ok:
                    raise RuntimeError(f"{reply.status}: {await reply.text()}")
                usage = (await reply.json())["usage"]
            assert usage["completion_tokens"] == load.tokens * load.choices, usage
            latencies.append(time.perf_counter() - began)
            counts.append(usage["prompt_tokens"])

        async def client() -> None:
            while waiting:
                messages: list[Any] = []
                for turn in waiting.pop():
                    await ask([*messages, turn])
                    messages += [turn, {"role": "assistant", "content": "w7 " * load.tokens}]

        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(load.at_once)))
    seconds, median = time.perf_counter() - began, statistics.median(latencies)
    return {"seconds": seconds, "median_ms": 1e3 * median, "prompt_tokens": sum(counts)}


async def run_beside_a_stream(
    url: str, load: ImageLoad, chats: list[list[Any]]
) -> dict[str, float]:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        async with session.get("/v1/models") as reply:
            body = {"model": (await reply.json())["data"][0]["id"], "prompt": "w5"}
        body |= {"max_tokens": 20000, "ignore_eos": True, "stream": True}
        async with session.post("/v1/completions", json=body) as stream:
            await stream.content.readany()
            answer, times = asyncio.create_task(run(url, load, chats)), [time.perf_counter()]
            while not answer.done() and await stream.content.readany():
                times.append(time.perf_counter())
            return await answer | {"longest_gap_ms": 1e3 * np.diff(times).max()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="*")
    parser.add_argument("--scale", type=float, default=1, help="of the number of chats")
    parser.add_argument("--write", type=Path)
    args = parser.parse_args()
    if args.write:
        return write_folder(args.write)
    for name, load in {"warm-up": WARM_UP, **LOADS, "photograph": PHOTOGRAPH}.items():
        runner = run_beside_a_stream if load is PHOTOGRAPH else run
        count, first = max(round(load.chats * args.scale), 1), None
        with ThreadPoolExecutor() as threads:
            turns = list(threads.map(question, [load.size] * (count * load.turns)))
        for url in args.urls:
            found = asyncio.run(runner(url, load, [turns[n::count] for n in range(count)]))
            first = first or found["seconds"]
            found["ratio"] = found["seconds"] / first
            figures = {key: round(value, 2) for key, value in found.items()}
            print(json.dumps({"load": name, "url": url} | figures), flush=True)


if __name__ == "__main__":
    main()
