"""What a model family declares about its config.json."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sluice.shared.model.families.fields import RawConfig

# For each boolean field of ModelConfig: its value, or the key of config.json that holds it.
Switches = dict[str, str | bool]

SWITCHES = ["qkv_bias", "output_bias", "mlp_bias", "qk_norm", "rope_interleaved"]  # default: False
ATTENTION_BIAS: Switches = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}


@dataclass(frozen=True)
class Family:
    """How one `model_type`'s config.json maps to a ModelConfig."""

    defaults: RawConfig  # transformers' own, for keys that config.json may leave out
    switches: Switches
    # Returns further fields of ModelConfig, such as `experts` and `latent`.
    read_fields: Callable[[RawConfig], RawConfig] = lambda raw: {}
    # What a key means when it is null, where that differs from leaving it out.
    nulls: RawConfig = field(default_factory=dict)
    # The key that holds the first layer with a sliding window. Without one, that is layer 0.
    window_start_key: str | None = None
