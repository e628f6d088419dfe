"""Write tiny_models.json: what transformers generates from each tiny checkpoint, greedy, in fp32.

Run it in an environment of its own with torch and transformers, and not from the project's root,
where transformers would take our `kernels` folder for Hugging Face's package:

    cd tests && python -m data.make_goldens
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[2]))
from tests.tiny_models import CONFIGS, OUTPUT_TOKENS, PROMPTS, SPARSE, UPDATED, write_tiny_model


@torch.no_grad()
def generate(model, prompt):
    ids, logprobs, margins = list(prompt), [], []
    for _ in range(OUTPUT_TOKENS):
        best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(2)
        ids.append(best.indices[0].item())
        logprobs.append(round(best.values[0].item(), 5))
        margins.append((best.values[0] - best.values[1]).item())
    return {
        "output_ids": ids[len(prompt) :],
        "output_logprobs": logprobs,
        "min_margin": round(min(margins), 4),
    }


def slide_window(model, size):
    """Put a sliding window in place of each layer's indexer, as transformers has none here."""

    def indices(hidden_states, **_):
        positions = torch.arange(hidden_states.shape[1])[:, None] - torch.arange(size)
        return positions.clamp(min=-1)[None].int()

    for layer in model.model.layers:
        layer.self_attn.indexer.forward = indices


def goldens_of(name, seed=0):
    with tempfile.TemporaryDirectory() as folder:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            write_tiny_model(name, Path(folder), seed),
            dtype=torch.float32,
            output_loading_info=True,
        )
        assert not any(report.values()), report
        if size := CONFIGS[name].get("sliding_window"):
            slide_window(model, size)
        results = [generate(model, prompt) for prompt in PROMPTS]
        if name in SPARSE:
            check_steady(model, results)
        return results


def check_steady(model, results):
    """Assert that tiny changes to the weights leave the results alone.

    A choice of experts or tokens that hangs on rounding would make a test that fails by luck.
    """
    assert min(result["min_margin"] for result in results) > 1e-3, results
    torch.manual_seed(0)
    weights = {name: values.clone() for name, values in model.state_dict().items()}
    for _ in range(3):
        model.load_state_dict({k: v * (1 + 1e-6 * torch.randn_like(v)) for k, v in weights.items()})
        for prompt, result in zip(PROMPTS, results, strict=True):
            again = generate(model, prompt)
            assert again["output_ids"] == result["output_ids"]
            pairs = zip(again["output_logprobs"], result["output_logprobs"], strict=True)
            assert max(abs(a - b) for a, b in pairs) < 2e-4


if __name__ == "__main__":
    goldens = {"method": f"transformers {transformers.__version__}, fp32, greedy, EOS ignored"}
    goldens |= {name: goldens_of(name) for name in CONFIGS}
    goldens["updated"] = goldens_of(UPDATED, seed=1)
    Path(__file__).with_name("tiny_models.json").write_text(json.dumps(goldens) + "\n")
