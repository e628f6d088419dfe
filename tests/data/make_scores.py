"""Write scores.json: the logprobs that transformers gives SmolLM2 in fp32, under each definition.

Run it like make_goldens.py:

    cd tests && python -m data.make_scores
"""

import json
from pathlib import Path

import torch
import transformers

OLD, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
TEMPERATURE, TOP_P = 0.6, 0.8
DRAWS = 3
ROLLOUT, RESUMED = 64, 3

torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained(OLD)
old, new = (
    transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for name in (OLD, NEW)
)


def rounded(tensor):
    return [round(value, 4) for value in tensor.tolist()]


def next_logits(model, ids):
    return model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]


def possible_draws(prompt, drawn=()):
    """Each output that top-p allows, with its last token's raw, scaled and processed logprob."""
    logits = next_logits(old, [*prompt, *drawn])
    kept = transformers.TopPLogitsWarper(TOP_P)(None, logits[None] / TEMPERATURE)[0]
    modes = torch.stack([logits, logits / TEMPERATURE, kept]).log_softmax(-1)
    draws = {}
    for token in kept.isfinite().nonzero()[:, 0].tolist():
        draws[" ".join(map(str, [*drawn, token]))] = rounded(modes[:, token])
        if len(drawn) + 1 < DRAWS:
            draws |= possible_draws(prompt, (*drawn, token))
    return draws


def greedy(model, prompt, count):
    """Each token, with its raw logprob and its logprob after temperature."""
    ids, steps = list(prompt), []
    for _ in range(count):
        logits = next_logits(model, ids)
        ids.append(logits.argmax().item())
        modes = torch.stack([logits, logits / TEMPERATURE]).log_softmax(-1)
        steps.append([ids[-1], *rounded(modes[:, ids[-1]])])
    return steps


def prompt_scores(ids):
    logprobs = old(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return rounded(logprobs[range(len(ids) - 1), ids[1:]])


prompt = tokenizer.encode("Once upon a time, there was a")
rollout = greedy(old, prompt, ROLLOUT)
tokens = [step[0] for step in rollout]
penalized = old.generate(
    torch.tensor([prompt]), do_sample=False, repetition_penalty=1.5, max_new_tokens=24
)
scores = {
    "method": f"transformers {transformers.__version__}, fp32",
    "prompt": prompt,
    "scores_of_1000_to_1199": prompt_scores(list(range(1000, 1200))),
    "draws": possible_draws(prompt),
    "with_repetition_penalty_1.5": penalized[0, len(prompt) :].tolist(),
    "rollout": rollout,
    # How the new weights go on, for each number of tokens that the old ones may have made.
    "resumed": [greedy(new, prompt + tokens[:made], RESUMED) for made in range(ROLLOUT)],
}
Path(__file__).with_name("scores.json").write_text(json.dumps(scores) + "\n")
