"""GLM-5: DeepSeek V3.2's architecture, in which a layer may reuse an earlier one's indices."""

from functools import partial

from sluice.shared.model.families.deepseek import NULLS, V32_DEFAULTS, indexed_layer
from sluice.shared.model.family import Family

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

GLM_MOE_DSA = Family(DEFAULTS, partial(indexed_layer, interleaved=True), nulls=NULLS)
