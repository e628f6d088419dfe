"""Write a published model's shape with no weights, to serve with --load-format dummy.

python -m benchmarks.shapes NAME FOLDER [LAYERS]
"""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

QWEN3 = {
    "model_type": "qwen3",
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "vocab_size": 151936,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
QWEN3_5 = {"vocab_size": 248320, "rope_theta": 10000000, "num_attention_heads": 16, "head_dim": 256}
EXPERTS = {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "norm_topk_prob": True}


def _sizes(hidden: int, inner: int, layers: int) -> dict[str, Any]:
    return QWEN3 | {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}


SHAPES = {
    "qwen3-8b": _sizes(4096, 12288, 36),
    "qwen3-0.6b": _sizes(1024, 3072, 28) | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "llama3.2-1b": _sizes(2048, 8192, 16)
    | {"model_type": "llama", "head_dim": 64, "vocab_size": 128256, "tie_word_embeddings": True},
    "qwen3-30b-a3b": _sizes(2048, 6144, 48)
    | EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 128, "num_key_value_heads": 4},
    "qwen3.5-9b": _sizes(4096, 12288, 32)
    | QWEN3_5
    | {"model_type": "qwen3_5_text", "num_key_value_heads": 4},
    "qwen3.5-35b-a3b": _sizes(2048, 512, 40)
    | QWEN3_5
    | {"model_type": "qwen3_5_moe_text", "num_key_value_heads": 2}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "gemma4-12b": {"model_type": "gemma4_unified_text", "vocab_size": 262144}
    | {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 1}
    | {"attention_k_eq_v": True, "final_logit_softcapping": 30.0},
    "gpt-oss-20b": {"model_type": "gpt_oss", "vocab_size": 201088}
    | {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24}
    | {"num_attention_heads": 64, "num_local_experts": 32, "num_experts_per_tok": 4},
}


def shape_of(name: str, layers: int = 0) -> dict[str, Any]:
    """Return a shape's config, cut to so many layers."""
    return SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})


def write_shape(config: dict[str, Any], folder: Path, tokenizer: bool = True) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        words = {f"w{n} ": n for n in range(config["vocab_size"])}
        Tokenizer(models.WordLevel(words, "w0 ")).save(str(folder / "tokenizer.json"))
    return folder


if __name__ == "__main__":
    write_shape(shape_of(sys.argv[1], *map(int, sys.argv[3:])), Path(sys.argv[2]))
