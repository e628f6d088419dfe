"""Choosing the model class for a config."""

from sluice.kernels.mixers.latent import LatentHeads
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.attention import GqaModel
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.models.latent import LatentModel
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import ModelConfig


def build_model(
    config: ModelConfig, params: Parameters, layout: CacheLayout, context: int
) -> DecoderModel:
    if config.latent:
        return LatentModel(config, params, layout, context)
    return GqaModel(config, params, layout, context)


def latent_heads(config: ModelConfig) -> LatentHeads | None:
    """Return the sizes of a model's latent attention, or None if it has none."""
    if not (latent := config.latent):
        return None
    return LatentHeads(
        queries=config.num_attention_heads,
        plain=latent.qk_nope_head_dim,
        rope=latent.qk_rope_head_dim,
        value=latent.v_head_dim,
        rank=latent.kv_lora_rank,
    )
