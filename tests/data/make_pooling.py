"""Write pooling.json: what the oracles make of the texts and models of pooling_models.py, in fp32.

Run it in an environment of its own with torch, transformers and sentence-transformers:

    USE_HUB_KERNELS=0 python -P tests/data/make_pooling.py
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers

sys.path.append(str(Path(__file__).parents[2]))
from tests.pooling_models import CHAT, CLASSIFIERS, EMBEDDERS, GOLDENS, TEXTS, write_pooling_model


def rounded(values):
    return np.asarray(values, float).round(5).tolist()


def embedded(name, folder):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    # It cuts a vector after the folder's Normalize, and Sluice before.
    options = {"normalize_embeddings": model.truncate_dim is not None, "batch_size": 1}
    golden = {"outputs": rounded(model.encode(TEXTS, **options))}
    if name == "qwen3-embedding":
        golden["query"] = rounded(model.encode(TEXTS[1], prompt_name="query"))
        golden["cut"] = rounded(model.encode(TEXTS[1], truncate_dim=8, normalize_embeddings=True))
        model.max_seq_length = 6
        golden["truncated"] = rounded(model.encode(TEXTS[3]))
    return golden


@torch.no_grad()
def classified(folder):
    auto = transformers.AutoModelForSequenceClassification
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    ranked, labels = pipeline(TEXTS, top_k=None), model.config.id2label.values()
    scores = [{one["label"]: one["score"] for one in listed} for listed in ranked]
    inputs = [tokenizer(text)["input_ids"] for text in TEXTS]
    inputs.append(tokenizer.apply_chat_template(CHAT)["input_ids"])
    *logits, chat = (model(torch.tensor([ids])).logits[0].tolist() for ids in inputs)
    return {
        "outputs": rounded([[one[label] for label in labels] for one in scores]),
        "labels": [listed[0]["label"] for listed in ranked],
        "logits": rounded(logits),
        "chat": rounded(chat),
    }


versions = (f"{one.__name__} {one.__version__}" for one in (sentence_transformers, transformers))
goldens = {"method": f"{' and '.join(versions)}, fp32"}
for name in (*EMBEDDERS, *CLASSIFIERS):
    with tempfile.TemporaryDirectory() as path:
        folder = write_pooling_model(name, Path(path))
        goldens[name] = embedded(name, folder) if name in EMBEDDERS else classified(folder)
GOLDENS.write_text(json.dumps(goldens, separators=(",", ":")) + "\n")
