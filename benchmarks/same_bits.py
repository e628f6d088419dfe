"""Run `benchmarks.determinism` on five kinds of model, whose servers share one card.

    python -m benchmarks.same_bits [CASE...] [--first-port 8100] [--share 1]

The models are shallow, with dummy weights. They have default flags, but for their limits.
`--share` cuts the runs, for a CPU. It exits with 1 unless all have one result.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.determinism import measure
from benchmarks.shapes import EXPERTS, shape_of, write_shape
from sluice.services.cli.process_setup import allow_many_sockets
from tests.server import serving

FLAGS = "--load-format dummy --max-model-len 2048 --num-device-blocks 800 --swap-space 0.5"
FLAGS += " --kv-fetch always --no-self-check"
SMALL = "--max-num-seqs 64 --max-num-batched-tokens 640"  # for fewer kernels to compile
ON_ONE_CARD = "--tensor-parallel-size 2 --swap-space 0"  # a host tier would look for a second one
PROMPT_TOKENS = 730
DENSE = shape_of("qwen3-0.6b", 3)
LATENT = DENSE | EXPERTS | {
    "model_type": "deepseek_v32", "num_hidden_layers": 2, "first_k_dense_replace": 1,
    "num_key_value_heads": 16, "q_lora_rank": 512, "kv_lora_rank": 512, "head_dim": 64,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "n_routed_experts": 16, "n_shared_experts": 1, "n_group": 4, "topk_group": 3,
}  # fmt: skip
DOUBLED = {"num_attention_heads": 32, "num_key_value_heads": 16, "intermediate_size": 6144}


class Case(NamedTuple):
    config: dict[str, Any]
    runs: int
    flags: str = ""


CASES = {
    "dense": Case(DENSE, 1000),
    "experts": Case(shape_of("qwen3-30b-a3b", 2), 1000),
    "latent": Case(LATENT, 100, SMALL),
    "fp8": Case(DENSE, 100, f"{SMALL} --quantization fp8 --kv-cache-dtype fp8"),
    "ranks": Case(shape_of("qwen3-0.6b", 2) | DOUBLED, 100, f"{SMALL} {ON_ONE_CARD}"),
}


def check(name: str, port: int, share: float) -> bool:
    """Serve a case and print its report. Tell whether all its runs had the same bits."""
    (config, runs, flags), began, env = CASES[name], time.monotonic(), {}
    if name == "ranks":
        paths = [str(Path(__file__).with_name("shared_card")), os.environ.get("PYTHONPATH", "")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryDirectory() as folder:
        model = write_shape(config, Path(folder))
        with serving(model, *f"{FLAGS} {flags}".split(), env=env, port=port) as server:
            ready, runs = time.monotonic(), round(runs * share)
            report = asyncio.run(measure([server.url], runs, PROMPT_TOKENS, seed=0, lanes=4))
            times = {"start_s": round(ready - began), "runs_s": round(time.monotonic() - ready)}
            print(json.dumps({"case": name} | report | times), flush=True)
    return (report["results"], report["rescorings_that_differ"]) == (1, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--first-port", type=int, default=8100)
    parser.add_argument("--share", type=float, default=1)
    options = parser.parse_args()
    allow_many_sockets()
    with ProcessPoolExecutor(len(options.cases)) as processes:
        start = partial(processes.submit, check, share=options.share)
        checks = [start(name, port) for port, name in enumerate(options.cases, options.first_port)]
    for name, done in zip(options.cases, checks, strict=True):
        if done.exception():
            print(json.dumps({"case": name, "error": repr(done.exception())[-3000:]}))
    return int(any(done.exception() or not done.result() for done in checks))


if __name__ == "__main__":
    sys.exit(main())
