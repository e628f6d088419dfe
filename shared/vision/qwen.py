"""Qwen3-VL and Qwen3.5: one tile near the picture's own size, with positions in two dimensions."""

import math
from typing import ClassVar

import msgspec

from sluice.shared.model.fields import RawConfig, given_rope, read_int, require_values
from sluice.shared.model.layers import Positive, Size
from sluice.shared.vision.config import (
    BICUBIC,
    PictureLayout,
    VisionConfig,
    read_pixel_keys,
    require_tanh_gelu,
)

TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
TOWER |= {"patch_size": 16, "spatial_merge_size": 2}
PROCESSOR: RawConfig = {
    "resample": BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},  # both count pixels
}
MOST_ELONGATED = 200


class QwenVision(VisionConfig, frozen=True, kw_only=True):
    """Qwen's tower and processor."""

    modules: ClassVar = ("model.visual.",)
    processor_keys: ClassVar = ("size", "min_pixels", "max_pixels")

    min_pixels: Size
    max_pixels: Size
    # M-RoPE: how many of the text model's frequencies follow time, the row and the column.
    mrope_section: tuple[int, int, int]
    # The tower's layers whose results are added after the text model's first, second, ... layer.
    deepstack_visual_indexes: tuple[int, ...]
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    rope_theta: Positive = 1e4

    def __post_init__(self) -> None:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels, {self.min_pixels}, is over max_pixels")

    @property
    def most_tokens(self) -> int:
        # Rounding each side up can take a tile past its bound on pixels, by a row and a column.
        least = self.min_pixels / self.token_side**2
        most = self.max_pixels / self.token_side**2
        rounded_up = least + 2 * math.sqrt(least * MOST_ELONGATED) + 1
        return math.ceil(max(most, rounded_up, math.sqrt(most * MOST_ELONGATED)))

    def layout(self, height: int, width: int) -> PictureLayout:
        if max(height, width) / min(height, width) > MOST_ELONGATED:
            raise ValueError(f"one side is over {MOST_ELONGATED} times as long as the other")
        side, sides = self.token_side, (height, width)
        rows, columns = (round(own / side) for own in sides)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(own / shrink / side)) for own in sides)
        elif rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(own * grow / side) for own in sides)
        return PictureLayout([(rows * side, columns * side)])


def read_qwen3_vl(config: RawConfig, text: RawConfig, processor: RawConfig) -> VisionConfig:
    deep = config["vision_config"].get("deepstack_visual_indexes", [8, 16, 24])
    if len(deep) >= read_int(text, "num_hidden_layers"):
        raise ValueError("its deepstack_visual_indexes reach the text model's last layer")
    return _read({"image_token_id": 151655} | config, text, processor, [24, 20, 20], deep)


def read_qwen3_5(config: RawConfig, text: RawConfig, processor: RawConfig) -> VisionConfig:
    return _read({"image_token_id": 248056} | config, text, processor, [11, 11, 10], [])


def _read(
    config: RawConfig, text: RawConfig, processor: RawConfig, section: list[int], deep: list[int]
) -> VisionConfig:
    tower, processor = TOWER | config["vision_config"], PROCESSOR | processor
    require_tanh_gelu(tower, "hidden_act")
    require_values(tower, in_channels=3, out_hidden_size=text["hidden_size"])
    require_values(processor, patch_size=tower["patch_size"])
    require_values(processor, merge_size=tower["spatial_merge_size"])
    fields = tower | given_rope(tower) | read_pixel_keys(processor)
    fields |= {
        "image_token_id": config["image_token_id"],
        "num_hidden_layers": tower["depth"],
        "num_attention_heads": tower["num_heads"],
        "merge": tower["spatial_merge_size"],
        "min_pixels": processor.get("min_pixels") or processor["size"]["shortest_edge"],
        "max_pixels": processor.get("max_pixels") or processor["size"]["longest_edge"],
        "mrope_section": given_rope(text).get("mrope_section", section),
        "deepstack_visual_indexes": deep,
    }
    return msgspec.convert(fields, QwenVision, strict=False)
