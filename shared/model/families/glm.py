"""GLM-5: DeepSeek V3.2's architecture, in which a layer may reuse an earlier one's indices."""

from sluice.shared.model.families.deepseek import (
    LATENT_SWITCHES,
    NULLS,
    V32_DEFAULTS,
    indexer_fields,
    latent_fields,
)
from sluice.shared.model.families.family import Family
from sluice.shared.model.families.fields import RawConfig

DEFAULTS = V32_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}


def _fields(raw: RawConfig) -> RawConfig:
    return latent_fields(raw, indexer_fields(raw, interleaved=True))


GLM_MOE_DSA = Family(DEFAULTS, LATENT_SWITCHES, _fields, NULLS)
