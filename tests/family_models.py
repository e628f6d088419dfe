"""Tiny checkpoints in the form in which each family is published, written from a seed.

Only the configs are written here. tests/data/make_families.py has transformers save each model, and
stores the names and shapes of its tensors beside what transformers then generates from these seeded
weights. So a family needs one entry here, and a run of that script.
"""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tiny_models import COMMON, LATENT, SHORT, VOCAB, write_word_tokenizer

GOLDENS = Path(__file__).parent / "data" / "families"
WINDOW = 20  # no multiple of a block, and far less than the longest prompt
FULL, SLIDING = "full_attention", "sliding_attention"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}

MISTRAL = COMMON | {"model_type": "mistral", "sliding_window": WINDOW}
MINISTRAL3 = COMMON | {"model_type": "ministral3", "head_dim": 32, "sliding_window": None}
MINISTRAL3["rope_parameters"] = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
GLM = COMMON | {"num_hidden_layers": 3, "moe_intermediate_size": 32, "rms_norm_eps": 0.01}
GLM |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5}
GPT_OSS = COMMON | {
    "model_type": "gpt_oss",
    "head_dim": 32,
    "intermediate_size": 64,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": WINDOW,
    "swiglu_limit": 1.5,  # so that it clamps
    "rope_theta": 1e4,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "truncate": False} | SHORT,
}
GEMMA = COMMON | {"num_hidden_layers": 3, "head_dim": 16, "sliding_window": WINDOW}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
GEMMA3 |= {"query_pre_attn_scalar": 40, "rope_theta": 5e3, "rope_local_base_freq": 100.0}
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "layer_types": [SLIDING, SLIDING, FULL],
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
HYBRID = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", FULL],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
QWEN3_5 = HYBRID | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3} | MROPE}
SHARED_EXPERT = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT["shared_expert_intermediate_size"] = 48
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 4}

FAMILY_CONFIGS = {
    "mistral": MISTRAL,
    "ministral": MISTRAL
    | {"model_type": "ministral", "layer_types": [FULL, SLIDING], "head_dim": 16},
    "ministral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "image_token_index": 2,
        "text_config": MINISTRAL3,
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8},
    },
    "glm4_moe": GLM
    | {"model_type": "glm4_moe", "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT
    | GLM
    | {"model_type": "glm4_moe_lite", "num_key_value_heads": 4}
    | {"n_group": 1, "topk_group": 1},
    "kimi_k2": COMMON
    | LATENT
    | {
        "model_type": "kimi_k2",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_hidden_layers": 2,
        "n_group": 1,
        "topk_group": 1,
        "rope_scaling": SHORT
        | {"type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        | {"beta_fast": 1.0, "beta_slow": 1.0},
    },
    "minimax_m2": COMMON
    | {
        "model_type": "minimax_m2",
        "head_dim": 32,
        "rotary_dim": 16,
        "rope_theta": 1e3,
        "intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "gpt_oss": GPT_OSS,
    "gpt_oss-mxfp4": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "gemma3_text": GEMMA3 | {"num_key_value_heads": 1, "final_logit_softcapping": 6.0},
    "gemma3": {
        "model_type": "gemma3",
        "image_token_index": 2,
        "mm_tokens_per_image": 4,
        "text_config": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
    },
    "gemma4_unified": {
        "model_type": "gemma4_unified",
        "text_config": GEMMA4 | KEYS_AS_VALUES | {"model_type": "gemma4_unified_text"},
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}
        | {"patch_size": 2},
        "audio_config": {"audio_embed_dim": 16},
    },
    "gemma4-experts": {
        "model_type": "gemma4",
        "text_config": GEMMA4
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
        "vision_config": TOWER
        | {"num_key_value_heads": 2, "head_dim": 8}
        | {"position_embedding_size": 4},
    },
    "gemma4-small": {
        "model_type": "gemma4",
        "text_config": GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": VOCAB,
        },
    },
    "qwen3_5_text": QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": QWEN3_5 | SHARED_EXPERT | {"linear_num_value_heads": 6},
        "vision_config": QWEN_TOWER,
    },
    "qwen3_next": {key: value for key, value in HYBRID.items() if key != "layer_types"}
    | SHARED_EXPERT
    | {"model_type": "qwen3_next", "full_attention_interval": 2, "mlp_only_layers": [0]}
    | {"attention_bias": True, "norm_topk_prob": False},
}
AROUND_ONE = ("norm", "scale", "scalar")  # in the names of tensors that multiply


@cache
def family_golden(name):
    return json.loads((GOLDENS / f"{name}.json").read_text())


def draw_tensors(shapes, seed):
    """Draw weights large enough that attention is peaked and every bias and norm matters."""
    tensors = {}
    for name, shape in shapes.items():
        rng = np.random.RandomState([seed, zlib.crc32(name.encode())])  # a frozen stream
        if name.endswith(("_blocks", "_scales")):  # MXFP4's bytes
            bounds = (0, 256) if name.endswith("_blocks") else (122, 125)
            tensors[name] = rng.randint(*bounds, shape).astype("u1")
            continue
        mean, spread = (1, 0.3) if any(part in name for part in AROUND_ONE) else (0, 0.2)
        if name.endswith(("sinks", "model.norm.weight")):  # or a tied model would repeat itself
            mean, spread = 0, 1.5
        if name.endswith("A_log"):  # some heads forget in a few tokens, and some in hundreds
            mean, spread = -3, 2
        tensors[name] = np.asarray(rng.normal(mean, spread, shape), "f4")
    return tensors


def family_tensors(name, step=0):
    """Draw the weights that the goldens are of, or for a later training step others."""
    return draw_tensors(family_golden(name)["saved"], family_golden(name)["seed"] + step)


def write_family_model(name, folder, step=0, tensors=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(FAMILY_CONFIGS[name] | changes))
    tensors = tensors or family_tensors(name, step)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return write_word_tokenizer(folder)
