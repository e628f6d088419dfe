"""Llama."""

from sluice.shared.model.families.family import ATTENTION_BIAS, Family

LLAMA = Family(
    {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048},
    ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
)
