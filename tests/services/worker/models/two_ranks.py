"""One of two ranks, which runs tiny models in turn on the CPU, and prints what each generates.

Both ranks plan the same steps for themselves. Arguments: the rank, its link's descriptors, folders.
"""

import json
import os
import sys

from sluice.kernels.runtime.select import select_runtime
from sluice.services.worker.service import Worker
from sluice.services.worker.startup import start
from sluice.services.worker.tensor_parallel.group import RankGroup, RankSockets
from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import generate, logprobs_of, settings_for, tokens_of
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS

rank, descriptors, *folders = sys.argv[1:]
runtime, group = (
    select_runtime(),
    RankGroup(int(rank), 2, [RankSockets.over(json.loads(descriptors))]),
)
results = {}
for folder in folders:
    worker = Worker(start(settings_for(folder, num_device_blocks=160), runtime, False, None, group))
    RankGroup.join = lambda *_: None  # a process joins once
    outputs = generate(worker, PROMPTS, ChoiceParams(OUTPUT_TOKENS))
    results[folder] = [(tokens_of(deltas), logprobs_of(deltas)) for deltas in outputs]
print(json.dumps(results), flush=True)
os._exit(0)
