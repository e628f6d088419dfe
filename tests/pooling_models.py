"""Tiny embedding models and classifiers, in the forms in which they are published.

tests/data/make_pooling.py stores what sentence-transformers and transformers make of TEXTS.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.family_models import FAMILY_CONFIGS, draw_tensors, write_family_model
from tests.tiny_models import PROMPTS, write_tiny_model

GOLDENS = Path(__file__).parent / "data" / "pooling.json"
EOS, PAD = 1, 2
# The longest passes a window, and is added up in two parts. One ends in padding.
TEXTS = [" ".join(f"w{token}" for token in ids) for ids in ([7], *PROMPTS, [9, PAD, 8, PAD, PAD])]
TEMPLATE = (
    "w3{% for m in messages %} {{ 'w4' if m.role == 'system' else 'w5' }} {{ m.content }} w6"
    "{% endfor %}{{ ' w10' if add_generation_prompt else '' }}"
)
CHAT = [{"role": "user", "content": "w20 w21"}, {"role": "assistant", "content": "w22 w23"}]
MODES = ["lasttoken", "weightedmean", "cls", "mean_sqrt_len_tokens", "max", "mean"]
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
PROMPTS_BY_NAME = {"prompts": {"query": "w11 w12 ", "document": ""}}


def modules(package, *kinds):
    paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(kinds, 1))]
    listed = enumerate(zip(["Transformer", *kinds], paths, strict=True))
    return [
        {"idx": n, "name": str(n), "path": path, "type": f"{package}.{kind}"}
        for n, (kind, path) in listed
    ]


def saved_by_sentence_transformers(pooling, normalized=True, reader=None, **model):
    kinds = ["Pooling", "Normalize"] if normalized else ["Pooling"]
    return {
        "modules.json": modules("sentence_transformers.models", *kinds),
        "1_Pooling/config.json": {"word_embedding_dimension": 64} | pooling,
        "sentence_bert_config.json": reader or {"do_lower_case": False},
        "config_sentence_transformers.json": model,
    }


# By name: the model that it is made of, its changes to config.json, and its other files.
EMBEDDERS = {
    "qwen3-embedding": (
        "qwen3",
        {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True},
        saved_by_sentence_transformers(
            {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, **PROMPTS_BY_NAME
        ),
    ),
    "every-mode": (
        "mistral",
        {"architectures": ["MistralModel"]},
        saved_by_sentence_transformers(
            {"pooling_mode": MODES}, False, default_prompt_name="query", **PROMPTS_BY_NAME
        ),
    ),
    "hybrid-mean-of-a-chat": (
        "qwen3_5_text",
        {},
        saved_by_sentence_transformers(
            {"pooling_mode": "mean"},
            reader={
                "transformer_task": "feature-extraction",
                "modality_config": {"text": FORWARD, "message": FORWARD | {"format": "flat"}},
                "module_output_name": "token_embeddings",
            },
            default_prompt_name="query",
            truncate_dim=24,
            **PROMPTS_BY_NAME,
        ),
    ),
}
CLASSIFIERS = {
    "reward": (
        "qwen3",
        {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "LABEL_0"}},
    ),
    "three-classes": (
        "gpt_oss",
        {"architectures": ["GptOssForSequenceClassification"]}
        | {"id2label": {"0": "bad", "1": "fair", "2": "good"}},
    ),
    "hybrid-multi-label": (
        "qwen3_5_text",
        {"architectures": ["Qwen3_5TextForSequenceClassification"]}
        | {"problem_type": "multi_label_classification"},
    ),
    "latent-regression": (
        "deepseek_v3",
        {"architectures": ["DeepseekV3ForSequenceClassification"], "num_labels": 1}
        | {"problem_type": "regression"},
    ),
}
POOLING_MODELS = EMBEDDERS | {name: (*parts, {}) for name, parts in CLASSIFIERS.items()}


@cache
def pooling_golden(name):
    return json.loads(GOLDENS.read_text())[name]


def write_json(folder, files):
    """Write JSON files. An object's keys join those that its file has."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if path.exists() and isinstance(content, dict):
            content = json.loads(path.read_text()) | content
        path.write_text(json.dumps(content))
    return folder


def write_pooling_model(name, folder):
    base, changes, files = POOLING_MODELS[name]
    (write_family_model if base in FAMILY_CONFIGS else write_tiny_model)(base, folder)
    special = {"eos_token": f"▁w{EOS}", "pad_token": f"▁w{PAD}", "chat_template": TEMPLATE}
    special["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(folder, {"config.json": changes, "tokenizer_config.json": special} | files)
    tensors = load_file(folder / "model.safetensors")
    tensors.pop("lm_head.weight", None)
    if name in CLASSIFIERS:
        labels = changes.get("num_labels") or len(changes.get("id2label", "ab"))
        shape = labels, tensors["model.norm.weight"].size
        tensors |= draw_tensors({"score.weight": shape}, 0)
    else:
        tensors = {key.removeprefix("model."): values for key, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if name == "qwen3-embedding":
        write_json(folder, {"tokenizer.json": {"post_processor": appends_eos()}})
    return folder


def appends_eos():
    text, eos = {"Sequence": {"id": "A", "type_id": 0}}, f"▁w{EOS}"
    return {
        "type": "TemplateProcessing",
        "single": [text, {"SpecialToken": {"id": eos, "type_id": 0}}],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {eos: {"id": eos, "ids": [EOS], "tokens": [eos]}},
    }


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
