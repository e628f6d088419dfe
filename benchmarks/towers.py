"""The vision towers at their published sizes, on random weights, beside transformers' own.

    python -P benchmarks/towers.py [NAME...] [--layers N] [--repeats N]

For each tile it prints both sides' error in bf16 from transformers' fp32, their times, and our peak
memory beside the bound that a worker reserves. On a CPU both are in fp32. It needs torch,
transformers and Pillow.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from sluice.kernels.runtime.torch_adapter import TorchRuntime
from sluice.kernels.vision.select import tower_ops
from sluice.services.worker.vision.select import TOWERS
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.vision.registry import READERS

ON_CARD = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bfloat16") if ON_CARD else ("cpu", "float32")
TEXT = {"hidden_size": 4096, "num_hidden_layers": 36}
SMOL = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# By `model_type`: the keys of config.json, those of its processor, and the tiles' sizes.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any], list[tuple[int, int]]]] = {
    "qwen3_vl": (
        {"vision_config": {"out_hidden_size": 4096}},
        HALVES | {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}},
        [(480, 640), (1024, 1024), (1536, 2048)],
    ),
    "idefics3": (
        {"vision_config": SMOL, "scale_factor": 4},
        {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 512}},
        [(512, 512)],
    ),
    "gemma4": ({"vision_config": {"use_clipped_linears": True}}, {}, [(672, 960)]),
}


def their_model(name: str, keys: dict[str, Any]) -> Any:
    """Build transformers' model with no text model to speak of."""
    from transformers import AutoConfig, AutoModel

    text = {"hidden_size": 4096, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 8}
    text |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    text |= {"model_type": "llama"} if name == "idefics3" else {}
    text |= {"hidden_size_per_layer_input": 0} if name == "gemma4" else {}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = AutoConfig.for_model(name, text_config=text, **copy.deepcopy(keys))
        return AutoModel.from_config(config, dtype=getattr(torch, DTYPE)).eval()


def their_inputs(name: str, processor: dict[str, Any], pixels: np.ndarray) -> dict[str, Any]:
    import transformers

    prefix = {"qwen3_vl": "Qwen2VL", "idefics3": "Idefics3", "gemma4": "Gemma4"}[name]
    own = getattr(transformers, f"{prefix}ImageProcessorPil")(**copy.deepcopy(processor))
    inputs = own([pixels], return_tensors="pt")
    unused = "num_soft_tokens_per_image", "pixel_attention_mask"
    return {key: value.to(DEVICE) for key, value in inputs.items() if key not in unused}


def features(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    return model.get_image_features(**inputs, return_dict=True).pooler_output[0]


def encoded(tower: Any, ops: Any, pixels: np.ndarray) -> list[torch.Tensor]:
    return tower.encode(ops, pixels).results()


def milliseconds(work: Callable[[], Any], repeats: int) -> float:
    wait = torch.cuda.synchronize if ON_CARD else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return 1e3 * (time.perf_counter() - began) / repeats


def measure(runtime: TorchRuntime, name: str, layers: int | None, repeats: int) -> Iterator[str]:
    keys, processor, sizes = copy.deepcopy(MODELS[name])
    if layers:
        keys["vision_config"]["depth" if name == "qwen3_vl" else "num_hidden_layers"] = layers
    theirs, params = their_model(name, keys), Parameters(runtime, DTYPE)
    vision, ops = READERS[name](keys, TEXT, processor), tower_ops(runtime, DTYPE)
    ours, stored = TOWERS[type(vision)](vision, params, TEXT["hidden_size"]), theirs.state_dict()
    for key, param in params.named.items():
        values = stored[key.removeprefix("model.")].flatten()
        param.tensor.view(-1)[param.offset : param.offset + len(values)] = values
    exact = copy.deepcopy(theirs).float()
    for size in sizes if ON_CARD else sizes[:1]:
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        inputs = their_inputs(name, processor, pixels)
        sides = partial(encoded, ours, ops, pixels), partial(features, theirs, inputs)
        right, found, peer = features(exact, inputs), sides[0]()[0], sides[1]()
        errors = [((own - right).norm() / right.norm()).item() for own in (found, peer)]
        times = [milliseconds(side, repeats) for side in sides]
        line = f"{name}, {size}, {len(found)} tokens: error {errors[0]:.1e} against {errors[1]:.1e}"
        line += f"; {times[0]:.1f} ms against {times[1]:.1f}"
        line += f"; the same bits again: {torch.equal(found, sides[0]()[0])}"
        if ON_CARD:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            sides[0]()
            peak = (torch.cuda.max_memory_allocated() - before) / 2**20
            line += f"; {peak:.0f} MiB of {ours.working_bytes(len(found), 2) / 2**20:.0f}"
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    args, runtime = parser.parse_args(), TorchRuntime(ON_CARD)
    torch.backends.cudnn.allow_tf32 = False
    for name in args.names:
        for line in measure(runtime, name, args.layers, args.repeats):
            print(line, flush=True)


if __name__ == "__main__":
    main()
