"""Write families/NAME.json for each tiny model of family_models.py, or for those that are named.

A file has the config and the tensors that transformers saves, the parameters that a trainer would
push, and what transformers computes from the seeded weights, greedy and in fp32.

Run it in an environment of its own with torch, accelerate and transformers. `-P` keeps transformers
from taking our `kernels` folder for Hugging Face's package:

    python -P tests/data/make_families.py [NAME...]
"""

import json
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

sys.path.append(str(Path(__file__).parents[2]))
from tests.data.make_goldens import check_steady, generate
from tests.family_models import FAMILY_CONFIGS, GOLDENS, draw_tensors, write_family_model
from tests.tiny_models import PROMPTS

# Kimi K2's folder names code of its own, which is DeepSeek V3's.
ORACLE_TYPES = {"kimi_k2": "deepseek_v3"}


def packed_shapes(shapes):
    """Return the shapes of gpt-oss's tensors with its experts in MXFP4."""
    packed = {}
    for name, shape in shapes.items():
        if name.endswith("_proj"):
            scales = [shape[0], shape[2], shape[1] // 32]
            packed |= {f"{name}_blocks": [*scales, 16], f"{name}_scales": scales}
        else:
            packed[name] = shape
    return packed


@torch.no_grad()
def golden_of(name, folder, seed):
    keys = deepcopy(FAMILY_CONFIGS[name])
    kind = keys["model_type"] = ORACLE_TYPES.get(keys["model_type"], keys["model_type"])
    is_packed = keys.pop("quantization_config", None)
    auto = transformers.AutoModelForCausalLM
    if "text_config" in keys:
        auto = transformers.AutoModelForImageTextToText
    blank = auto.from_config(transformers.AutoConfig.for_model(**keys))
    blank.save_pretrained(folder / "blank")
    saved = {key: [*v.shape] for key, v in load_file(folder / "blank/model.safetensors").items()}
    saved = packed_shapes(saved) if is_packed else saved

    write_family_model(name, folder, tensors=draw_tensors(saved, seed), model_type=kind)
    options = (
        {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_packed else {}
    )
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    model = torch.nn.Module.float(model)  # MXFP4 is widened to bf16
    results, ids = [generate(model, prompt) for prompt in PROMPTS], torch.tensor(PROMPTS[-1])
    scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    try:
        check_steady(model, results)
    except AssertionError:
        assert seed < 20, "every draw hangs on rounding"
        return golden_of(name, folder, seed + 1)
    return {
        "method": f"transformers {transformers.__version__}, fp32, greedy, EOS ignored",
        "config": json.loads((folder / "blank/config.json").read_text()),
        "seed": seed,
        "saved": saved,
        "parameters": {key: [*values.shape] for key, values in blank.named_parameters()},
        "results": results,
        "prompt_logprobs": [round(score, 5) for score in scores[:, 0].tolist()],
    }


for name in sys.argv[1:] or FAMILY_CONFIGS:
    with tempfile.TemporaryDirectory() as folder:
        golden = json.dumps(golden_of(name, Path(folder), 0), separators=(",", ":"))
    (GOLDENS / f"{name}.json").write_text(golden + "\n")
