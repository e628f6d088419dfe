"""Tiny checkpoints of every architecture, written from a seed.

tests/data/make_goldens.py loads these same folders into transformers, strictly, and stores what it
generates. So the names and shapes here are checked by transformers, not by Sluice.
"""

import json

import numpy as np
from safetensors.numpy import save_file

VOCAB = 2500  # more than one of the sampler's chunks
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
SHORT = {"original_max_position_embeddings": 64}
CONFIGS = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-llama3-rope": {
        "model_type": "llama",
        "rope_theta": 500.0,
        "rope_scaling": LLAMA3_ROPE | SHORT,
    },
    "llama-linear-rope": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2": {"model_type": "qwen2", "num_attention_heads": 8, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "num_attention_heads": 6, "hidden_size": 72},
    "qwen3-yarn": {
        "model_type": "qwen3",
        "head_dim": 24,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0} | SHORT,
    },
    "ernie4_5": {"model_type": "ernie4_5", "head_dim": 16, "use_bias": True},
}
PROMPTS = [np.random.RandomState(size).randint(3, VOCAB, size).tolist() for size in (5, 16, 83)]
OUTPUT_TOKENS = 12


def tensor_shapes(config):
    kind, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    biased = config.get("attention_bias") or config.get("use_bias")
    shapes = {"model.embed_tokens.weight": (VOCAB, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", kind == "ernie4_5"):
        shapes["lm_head.weight"] = (VOCAB, hidden)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        for name, outputs, inputs in [
            ("self_attn.q_proj", queries, hidden),
            ("self_attn.k_proj", kv, hidden),
            ("self_attn.v_proj", kv, hidden),
            ("self_attn.o_proj", hidden, queries),
            ("mlp.gate_proj", inner, hidden),
            ("mlp.up_proj", inner, hidden),
            ("mlp.down_proj", hidden, inner),
        ]:
            shapes[f"{layer}.{name}.weight"] = (outputs, inputs)
            if biased or (kind == "qwen2" and name[-6] in "qkv"):
                shapes[f"{layer}.{name}.bias"] = (outputs,)
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if kind == "qwen3":
            norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
        shapes |= {f"{layer}.{name}.weight": (width,) for name, width in norms.items()}
    return shapes


def tiny_tensors(name):
    """Large enough that attention is peaked and every bias and norm matters."""
    rng = np.random.RandomState(0)  # the legacy generator's stream is frozen
    return {
        key: (rng.normal(1, 0.3, shape) if "norm" in key else rng.normal(0, 0.2, shape)).astype(
            "f4"
        )
        for key, shape in tensor_shapes(COMMON | CONFIGS[name]).items()
    }


def write_tiny_model(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(COMMON | CONFIGS[name]))
    save_file(tiny_tensors(name), folder / "model.safetensors", {"format": "pt"})
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    vocab = {f"▁w{n}": n for n in range(VOCAB)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "▁w2"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
