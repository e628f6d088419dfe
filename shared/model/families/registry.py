"""Every family that Sluice serves, by the `model_type` in its config.json."""

from sluice.shared.model.families import deepseek, ernie, glm, llama, qwen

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
}
