"""What the gateway and the worker both know of a model's vision tower.

    picture ──resize, cut──▶ tiles ──tower──▶ an embedding for each token of each tile

A tile is a rectangle of RGB bytes that the tower encodes by itself, and that takes one run of the
prompt's tokens, row by row. Most families make one tile of a picture.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from sluice.shared.model.fields import RawConfig, require_values
from sluice.shared.model.layers import Positive, Size
from sluice.shared.model.quantization import UnsupportedError

Extent = tuple[int, int]  # a height and a width: of pixels, of patches or of tokens
Markers = str | tuple[int, ...]  # as text, or as token ids
TokenId = Annotated[int, msgspec.Meta(ge=0)]
LANCZOS, BICUBIC = 1, 3  # Pillow's numbers, which processors' configs use


class PictureLayout(NamedTuple):
    """How a picture of one size becomes tiles."""

    sizes: Sequence[Extent]  # it is resized to each of these in turn
    square: int = 0  # then cut into squares of this side, with a small copy of it all after them

    @property
    def squares(self) -> Extent:
        height, width = self.sizes[-1]
        return height // self.square, width // self.square

    @property
    def tiles(self) -> list[Extent]:
        if not self.square:
            return [self.sizes[-1]]
        return [(self.square, self.square)] * (self.squares[0] * self.squares[1] + 1)


class VisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A tower's sizes and its processor's settings, under transformers' names."""

    modules: ClassVar[tuple[str, ...]]  # how the names of the tower's tensors start
    processor_keys: ClassVar[tuple[str, ...]]  # those that --mm-processor-kwargs may set

    image_token_id: TokenId
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    patch_size: Size
    merge: Size  # a token stands for a square of so many patches a side
    resample: Literal[0, 1, 2, 3, 4, 5]
    rescale_factor: Positive
    image_mean: tuple[float, float, float]
    image_std: tuple[Positive, Positive, Positive]
    two_way: bool = False  # in the text model's windowed layers, a tile's tokens see all of it

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that a token stands for."""
        return self.patch_size * self.merge

    @property
    def most_tokens(self) -> int:
        """The most tokens that one tile can have."""
        raise NotImplementedError

    @property
    def whole_tokens(self) -> int:
        """The most tokens of a tile, if they must all be in one step. Else 0."""
        return self.most_tokens if self.two_way else 0

    def layout(self, height: int, width: int) -> PictureLayout:
        """Plan a picture's tiles as transformers does. Raise ValueError if it has none."""
        raise NotImplementedError

    def markers(self, layout: PictureLayout) -> list[Markers]:
        """List what stands before each tile's tokens, and then after the last's."""
        return [(), ()]


def read_pixel_keys(processor: RawConfig) -> dict[str, Any]:
    """Read how bytes become a tower's inputs, from a processor's config with its defaults."""
    require_values(processor, do_resize=True)
    keys = {"resample": processor["resample"], "rescale_factor": 1.0}
    if processor.get("do_rescale", True):
        keys["rescale_factor"] = processor.get("rescale_factor", 1 / 255)
    for key, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
        value = processor[key] if processor.get("do_normalize", True) else neutral
        keys[key] = value if isinstance(value, list) else [value] * 3
    return keys


def require_tanh_gelu(tower: RawConfig, key: str) -> None:
    if (name := tower.get(key, "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise UnsupportedError(f"the activation {name!r}")
