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

# Every size that tensor parallel cuts is even. No two widths of a head are equal.
EXPERTS = {"num_hidden_layers": 3, "moe_intermediate_size": 32}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
}
INDEXED = LATENT | {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 16}
DEEPSEEK_YARN = {"type": "yarn", "factor": 8, "mscale": 1.0, "mscale_all_dim": 0.7} | SHORT
SPARSE = {
    "qwen3_moe": EXPERTS
    | {
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "qwen3_moe-unnormed": EXPERTS
    | {
        "model_type": "qwen3_moe",
        "num_local_experts": 10,
        "num_experts_per_tok": 3,
        "decoder_sparse_step": 2,
        "attention_bias": True,
    },
    "ernie4_5_moe": EXPERTS
    | {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 3, "use_bias": True},
    "deepseek_v3": LATENT
    | {"model_type": "deepseek_v3", "routed_scaling_factor": 1.5, "rope_scaling": DEEPSEEK_YARN},
    "deepseek_v3-full-rank": LATENT
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": None,
        "rope_interleave": False,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
        "attention_bias": True,
    },
    "deepseek_v32": INDEXED | {"model_type": "deepseek_v32", "rope_scaling": DEEPSEEK_YARN},
    "deepseek_v32-window": INDEXED | {"model_type": "deepseek_v32", "sliding_window": 20},
    "glm_moe_dsa": INDEXED
    | {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "index_topk_pattern": "FSFS",
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
        "n_group": 1,
        "topk_group": 1,
        "attention_bias": True,
        "rms_norm_eps": 0.01,  # which the norms within attention do not take
    },
}
# The layers that have experts, where those are not all but the first.
EXPERT_LAYERS = {"qwen3_moe": [0, 2], "qwen3_moe-unnormed": [1], "glm_moe_dsa": [1, 3]}
CONFIGS |= SPARSE
PROMPTS = [np.random.RandomState(size).randint(3, VOCAB, size).tolist() for size in (5, 16, 83)]
OUTPUT_TOKENS = 12
UPDATED = "deepseek_v32"  # its goldens for the weights of seed 1 are under "updated"


def tensor_shapes(config):
    kind, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    biased = config.get("attention_bias") or config.get("use_bias")
    shapes = {"model.embed_tokens.weight": (VOCAB, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", kind.startswith("ernie4_5")):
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
            attends = name.startswith("self_attn")
            if (biased and (attends or kind in ("llama", "ernie4_5", "ernie4_5_moe"))) or (
                kind == "qwen2" and name[-6] in "qkv"
            ):
                shapes[f"{layer}.{name}.bias"] = (outputs,)
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if kind.startswith("qwen3"):
            norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
        shapes |= {f"{layer}.{name}.weight": (width,) for name, width in norms.items()}
    return shapes


def sparse_shapes(name, **changes):
    config = COMMON | SPARSE[name] | changes
    shapes, layers = tensor_shapes(config), range(config["num_hidden_layers"])
    if config.get("use_bias"):
        shapes["lm_head.bias"] = (VOCAB,)
    for number in layers:
        modules = {}
        if number in EXPERT_LAYERS.get(name, layers[1:]):
            modules["mlp"] = _expert_shapes(config)
        if "kv_lora_rank" in config:
            modules["self_attn"] = _latent_shapes(config, number)
        for module, own in modules.items():
            prefix = f"model.layers.{number}.{module}."
            shapes = {key: shape for key, shape in shapes.items() if not key.startswith(prefix)}
            shapes |= {prefix + key: shape for key, shape in own.items()}
    return shapes


def _linear_shapes(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _expert_shapes(config):
    def mlp(name, inner, bias=False):
        return (
            _linear_shapes(f"{name}.gate_proj", inner, hidden, bias)
            | _linear_shapes(f"{name}.up_proj", inner, hidden, bias)
            | _linear_shapes(f"{name}.down_proj", hidden, inner, bias)
        )

    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    [count] = (n for key, n in config.items() if key.endswith("_experts") and "shared" not in key)
    shapes = {"gate.weight": (count, hidden)}
    for expert in range(count):
        shapes |= mlp(f"experts.{expert}", inner)
    if config["model_type"] == "ernie4_5_moe":
        shapes["moe_statics.e_score_correction_bias"] = (1, count)
        shapes |= mlp("shared_experts", 2 * inner, config["use_bias"])
    elif "n_shared_experts" in config:
        shapes["gate.e_score_correction_bias"] = (count,)
        shapes |= mlp("shared_experts", config["n_shared_experts"] * inner)
    return shapes


def _latent_shapes(config, number):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    rank, query_rank = config["kv_lora_rank"], config["q_lora_rank"]
    bias = config.get("attention_bias")
    shapes = _linear_shapes("kv_a_proj_with_mqa", rank + rope, hidden, bias)
    shapes |= {
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": (heads * (plain + value), rank),
    }
    shapes |= _linear_shapes("o_proj", hidden, heads * value, bias)
    if query_rank is None:
        return shapes | {"q_proj.weight": (heads * (plain + rope), hidden)}
    shapes |= _linear_shapes("q_a_proj", query_rank, hidden, bias)
    shapes["q_a_layernorm.weight"] = (query_rank,)
    shapes["q_b_proj.weight"] = (heads * (plain + rope), query_rank)
    if "index_topk" in config and config.get("index_topk_pattern", "F" * 99)[number] == "F":
        index_heads, width = config["index_n_heads"], config["index_head_dim"]
        shapes |= {
            "indexer.wq_b.weight": (index_heads * width, query_rank),
            "indexer.wk.weight": (width, hidden),
            "indexer.k_norm.weight": (width,),
            "indexer.k_norm.bias": (width,),
            "indexer.weights_proj.weight": (index_heads, hidden),
        }
    return shapes


def tiny_tensors(name, seed=0):
    """Draw weights large enough that attention is peaked and every bias and norm matters."""
    rng = np.random.RandomState(seed)  # the legacy generator's stream is frozen
    shapes = sparse_shapes(name) if name in SPARSE else tensor_shapes(COMMON | CONFIGS[name])
    return {
        key: rng.normal(*((1, 0.3) if "norm" in key else (0, 0.2)), shape).astype("f4")
        for key, shape in shapes.items()
    }


def write_tiny_model(name, folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(COMMON | CONFIGS[name]))
    save_file(tiny_tensors(name, seed), folder / "model.safetensors", {"format": "pt"})
    return write_word_tokenizer(folder)


def write_word_tokenizer(folder):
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


def write_repetitive_model(folder, model="qwen3"):
    """Write a model that repeats itself.

    It has six words, and mostly goes by the last, so that drafts both hit and miss.
    """
    tensors = tiny_tensors(model)
    words = tensors["lm_head.weight"][3:6] * 8
    tensors["lm_head.weight"] *= 0.01
    tensors["lm_head.weight"][3:9] = np.concatenate([words, -words])
    for name in tensors:
        tensors[name] *= 0.15 if "o_proj" in name else 1
    save_file(tensors, write_tiny_model(model, folder) / "model.safetensors")
    return folder
