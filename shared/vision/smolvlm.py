"""SmolVLM and Idefics3: a picture is cut into squares, each of which a SigLIP tower encodes."""

import math
from typing import ClassVar

import msgspec

from sluice.shared.model.fields import RawConfig, require_values
from sluice.shared.model.layers import Positive, Size
from sluice.shared.vision.config import (
    LANCZOS,
    Extent,
    Markers,
    PictureLayout,
    VisionConfig,
    read_pixel_keys,
    require_tanh_gelu,
)

TOWER = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
TOWER |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}
PROCESSOR: RawConfig = {
    "resample": LANCZOS,
    "image_mean": 0.5,
    "image_std": 0.5,
    "size": {"longest_edge": 4 * 364},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
}
LONGEST_EDGE = 4096  # whatever the processor's config says
EDGE = "<fake_token_around_image>"


class SmolVlmVision(VisionConfig, frozen=True, kw_only=True):
    """SmolVLM's tower and processor."""

    modules: ClassVar = ("model.vision_model.", "model.connector.")
    processor_keys: ClassVar = ("size", "do_image_splitting")

    image_size: Size  # a tile's side
    longest_edge: Size
    do_image_splitting: bool
    layer_norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        if self.image_size % self.token_side:
            raise ValueError("its image_size is no multiple of patch_size times scale_factor")

    @property
    def most_tokens(self) -> int:
        return (self.image_size // self.token_side) ** 2

    def layout(self, height: int, width: int) -> PictureLayout:
        square = self.image_size
        size = _with_longest(self.longest_edge, height, width, multiple=2)
        if max(size) > LONGEST_EDGE:
            size = _with_longest(LONGEST_EDGE, *size, multiple=1)
        if not self.do_image_splitting:
            return PictureLayout([size, (square, square)])
        whole = _with_longest(math.ceil(max(size) / square) * square, *size, multiple=square)
        whole = max(whole[0], square), max(whole[1], square)
        return PictureLayout([size, whole], square if max(whole) > square else 0)

    def markers(self, layout: PictureLayout) -> list[Markers]:
        rows, columns = layout.squares if layout.square else (0, 0)
        before = [
            "\n" * (row > 0 and column == 0) + f"{EDGE}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        return [*before, "\n\n" * bool(before) + f"{EDGE}<global-img>", EDGE]


def _with_longest(longest: int, height: int, width: int, multiple: int) -> Extent:
    """Scale a size to this longer side, and round the other one up to a multiple."""
    ratio = width / height
    other = int(longest / ratio if width >= height else longest * ratio)
    other = max(other + -other % multiple, 1)
    return (other, longest) if width >= height else (longest, other)


def read_smolvlm(config: RawConfig, text: RawConfig, processor: RawConfig) -> VisionConfig:
    tower, processor = TOWER | config["vision_config"], PROCESSOR | processor
    require_tanh_gelu(tower, "hidden_act")
    require_values(tower, num_channels=3)
    require_values(processor, max_image_size={"longest_edge": tower["image_size"]})
    fields = tower | read_pixel_keys(processor)
    fields |= {
        "image_token_id": config.get("image_token_id", 128257),
        "merge": config.get("scale_factor", 2),
        "longest_edge": processor["size"]["longest_edge"],
        "do_image_splitting": processor["do_image_splitting"],
    }
    return msgspec.convert(fields, SmolVlmVision, strict=False)
