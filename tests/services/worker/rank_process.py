"""One rank on the Triton ops, in their interpreter. Rank 0 prints what it generates.

Arguments: the runtime, the rank, its link's descriptors, the model's folder.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

from sluice.services.worker.push_link import PushLink
from sluice.services.worker.pushes.receivers import Receivers
from sluice.services.worker.rank_roles import Follower, Leader
from sluice.services.worker.startup import start
from sluice.services.worker.tensor_parallel.group import RankGroup, RankSockets
from sluice.shared.protocol.messages import ChoiceParams
from tests.interpreter import prepare_triton
from tests.services.worker.driver import generate, logprobs_of, settings_for, tokens_of
from tests.tiny_models import PROMPTS

name, rank, descriptors, folder = sys.argv[1:]
adapter = import_module(f"sluice.kernels.runtime.{name}_adapter")
runtime = getattr(adapter, f"{name.title()}Runtime")(cuda=False)
prepare_triton(runtime)
group = RankGroup(int(rank), 2, [RankSockets.over(json.loads(descriptors))])
lifecycle = start(settings_for(folder), runtime, True, None, group)
if group.rank:
    Follower(lifecycle, group, PushLink(Receivers(runtime, group.rank), group, None)).run()
outputs = generate(Leader(lifecycle, Path(folder) / "copies", group), PROMPTS[:1], ChoiceParams(3))
print(json.dumps([(tokens_of(deltas), logprobs_of(deltas)) for deltas in outputs]), flush=True)
os._exit(0)
