"""Times the staging of a weight update, which is all of its call but the upload to the card.

    python -m benchmarks.weight_update FOLDER [--layers N]

It writes a checkpoint with Qwen3-8B's shapes into FOLDER, and the private copies go there too. The
first round also pins the host copy.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.load import dummy_reader
from sluice.services.worker.weights.parameters import MetaParameters
from sluice.services.worker.weights.push_session import PushSession
from sluice.services.worker.weights.pushed import TensorSink
from sluice.shared.model.config import read_model_config
from sluice.shared.protocol.control import PUSH
from sluice.shared.protocol.messages import StageWeights
from sluice.shared.protocol.push_calls import PushCall

CONFIG = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
ROUNDS = 4


def main(root: Path, layers: int, vocabulary: int) -> None:
    sizes = {"num_hidden_layers": layers, "vocab_size": vocabulary}
    (root / "config.json").write_text(json.dumps(CONFIG | sizes))
    config, params = read_model_config(root), MetaParameters(select_runtime(), "bfloat16")
    DecoderModel(config, params, CacheLayout(16, "bfloat16"), 1)
    reader = dummy_reader(params)
    tensors = {name: np.asarray(reader(name), "bfloat16") for name in params.named}
    save_file(tensors, root / "model.safetensors")
    keeper = WeightKeeper(root / "copies", config, params)
    session = PushSession(keeper, params, range(0))

    def stage(source: str) -> None:
        staging = keeper.stage(StageWeights(str(time.time()), source))
        assert staging and not (error := staging.result().prepared.error), error

    def send(sink: TensorSink) -> None:
        for name, values in tensors.items():
            sink.put(name, values)

    def push() -> None:
        stage(f"{PUSH}{session.handle(PushCall('push', 'bucket', 600), send).push}")

    def report(source: str, update: Callable[[], None]) -> None:
        for count in range(ROUNDS):
            began, cpu = time.monotonic(), time.process_time()
            update()
            wall, cpu = time.monotonic() - began, time.process_time() - cpu
            print(f"{source} {count}: {wall:.2f} s, {cpu / params.nbytes * 1e9:.2f} CPU s a GB")
            keeper.wait_for_disk()
            keeper.stage(StageWeights("", None))  # which deletes the copy
            time.sleep(1)

    print(f"{params.nbytes / 1e9:.2f} GB")
    report("folder", lambda: stage(str(root)))
    report("push", push)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--vocabulary", type=int, default=151936)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        main(Path(scratch), given.layers, given.vocabulary)
