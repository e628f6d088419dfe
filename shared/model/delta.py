"""The sizes of a gated delta net, which keeps a fixed state in place of keys and values."""

from typing import Self

from msgspec.structs import replace

from sluice.shared.model.layers import MixerConfig, divide
from sluice.shared.model.quantization import UnsupportedError

HEAD_DIMS = 16, 32, 64, 128
TAPS = 4


class DeltaConfig(MixerConfig, frozen=True, kw_only=True):
    """A gated delta net with a short convolution. Its fields are config.json's, less `linear_`."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int
    projections: tuple[str, ...]  # the modules that give queries, keys, values, gates, b and a

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")
        for name in ("key_head_dim", "value_head_dim"):
            if (width := getattr(self, name)) not in HEAD_DIMS:
                raise UnsupportedError(f"a linear_{name} of {width}")
        if self.conv_kernel_dim != TAPS:
            raise UnsupportedError(f"a linear_conv_kernel_dim of {self.conv_kernel_dim}")

    @property
    def sizes(self) -> dict[str, int]:
        """The widths of all queries, keys, values, gates, b and a."""
        keys, heads = self.num_key_heads * self.key_head_dim, self.num_value_heads
        values = heads * self.value_head_dim
        return {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}

    def share(self, ranks: int) -> Self:
        """Cut it by key heads, each with its value heads."""
        keys = divide("linear_num_key_heads", self.num_key_heads, ranks)
        return replace(self, num_key_heads=keys, num_value_heads=self.num_value_heads // ranks)
