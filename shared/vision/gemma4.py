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
EMBEDDER = {"mm_embed_dim": 3840, "mm_posemb_size": 1120, "output_proj_dims": 3840}
EMBEDDER |= {"patch_size": 16, "pooling_kernel_size": 3}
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


class Gemma4UnifiedVision(Gemma4Vision, frozen=True, kw_only=True):
    """The 12B's embedder, which takes a token's pixels as one patch. It counts as one layer."""

    modules: ClassVar = ("model.vision_embedder.", "model.embed_vision.")


def read_gemma4(config: RawConfig, text: RawConfig, processor: RawConfig) -> VisionConfig:
    tower, processor = TOWER | config["vision_config"], PROCESSOR | processor
    require_tanh_gelu(tower, "hidden_activation")
    require_values(tower, num_key_value_heads=tower["num_attention_heads"])
    fields = tower | given_rope(tower) | _common_fields(config, text, processor, tower)
    return msgspec.convert(fields, Gemma4Vision, strict=False)


def read_gemma4_unified(config: RawConfig, text: RawConfig, processor: RawConfig) -> VisionConfig:
    tower, processor = EMBEDDER | config["vision_config"], PROCESSOR | processor
    require_values(tower, output_proj_dims=tower["mm_embed_dim"])
    fields = tower | _common_fields(config, text, processor, tower)
    side = tower["patch_size"] * tower["pooling_kernel_size"]
    fields |= {"patch_size": side, "merge": 1, "num_hidden_layers": 1, "num_attention_heads": 1}
    fields |= {"hidden_size": tower["mm_embed_dim"], "intermediate_size": side**2}
    fields["position_embedding_size"] = tower["mm_posemb_size"]
    return msgspec.convert(fields, Gemma4UnifiedVision, strict=False)


def _common_fields(
    config: RawConfig, text: RawConfig, processor: RawConfig, tower: RawConfig
) -> RawConfig:
    require_values(processor, patch_size=tower["patch_size"])
    require_values(processor, pooling_kernel_size=tower["pooling_kernel_size"])
    tokens = {key: config.get(key, default) for key, default in TOKENS.items()}
    return (
        read_pixel_keys(processor)
        | tokens
        | {
            "merge": tower["pooling_kernel_size"],
            "two_way": text.get("use_bidirectional_attention") == "vision",
            "pad_token_id": text.get("pad_token_id", 0),
            "max_soft_tokens": processor.get("max_soft_tokens", 280),
        }
    )
