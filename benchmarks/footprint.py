"""On the CPU: the time to a healthy mesh, and its memory once requests have filled the pool.

    python -m benchmarks.footprint MODEL [--pool-mib 256]

The first start has no compiled kernels. The memory is the sum of the processes' PSS, which divides
a shared page among all who map it. Other programs may be among those, so the figure "alone" counts
each shared file's pages whole, once.
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter

import psutil

from benchmarks.llama_cpp import Workload, rate, running
from sluice.shared.model.config import read_model_config
from sluice.shared.model.folder import find_folder
from tests.server import SLUICE

BLOCK, PROMPT = 16, 512


def memory(pid: int) -> tuple[int, int]:
    """Summed PSS as it is, and as it would be with nothing else running."""
    parent, pss, private, shared = psutil.Process(pid), 0, 0, Counter[str]()
    for process in (parent, *parent.children(recursive=True)):
        for part in process.memory_maps():
            pss += part.pss
            private += part.private_clean + part.private_dirty
            shared[part.path] = max(shared[part.path], part.shared_clean + part.shared_dirty)
    return pss, private + shared.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pool-mib", type=int, default=256)
    args = parser.parse_args()
    config = read_model_config(folder := find_folder(args.model, weights=True))
    token_bytes = sum(
        8 * own.mixer.num_key_value_heads * own.mixer.head_dim for own in config.layers
    )
    blocks = (args.pool_mib << 20) // (BLOCK * token_bytes)
    command = *SLUICE, "serve", folder, "--num-device-blocks", blocks, "--swap-space", 0
    with tempfile.TemporaryDirectory() as kernels:
        for start in ("first", "second"):
            began = time.monotonic()
            with running(command, XDG_CACHE_HOME=kernels) as server:
                print(f"The {start} start is healthy in {time.monotonic() - began:.1f} s")
                if start == "second":
                    asyncio.run(
                        rate(server, Workload(blocks * BLOCK // PROMPT + 1, PROMPT, 16), "")
                    )
                    pss, alone = (nbytes / 2**30 for nbytes in memory(server.process.pid))
                    print(f"It holds {pss:.2f} GiB, or {alone:.2f} GiB alone")


if __name__ == "__main__":
    main()
