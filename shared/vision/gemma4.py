"""Gemma 4: one tile in the picture's proportions, as large as a budget of tokens allows."""

import math
from typing import ClassVar, Literal

import msgspec

from sluice.shared.model.fields import RawConfig, given_rope, require_values
from sluice.shared.model.layers import Positive, Size
from sluice.shared.vision.config import (
    BICUBIC,
    Markers,
    PictureLayout,
    TokenId,
    VisionConfig,
    read_pixel_keys,
    require_tanh_gelu,
)

TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
TOWER |= {"num_attention_heads": 12, "patch_size": 16, "pooling_kernel_size": 3}
PROCESSOR = {"resample": BICUBIC, "do_normalize": False, "image_mean": 0.0, "image_std": 1.0}
TOKENS = {"image_token_id": 258880, "boi_token_id": 255999, "eoi_token_id": 258882}


class Gemma4Vision(VisionConfig, frozen=True, kw_only=True):
    """Gemma 4's tower and processor."""

    modules: ClassVar = ("model.vision_tower.", "model.embed_vision.")
    processor_keys: ClassVar = ("max_soft_tokens",)

    boi_token_id: TokenId
    eoi_token_id: TokenId
    pad_token_id: TokenId  # whose per-layer embeddings an image's tokens take
    max_soft_tokens: Literal[70, 140, 280, 560, 1120]
    head_dim: Size = 64
    position_embedding_size: Size = 10240
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 100.0
    use_clipped_linears: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        if self.max_soft_tokens * self.merge > self.position_embedding_size:
            raise ValueError("max_soft_tokens is more than its position_embedding_size can place")

    @property
    def most_tokens(self) -> int:
        return self.max_soft_tokens

    def layout(self, height: int, width: int) -> PictureLayout:
        side, most = self.token_side, self.max_soft_tokens
        scale = math.sqrt(most * side**2 / (height * width))
        rows, columns = (math.floor(scale * own / side) for own in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, most)
        elif not columns:
            rows, columns = min(height // width, most), 1
        return PictureLayout([(rows * side, columns * side)])

    def markers(self, layout: PictureLayout) -> list[Markers]:
        return [(self.boi_token_id,), (self.eoi_token_id,)]


def read_gemma4(config: RawConfig, text: RawConfig, processor: RawConfig) -> VisionConfig:
    tower, processor = TOWER | config["vision_config"], PROCESSOR | processor
    require_tanh_gelu(tower, "hidden_activation")
    require_values(tower, num_key_value_heads=tower["num_attention_heads"])
    require_values(processor, patch_size=tower["patch_size"])
    require_values(processor, pooling_kernel_size=tower["pooling_kernel_size"])
    fields = tower | given_rope(tower) | read_pixel_keys(processor)
    fields |= {key: config.get(key, default) for key, default in TOKENS.items()}
    fields |= {
        "merge": tower["pooling_kernel_size"],
        "two_way": text.get("use_bidirectional_attention") == "vision",
        "pad_token_id": text.get("pad_token_id", 0),
        "max_soft_tokens": processor.get("max_soft_tokens", 280),
    }
    return msgspec.convert(fields, Gemma4Vision, strict=False)
