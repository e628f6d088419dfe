"""Every kind of mixer, by the class of its config."""

from collections.abc import Callable
from typing import Any

from sluice.services.worker.models.attention import Attention
from sluice.services.worker.models.delta import DeltaNet
from sluice.services.worker.models.latent import LatentAttention
from sluice.services.worker.models.mixer import LayerMixer
from sluice.services.worker.models.scope import Scope
from sluice.shared.model.delta import DeltaConfig
from sluice.shared.model.layers import AttentionConfig, LatentConfig, MixerConfig

MIXERS: dict[type[MixerConfig], Callable[[Scope, Any], LayerMixer]] = {
    AttentionConfig: Attention,
    LatentConfig: LatentAttention,
    DeltaConfig: DeltaNet,
}
