"""A rollout loop against a running server: sample a group, update the weights, sample again.

    sluice serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python examples/rollout.py HuggingFaceTB/SmolLM2-135M

Each argument stands for the checkpoint that a trainer would write after a step: a folder on the
server's machine, or a hub name. It needs only Python's own library.
"""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("SLUICE_ADMIN_KEY"):  # which works for inference too
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
    except urllib.error.URLError as error:
        sys.exit(f"Cannot reach {url}. Is `sluice serve` up? ({error.reason})")


def sample_group(url: str, prompt: str, seed: int) -> None:
    """A trainer would keep each choice's token_ids, logprobs and weight_versions."""
    body = {"prompt": prompt, "n": 4, "seed": seed, "temperature": 1.0, "max_tokens": 16}
    reply = post(f"{url}/v1/completions", body | {"logprobs": 0, "return_token_ids": True})
    print(f"weights {reply['weight_version'][:12]}")
    for choice in reply["choices"]:
        logprob = sum(choice["logprobs"]["token_logprobs"])
        print(f"  {len(choice['token_ids']):3} tokens, logprob {logprob:7.2f}: {choice['text']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompt", default="The capital of France is")
    options = parser.parse_args()

    sample_group(options.url, options.prompt, seed=0)
    for step, checkpoint in enumerate(options.checkpoints, 1):
        # The old weights serve while the new are checked. Once this returns, the folder may go.
        post(f"{options.url}/admin/weights", {"model": checkpoint, "version": f"step-{step}"})
        sample_group(options.url, options.prompt, seed=step)


if __name__ == "__main__":
    main()
