"""Write folders.json: what transformers makes of each saved checkpoint and tokenizer.

Run it in an environment of its own with torch and transformers. `-P` keeps transformers from taking
our `kernels` folder for Hugging Face's package:

    python -P tests/data/make_folders.py
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

sys.path.append(str(Path(__file__).parents[2]))
from tests import saved_checkpoints, saved_tokenizers
from tests.tiny_models import PROMPTS


@torch.no_grad()
def logprobs(save, folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        save(folder), dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    ids = torch.tensor(PROMPTS[1])
    scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return [round(score, 5) for score in scores[:, 0].tolist()]


def load_tokenizer(files, folder):
    return PreTrainedTokenizerFast.from_pretrained(saved_tokenizers.write_tokenizer(folder, files))


def tokens(files, folder):
    tokenizer = load_tokenizer(files, folder)
    return {
        "ids": tokenizer.encode(saved_tokenizers.TEXT),
        "added": {token.content: n for n, token in tokenizer.added_tokens_decoder.items()},
        "special": [n for n, token in tokenizer.added_tokens_decoder.items() if token.special],
        "named": tokenizer.special_tokens_map,
    }


def templates(files, folder):
    found = load_tokenizer(files, folder).chat_template
    return {"default": found} if isinstance(found, str) else found


def in_a_folder(read):
    with tempfile.TemporaryDirectory() as folder:
        return read(Path(folder))


if __name__ == "__main__":
    parts = [
        (logprobs, saved_checkpoints.CASES),
        (tokens, saved_tokenizers.CASES),
        (templates, saved_tokenizers.TEMPLATE_CASES),
    ]
    lines = [
        f"{json.dumps(name)}: {json.dumps(in_a_folder(partial(read, case)))}"
        for read, cases in parts
        for name, case in cases.items()
    ]
    Path(__file__).with_name("folders.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
