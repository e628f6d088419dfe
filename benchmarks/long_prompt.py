"""Serve long prompts with DeepSeek V3.2's layers: one dense and two of experts, of dummy weights.

    python -m benchmarks.long_prompt [FLAG...]

The weights take 48 GiB in bf16. The second request repeats the first, from the prefix cache.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, models

from tests.server import Server, launched

PUBLISHED = Path(__file__).parents[1] / "tests/data/published_configs.json"
CUT = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "quantization_config": None}
PROMPT, OUTPUT = 32768, 128


def write_model(folder: Path) -> None:
    config = json.loads(PUBLISHED.read_text())["DeepSeek-V3.2"] | CUT
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{n} ": n for n in range(config["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0 ")).save(str(folder / "tokenizer.json"))


def complete(server: Server, seed: int, length: int) -> dict[str, object]:
    prompt, began = random.Random(seed).choices(range(10, 10000), k=length), time.perf_counter()
    stream = server.client.completions.create(
        model="cut", prompt=prompt, max_tokens=OUTPUT, temperature=0, logprobs=0, stream=True,
        stream_options={"include_usage": True}, extra_body={"ignore_eos": True},
    )  # fmt: skip
    (first_at, first), *_, (last_at, last) = ((time.perf_counter(), chunk) for chunk in stream)
    return {
        "prompt": last.usage.prompt_tokens,
        "cached": last.usage.prompt_tokens_details.cached_tokens,
        "output": last.usage.completion_tokens,
        "ttft_ms": round(1e3 * (first_at - began)),
        "tpot_ms": round(1e3 * (last_at - first_at) / (OUTPUT - 1), 2),
        "first_logprob": first.choices[0].logprobs.token_logprobs[0],
    }


def main(*flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        options = "--load-format", "dummy", "--served-model-name", "cut", "--max-model-len", 40960
        with launched("serve", folder, *options, *flags) as server:
            server.wait_until_healthy()
            complete(server, 1, 64)
            for _ in range(2):
                print(json.dumps(complete(server, 0, PROMPT)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
