"""Every family that Sluice serves, by the `model_type` in its config.json.

A multimodal model is listed too. If its `text_config` has a `model_type`, that one decides.
"""

from sluice.shared.model.families import (
    deepseek,
    ernie,
    gemma3,
    gemma4,
    glm,
    glm4,
    gpt_oss,
    llama,
    minimax,
    mistral,
    qwen,
    qwen3_5,
)

FAMILIES = {
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "ernie4_5": ernie.ERNIE4_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "ernie4_5_moe": ernie.ERNIE4_5_MOE,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek_v32": deepseek.DEEPSEEK_V32,
    "glm_moe_dsa": glm.GLM_MOE_DSA,
    "glm4_moe": glm4.GLM4_MOE,
    "glm4_moe_lite": glm4.GLM4_MOE_LITE,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "kimi_k25": deepseek.DEEPSEEK_V3,
    "minimax_m2": minimax.MINIMAX_M2,
    "mistral": mistral.MISTRAL,
    "mistral3": mistral.MISTRAL,
    "ministral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
}
