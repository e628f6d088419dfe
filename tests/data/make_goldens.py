"""Write tiny_models.json: what transformers generates from each tiny checkpoint, greedy, in fp32.

Run it in an environment of its own with torch and transformers, and not from the project's root,
where transformers would take our `kernels` folder for Hugging Face's package:

    cd tests && python -m data.make_goldens
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from tiny_models import CONFIGS, OUTPUT_TOKENS, PROMPTS, write_tiny_model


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


goldens = {"method": f"transformers {transformers.__version__}, fp32, greedy, EOS ignored"}
for name in CONFIGS:
    with tempfile.TemporaryDirectory() as folder:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            write_tiny_model(name, Path(folder)), dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        goldens[name] = [generate(model, prompt) for prompt in PROMPTS]
Path(__file__).with_name("tiny_models.json").write_text(json.dumps(goldens) + "\n")
