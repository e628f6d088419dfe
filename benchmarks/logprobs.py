"""Servers' logprobs against those of transformers, on the same tokens.

    python benchmarks/logprobs.py collect URL FILE           for each server
    python benchmarks/logprobs.py compare MODEL_FOLDER FILE...  once the card is free

`compare` needs PyTorch and transformers. Its reference is fp32. It also gives the distance to
transformers in bf16, and that one's own distance from fp32, which is the rounding of the format.
"""

import json
import random
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

TOKENS = 64
# Beginnings for a trained model, which is far surer of its next word than after random tokens.
FORMS = ["Here is a short story about {}.", "Question: what is known about {}? Answer:", "On {}"]
TOPICS = "bees|the moon|sorting a list in Python|Rome|bread|prime numbers|a storm|chess|rivers|jazz"


def requests() -> dict[str, list[dict[str, Any]]]:
    """Make the bodies to send, in named groups.

    Each group is sent at once, to reach chunked prefill, mixed steps and shared prefixes.
    """
    ids = partial(random.Random(0).choices, range(10, 2000))
    prefix = ids(k=1024)
    prompts = [ids(k=length) for length in (1, 15, 16, 17, 128, 300, 700, 1500, 4000)]
    prompts += [prefix + ids(k=length) for length in range(1, 21)]
    texts = [form.format(topic) for form in FORMS for topic in TOPICS.split("|")]
    return {
        "greedy, alone": [{"prompt": ids(k=128), "temperature": 0}],
        "sampled, batched": [{"prompt": prompt, "seed": len(prompt)} for prompt in prompts],
        "sampled, text": [{"prompt": text, "seed": n} for n, text in enumerate(texts * 2)],
    }


def complete(url: str, body: dict[str, Any]) -> dict[str, Any]:
    fields = {"max_tokens": TOKENS, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    fields |= {"temperature": body.get("temperature", 1), "top_p": 1}
    data, headers = json.dumps(body | fields).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", data, headers)
    with urllib.request.urlopen(request, timeout=600) as reply:
        [choice] = json.load(reply)["choices"]
    ids = {"prompt": choice["prompt_token_ids"], "output": choice["token_ids"]}
    return ids | {"logprobs": choice["logprobs"]["token_logprobs"]}


def collect(url: str, file: str) -> None:
    with ThreadPoolExecutor(64) as threads:
        groups = requests().items()
        replies = {name: list(threads.map(partial(complete, url), each)) for name, each in groups}
    Path(file).write_text(json.dumps(replies))


def compare(folder: str, *files: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    bf16, fp32 = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        for dtype in (torch.bfloat16, torch.float32)
    )

    @torch.no_grad()
    def score(model: Any, reply: dict[str, Any]) -> torch.Tensor:
        ids = torch.tensor([reply["prompt"] + reply["output"][:-1]], device=device)
        logprobs = model(ids, logits_to_keep=TOKENS).logits[0].float().log_softmax(-1)
        return logprobs[range(TOKENS), reply["output"]].cpu()

    for file in files:
        for group, replies in json.loads(Path(file).read_text()).items():
            served = torch.tensor([reply["logprobs"] for reply in replies]).ravel()
            rounded, exact = (torch.cat([score(m, each) for each in replies]) for m in (bf16, fp32))
            line = {"file": Path(file).name, "requests": group, "tokens": len(served)}
            pairs = {"to fp32": served - exact, "to bf16": served - rounded, "own": rounded - exact}
            for name, difference in pairs.items():
                mean, largest = difference.abs().mean().item(), difference.abs().max().item()
                line[name] = {"mean": round(mean, 4), "max": round(largest, 4)}
            ratio = pairs["to fp32"].abs().mean() / pairs["own"].abs().mean()
            print(json.dumps(line | {"of its own": round(ratio.item(), 3)}), flush=True)


if __name__ == "__main__":
    {"collect": collect, "compare": compare}[sys.argv[1]](*sys.argv[2:])
