"""Write smollm2_logits.npy: SmolLM2's logits for the word after an open-ended phrase, in fp16.

python -m tests.data.make_logits
"""

import numpy as np

from sluice.kernels.runtime.select import select_runtime
from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.model.folder import find_folder
from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import generate, start_worker
from tests.support import DATA, SMOLLM2

folder, runtime = find_folder(SMOLLM2, weights=True), select_runtime("paddle", "cpu")
worker = start_worker(runtime, folder, False)
prompt = Tokenizer(folder, 49152).encode("On the table there was a", add_special_tokens=False)
generate(worker, [prompt], ChoiceParams(1))
[logits] = runtime.download(worker.lifecycle.runner.graphs._logits)
np.save(DATA / "smollm2_logits.npy", logits.astype(np.float16))
